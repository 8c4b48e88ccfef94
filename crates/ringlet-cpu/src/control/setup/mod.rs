//! Set-up: ranks meet through a store, find who shares a host, and learn each other's addresses.
//!
//! A job on one host is done after one round and opens no port. Any other takes a second round,
//! since a rank on the store's host may need a remote peer's address to choose its own.

mod cores;
mod directory;
mod host;
mod rendezvous;
#[cfg(test)]
mod simulation;
mod store_keys;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ringlet_net::address;
use ringlet_sys::descriptors::make_room;
use ringlet_sys::socket::Socket;
use ringlet_work::handshake::Secret;
use ringlet_work::{
    Backoff, Deadline, Error, Interrupt, NamedRanks, Process, Rank, Result, TICK, Waiter,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::cores::Cores;
pub(crate) use self::directory::{Credential, Directory};
use self::directory::{Entry, Key, Token};
use self::host::{Host, is_alive};
use self::rendezvous::Rendezvous;
pub use self::store_keys::{KeyValueStore, RENDEZVOUS_KEY};
use self::store_keys::{PeerInfo, decode, encode};
use super::protocol::Peer;
use crate::settings::NodeSettings;

/// What a node needs besides its reserve: three listeners, a poll and its waker, and room for the
/// store and the first connections.
const DESCRIPTORS: usize = 9;
/// Rank 0 may host the store, so after a failure it stays until the others have read why.
const TIME_TO_READ: Duration = TICK.saturating_mul(6);

/// A rank's part in making a node.
pub(crate) struct JoinRequest<'a> {
    pub(crate) store: &'a dyn KeyValueStore,
    /// What its launcher calls the job, if the group is to have no rank of any other.
    pub(crate) job: Option<&'a str>,
    pub(crate) rank: Rank,
    pub(crate) group: &'a str,
    pub(crate) global_ranks: &'a [Rank],
    pub(crate) settings: &'a NodeSettings,
    pub(crate) timeout: Duration,
    pub(crate) warn_after: Duration,
}

#[derive(Serialize, Deserialize)]
struct HostInfo {
    host: Host,
    reaches_rank_0: bool,
    cores: Cores,
    /// Its address as far as it can tell alone.
    ip: Option<IpAddr>,
}

#[derive(Clone, Serialize, Deserialize)]
struct HostAddress {
    host: Peer,
    addresses: Vec<SocketAddr>,
}

/// Returns the directory, and the listeners that it gives this rank's addresses for. The node is
/// going to hold `reserved` descriptors.
pub(super) fn meet(
    request: &JoinRequest<'_>,
    reserved: usize,
    interrupt: Interrupt<'_>,
) -> Result<(Directory, Vec<Socket>)> {
    let &JoinRequest { store, rank, settings, timeout, .. } = request;
    let credential = Credential(random()?);
    let token = credential.token();
    let unix =
        make_room(DESCRIPTORS + reserved).and_then(|()| Socket::listen(&token.local_address()));
    let unix = unix.map_err(|cause| Error::system("open this rank's sockets", cause));
    let secret = settings.secret.as_ref().map(|secret| secret.keep().key());
    let mut rendezvous =
        Rendezvous::new(request, secret, token, this_process(), random()?, &is_alive);
    let (deadline, store_host) = (Deadline::after(timeout), store.host());
    let choose = |remote: &[IpAddr]| {
        address::choose(settings.socket_ifname.as_deref(), store_host.as_deref(), remote)
    };

    let own = unix.as_ref().map_err(Error::clone).map(|_| Host::of_this_process(settings));
    let ip = choose(&[]).ok().map(|it| it.ip);
    let (key, first) = all_gather(&mut rendezvous, deadline, interrupt, |rank_0| {
        let (host, reaches_rank_0) = (own.clone()?, rank == 0 || is_alive(rank_0));
        Ok(HostInfo { host, reaches_rank_0, cores: Cores::of_this_process(), ip })
    })?;
    let (here, mut listeners) = (own?, vec![unix?]);
    let on_kernel = first.iter().filter(|(entry, it)| here.shares_kernel(&it.host, entry.token));
    let cores = Cores::for_each(on_kernel.map(|(_, other)| &other.cores));
    let mut entries = Vec::from_iter(first.iter().map(|(entry, _)| entry.clone()));

    let mut listens = "opens no port, as all ranks share its host".to_owned();
    let mut own_ips = Vec::new();
    let is_with_rank_0 = |it: &HostInfo| here.would_share(&it.host) && it.reaches_rank_0;
    if entries.len() > 1 && !first.iter().all(|(_, other)| is_with_rank_0(other)) {
        let may_share = |(entry, it): &(Entry, HostInfo)| here.may_share(&it.host, entry.token);
        let host =
            first[..rank].iter().position(|other| may_share(other) && is_alive(other.0.token));
        // Ranks on this machine are no guide to the way out of it, unless a namespace divides us.
        let remote: Vec<_> =
            first.iter().filter(|other| !may_share(other)).filter_map(|(_, it)| it.ip).collect();
        let addresses = choose(&remote).and_then(|choice| {
            own_ips = [vec![choice.ip], choice.others].concat();
            let listen = |&ip| address::open_listener(ip, settings.port_range.clone());
            let (sockets, addresses): (Vec<_>, Vec<_>) =
                own_ips.iter().map(listen).collect::<Result<_>>()?;
            listeners.extend(sockets);
            let also = String::from_iter(addresses[1..].iter().map(|at| format!(", and at {at}")));
            let how = if secret.is_some() { "encrypts" } else { "does not encrypt" };
            listens = format!("listens at {}, from {}{also}, {how}", addresses[0], choice.why);
            Ok(addresses)
        });
        let host = host.unwrap_or(rank);
        let own = addresses.map(|addresses| HostAddress { host, addresses });
        let (_, second) = all_gather(&mut rendezvous, deadline, interrupt, |_| own.clone())?;
        for (entry, (_, other)) in entries.iter_mut().zip(second) {
            entry.host = other.host;
            entry.addresses = if other.host == host { Vec::new() } else { other.addresses };
        }
    }
    let key = secret.map_or(key, |secret| Secret::new(&secret, b"connections").sign(&key));
    let directory =
        Directory { key, encrypts: secret.is_some(), own_ips, credential, entries, cores };
    let ((me, hosts), group) = (directory.describe(rank), request.group);
    log::debug!("group {group:?}: rank {rank} ({me}) {listens}, and has {cores} cores. {hosts}");
    Ok((directory, listeners))
}

/// The directory of `size` threads of this process.
pub(super) fn for_threads(size: usize) -> Result<Directory> {
    let entry = |_| Ok(Entry::local(Token(random()?), this_process()));
    let cores = Cores::for_each(std::iter::repeat_n(&Cores::of_this_process(), size));
    Ok(Directory {
        key: Key::default(),
        encrypts: false,
        own_ips: Vec::new(),
        credential: Credential::default(),
        entries: (0..size).map(entry).collect::<Result<_>>()?,
        cores,
    })
}

/// Drives the next round to its end. `content` is given the token of rank 0. An error in its place
/// ends set-up on all ranks, so that nobody waits for one that cannot go on.
fn all_gather<T: Serialize + DeserializeOwned>(
    rendezvous: &mut Rendezvous<'_>,
    deadline: Deadline,
    interrupt: Interrupt<'_>,
    content: impl Fn(Token) -> Result<T>,
) -> Result<(Key, Vec<(Entry, T)>)> {
    // The more ranks share the store, the less often each asks.
    let longest =
        (Duration::from_micros(100) * rendezvous.me.size as u32).clamp(TICK / 2, 5 * TICK);
    let backoff = Backoff { first: Duration::from_micros(200), growth: 0.5, longest };
    let mut waiter = Waiter::new(interrupt);
    let mut warning = Some(Deadline::after(rendezvous.request.warn_after));
    loop {
        let leader = rendezvous.leader;
        let step = || match rendezvous.poll(&|leader| encode(&content(leader)), deadline.expired())
        {
            // Once rank 0 has come the table may be near, so the pauses start afresh.
            Ok(None) if rendezvous.leader == leader => {
                warning.take_if(|due| due.expired()).inspect(|due| rendezvous.warn(due.elapsed()));
                None
            }
            outcome => Some(outcome),
        };
        match waiter.poll(deadline, backoff, step).unwrap_or(Ok(None)) {
            Ok(None) => {}
            Ok(Some((key, infos))) => {
                let gathered = contents(rendezvous, &infos);
                if gathered.is_err() && rendezvous.me.rank == 0 {
                    std::thread::sleep(TIME_TO_READ);
                }
                return Ok((key, gathered?));
            }
            Err(error) => {
                if rendezvous.has_announced_failure {
                    std::thread::sleep(TIME_TO_READ);
                }
                return Err(error);
            }
        }
    }
}

fn this_process() -> Process {
    Process { host: ringlet_sys::host::name(), pid: std::process::id() }
}

/// What every rank said, or the first failure. A rank's own bad setting stays a `ValueError` to it.
fn contents<T: DeserializeOwned>(
    rendezvous: &Rendezvous<'_>,
    infos: &[PeerInfo],
) -> Result<Vec<(Entry, T)>> {
    let own = decode::<Result<T>>(&rendezvous.me.content)?.err();
    own.filter(|error| !matches!(error, Error::System(_))).map_or(Ok(()), Err)?;
    let JoinRequest { group, global_ranks, .. } = rendezvous.request;
    let content = |(info, &label): (&PeerInfo, &Rank)| {
        let content = decode::<Result<T>>(&info.content)?.map_err(|error| {
            let rank = NamedRanks::new([(label, &info.process)]);
            Error::Failed { group: group.to_string(), rank, cause: error.to_string() }
        });
        Ok((Entry::local(info.token, info.process.clone()), content?))
    };
    infos.iter().zip(*global_ranks).map(content).collect()
}

fn random<const N: usize>() -> Result<[u8; N]> {
    ringlet_sys::random().map_err(|cause| Error::system("draw a random number", cause))
}

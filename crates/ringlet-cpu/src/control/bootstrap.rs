//! Set-up: ranks meet through a store, find who shares a host, and learn each other's addresses.
//!
//! Ranks share a host if they can reach each other's abstract Unix socket; host names and
//! `LOCAL_WORLD_SIZE` lie in containers. A job on one host is done after one round and opens no
//! port. Any other takes a second round, since a rank on the store's host may need a remote
//! peer's address to choose its own.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ringlet_net::address;
use ringlet_work::fork::Guarded;
use ringlet_work::{Deadline, Error, Interrupt, Rank, Result};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::directory::{Directory, Entry, Peer, Token, random};
use super::machine::{self, Cores};
use super::rendezvous::Rendezvous;
use super::store_keys::{Identity, KeyValueStore, StoreKeys};
use crate::settings::NodeSettings;

/// A rank's part in making a node.
pub(crate) struct JoinRequest<'a> {
    pub(crate) store: &'a dyn KeyValueStore,
    pub(crate) rank: Rank,
    pub(crate) group: &'a str,
    pub(crate) global_ranks: &'a [Rank],
    pub(crate) settings: &'a NodeSettings,
    pub(crate) timeout: Duration,
}

#[derive(Serialize, Deserialize)]
struct HostInfo {
    kernel: u64,
    /// Absent for a rank that shares memory with nobody.
    host_hint: Option<u64>,
    reaches_rank_0: bool,
    cores: Cores,
    /// Its address as far as it can tell alone.
    ip: Option<IpAddr>,
}

#[derive(Serialize, Deserialize)]
struct HostAddress {
    host: Peer,
    /// An error travels to the others, so that nobody waits for a rank that cannot listen.
    address: Result<SocketAddr>,
}

/// Returns the directory, and the listeners that it gives this rank's addresses for.
pub(super) fn meet(
    request: &JoinRequest<'_>,
    interrupt: Interrupt<'_>,
) -> Result<(Directory, Vec<Guarded<Socket>>)> {
    let &JoinRequest { store, rank, group, global_ranks, settings, timeout } = request;
    let (token, unix) =
        listen_locally().map_err(|cause| Error::system("open a Unix socket", cause))?;
    let host_name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let process = format!("process {} on {host_name}", std::process::id());
    let me = Identity { rank, size: global_ranks.len(), token, process };
    let (store_keys, deadline) = (StoreKeys(store), Deadline::after(timeout));
    let mut rendezvous = Rendezvous {
        store_keys,
        me,
        group,
        global_ranks,
        deadline,
        interrupt,
        is_alive,
        joined: None,
    };

    let store_host = store.host();
    let choose = |remote: &[IpAddr]| {
        address::choose(settings.socket_ifname.as_deref(), store_host.as_deref(), remote)
    };
    let hint = (!settings.tcp_only).then(|| machine::host_hint(settings.host_label.as_deref()));
    let (kernel, ip) = (machine::kernel_id(), choose(&[]).ok().map(|choice| choice.ip));
    let first = rendezvous.all_gather(0, |rank_0| HostInfo {
        kernel,
        host_hint: hint,
        reaches_rank_0: rank == 0 || is_alive(rank_0),
        cores: Cores::of_this_process(),
        ip,
    })?;
    let ranks = || first.infos.iter().map(|(_, info)| info);
    let spin =
        Cores::spin_for(ranks().filter(|rank| rank.kernel == kernel).map(|rank| &rank.cores));
    let mut entries: Vec<_> =
        first.infos.iter().map(|&(token, _)| Entry { token, host: 0, address: None }).collect();
    let mut listeners = vec![unix];

    let may_share = |other: &HostInfo| hint.is_some() && other.host_hint == hint;
    if entries.len() > 1 && !ranks().all(|other| may_share(other) && other.reaches_rank_0) {
        let mut lower = first.infos[..rank].iter();
        let host = lower.position(|(token, other)| may_share(other) && is_alive(*token));
        // Ranks on this machine are no guide to the way out of it, unless a namespace divides us.
        let remote: Vec<_> =
            ranks().filter(|other| !may_share(other)).filter_map(|other| other.ip).collect();
        let address = choose(&remote).and_then(|choice| {
            let listener = address::listen(choice.ip, settings.port_range.clone())?;
            let address = listener.local_addr().map_err(|cause| Error::system("listen", cause))?;
            listeners.push(Guarded::new(listener.into()));
            Ok(address)
        });
        let host = host.unwrap_or(rank);
        let second =
            rendezvous.all_gather(1, |_| HostAddress { host, address: address.clone() })?;
        address?;
        for ((entry, (_, placement)), label) in
            entries.iter_mut().zip(second.infos).zip(global_ranks)
        {
            let address = placement.address.map_err(|error| {
                Error::System(format!("group {group:?}: set-up failed on rank {label}: {error}"))
            })?;
            (entry.host, entry.address) = (placement.host, Some(address));
        }
    }
    Ok((Directory { secret: first.secret, entries, spin }, listeners))
}

fn listen_locally() -> io::Result<(Token, Guarded<Socket>)> {
    let token = Token(random()?);
    let socket = Guarded::open(|| Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None))?;
    socket.bind(&token.unix_address("")?)?;
    socket.listen(4096)?;
    Ok((token, socket))
}

fn is_alive(token: Token) -> bool {
    let probe = || {
        Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?
            .connect(&token.unix_address("")?)
    };
    // A full backlog shows a listener as well as a connection does.
    probe().err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock)
}

//! Where every rank of a node's job is. Fixed at set-up, so nothing later needs the store.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ringlet_sys::socket::Address;
use ringlet_work::handshake::Secret;
use ringlet_work::{NamedRanks, Process};
use serde::{Deserialize, Serialize};

use crate::control::protocol::Peer;

/// What admits a connection. It comes from the store, and from the job's secret if there is one. It
/// never crosses a link.
pub(crate) type Key = [u8; 32];

/// What a node shows when it dials, to prove that a token is its own. It is never in the store, so
/// reading the key there is not enough to pose as a rank.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Credential(pub(crate) [u8; 16]);

impl Credential {
    pub(crate) fn token(self) -> Token {
        let digest = Secret::new(&self.0, b"token").sign(&[]);
        Token(std::array::from_fn(|index| digest[index]))
    }
}

/// The identity of a node, whatever rank it has. It is random, and new with each incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Token(pub(crate) [u8; 12]);

impl Token {
    /// Where the node listens for the others on its host.
    pub(crate) fn local_address(self) -> Address {
        Address::Local(format!("ringlet-{self}"))
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[derive(Clone)]
pub(crate) struct Entry {
    pub(crate) token: Token,
    pub(crate) process: Process,
    /// The lowest rank that this one shares memory with.
    pub(crate) host: Peer,
    /// One for each interface that it was given, best first. None for a peer on this host.
    pub(crate) addresses: Vec<SocketAddr>,
}

impl Entry {
    /// A peer in a job that has one host.
    pub(super) fn local(token: Token, process: Process) -> Self {
        Self { token, process, host: 0, addresses: Vec::new() }
    }

    pub(crate) fn is_local(&self) -> bool {
        self.addresses.is_empty()
    }
}

pub(crate) struct Directory {
    pub(crate) key: Key,
    /// Whether connections between hosts are encrypted.
    pub(crate) encrypts: bool,
    /// Where this node listens.
    pub(crate) own_ips: Vec<IpAddr>,
    /// This node's own.
    pub(crate) credential: Credential,
    pub(crate) entries: Vec<Entry>,
    /// The whole cores that each rank on this machine has.
    pub(crate) cores: usize,
}

impl Directory {
    /// For the log: the process of `me`, and the first few hosts.
    pub(super) fn describe(&self, me: Peer) -> (&Process, String) {
        const MOST: usize = 32;
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        self.entries
            .iter()
            .zip(0..)
            .for_each(|(it, peer)| hosts.entry(it.host).or_default().push(peer));
        let describe = |peers: &Vec<Peer>| {
            let Entry { process, addresses, .. } = &self.entries[peers[0]];
            let at = addresses.first().map_or("here".into(), |at| format!("the first at {at}"));
            format!("\n  {} on {}, {at}", NamedRanks::unmet(peers.clone()), process.host)
        };
        let lines = String::from_iter(hosts.values().take(MOST).map(describe));
        (&self.entries[me].process, format!("Hosts: {}{lines}", hosts.len()))
    }
}

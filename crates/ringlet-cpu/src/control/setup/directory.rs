//! Where every rank of a node's job is. Fixed at set-up, so nothing later needs the store.

use std::fmt;
use std::net::SocketAddr;

use ringlet_sys::socket::Address;
use ringlet_work::Process;
use ringlet_work::handshake::Secret;
use serde::{Deserialize, Serialize};

use crate::control::protocol::Peer;

/// What admits a connection. It comes from the store and never crosses a link.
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
    /// Absent for a peer on this host.
    pub(crate) address: Option<SocketAddr>,
}

impl Entry {
    /// A peer in a job that has one host.
    pub(super) fn local(token: Token, process: Process) -> Self {
        Self { token, process, host: 0, address: None }
    }
}

pub(crate) struct Directory {
    pub(crate) key: Key,
    /// This node's own.
    pub(crate) credential: Credential,
    pub(crate) entries: Vec<Entry>,
    /// The whole cores that each rank on this machine has.
    pub(crate) cores: usize,
}

//! Where every rank of a node's job is. Fixed at set-up, so nothing later needs the store.

use std::io;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use socket2::SockAddr;

use crate::spin::Spin;

/// A rank in the group that made the node. Later groups map their own ranks to these.
pub(crate) type Peer = usize;

/// What admits a connection. It comes from the store and never crosses a link.
pub(crate) type Secret = [u8; 32];

/// The random name of one rank's sockets, new with each incarnation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Token(pub(crate) [u8; 12]);

impl Token {
    /// An abstract Unix address, which leaves no file and dies with its socket.
    pub(crate) fn unix_address(self, suffix: &str) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0{}{suffix}", self.socket_name()))
    }

    /// The name of an abstract Unix socket, which leaves no file and dies with its owner.
    pub(crate) fn socket_name(self) -> String {
        let hex: String = self.0.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("ringlet-{hex}")
    }
}

pub(crate) struct Entry {
    pub(crate) token: Token,
    /// The lowest rank that this one shares memory with.
    pub(crate) host: Peer,
    /// Absent in a job on one host, which opens no port.
    pub(crate) address: Option<SocketAddr>,
}

pub(crate) struct Directory {
    pub(crate) secret: Secret,
    pub(crate) entries: Vec<Entry>,
    /// How ranks on this machine wait.
    pub(crate) spin: Spin,
}

/// Bytes from the operating system's generator.
pub(crate) fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

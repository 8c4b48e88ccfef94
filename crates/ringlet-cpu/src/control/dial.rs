//! An attempt to reach a peer, and what its failure says about that peer.
//!
//! A link that closes proves nothing, so the node dials again. A refusal then comes from the
//! peer's own host, which has seen the process end. Silence may only be a cut in the network.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use socket2::SockAddr;

use super::directory::Peer;
use super::handshake::{Purpose, Refusal, version_mismatch};
use super::registry::Registry;

pub(super) struct Dial {
    pub(super) peer: Peer,
    pub(super) purpose: Purpose,
    /// When the peer's host was last heard from, or the first attempt was made.
    pub(super) since: Instant,
    attempts: u32,
}

/// Why a connection ended.
pub(super) enum Failure {
    Io(io::Error),
    Refused(Refusal),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Failure {
    /// Whether the kernel gave up on a host that does not answer.
    pub(super) fn is_silence(&self) -> bool {
        use ErrorKind::{HostUnreachable, NetworkDown, NetworkUnreachable, TimedOut};
        let Self::Io(error) = self else { return false };
        matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable | NetworkDown)
    }
}

pub(super) enum Next {
    RetryIn(Duration),
    Lost { how: String, certain: bool },
}

const ADVICE: &str = "check the network and any firewall, or choose an interface with \
                      RINGLET_SOCKET_IFNAME and ports with RINGLET_PORT_RANGE";

impl Dial {
    pub(super) fn new(peer: Peer, purpose: Purpose) -> Self {
        Self { peer, purpose, since: Instant::now(), attempts: 0 }
    }

    pub(super) fn address(&self, registry: &Registry) -> io::Result<SockAddr> {
        match self.remote_address(registry) {
            Some(address) => Ok(address.into()),
            None => registry.directory.entries[self.peer].token.unix_address(""),
        }
    }

    /// Absent for a peer on this host.
    fn remote_address(&self, registry: &Registry) -> Option<SocketAddr> {
        registry.directory.entries[self.peer]
            .address
            .filter(|_| !registry.shares_host_with(self.peer))
    }

    /// Decides after an attempt that failed. `met` is whether the peer was ever reached.
    pub(super) fn failed(
        &mut self,
        registry: &Registry,
        failure: Failure,
        silence_limit: Duration,
        met: bool,
    ) -> Next {
        let remote = self.remote_address(registry);
        let at = remote.map(|address| format!(" at {address}")).unwrap_or_default();
        let ended = |how| Next::Lost { how, certain: true };
        let error = match failure {
            Failure::Refused(Refusal::Version(theirs)) => {
                return Next::Lost { how: version_mismatch(theirs), certain: false };
            }
            Failure::Refused(Refusal::Unauthenticated) => {
                return ended(format!("its process has ended, and another answers{at}"));
            }
            Failure::Io(error) => error,
        };
        match error.kind() {
            ErrorKind::ConnectionRefused if met || remote.is_none() => {
                ended(format!("its process{at} has ended"))
            }
            ErrorKind::ConnectionRefused => {
                ended(format!("nothing listens{at}. Its process has ended, or else {ADVICE}"))
            }
            // The backlog of a stopped rank on this host is full: it is late, not lost.
            ErrorKind::WouldBlock => Next::RetryIn(ringlet_work::TICK),
            _ if self.since.elapsed() >= silence_limit => {
                let advice = match Errno::from_io_error(&error) {
                    Some(Errno::MFILE) => "raise `ulimit -n` for the rank that calls it",
                    _ => ADVICE,
                };
                let how = format!("it cannot be reached{at} ({error}); {advice}");
                Next::Lost { how, certain: false }
            }
            _ => {
                self.attempts += 1;
                Next::RetryIn(Duration::from_millis(1 << self.attempts.min(8)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::Node;

    #[test]
    fn a_lack_of_descriptors_is_not_blamed_on_the_network() {
        let nodes = Node::for_threads(2).unwrap();
        let failure = io::Error::from(Errno::MFILE).into();
        let next = Dial::new(1, Purpose::Control).failed(&nodes[0], failure, Duration::ZERO, false);
        assert!(matches!(next, Next::Lost { how, certain: false } if how.contains("ulimit -n")));
    }
}

//! A one-way stream to or from a peer, and the doorbell that wakes a progress thread who sleeps on some.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use ringlet_work::Rank;
use ringlet_work::fork::Guarded;
use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use super::ring::Ring;
use crate::membership::Membership;

/// Never blocks. A stream that has ended just stays silent: the progress thread finds out why.
pub(super) enum Pipe {
    Connecting,
    /// Since when.
    Disconnected(Instant),
    Ring(Ring),
    /// Shared with the progress thread, who polls it without the lock.
    Socket(Arc<Guarded<TcpStream>>),
}

impl Pipe {
    fn check_io(&mut self, outcome: io::Result<usize>) -> io::Result<usize> {
        match outcome {
            Ok(moved) if moved > 0 => Ok(moved),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Err(error)
            }
            _ => {
                if let Self::Socket(_) = self {
                    *self = Self::Disconnected(Instant::now());
                }
                Err(ErrorKind::WouldBlock.into())
            }
        }
    }

    /// Prepares to sleep until the pipe can move. A socket is to be polled; a ring rings the doorbell.
    pub(super) fn arm(&self) -> Option<Arc<Guarded<TcpStream>>> {
        match self {
            Self::Connecting | Self::Disconnected(_) => None,
            Self::Ring(ring) => {
                ring.arm();
                None
            }
            Self::Socket(socket) => Some(socket.clone()),
        }
    }

    pub(super) fn must_wake_peer(&mut self) -> bool {
        if let Self::Ring(ring) = self { ring.must_wake_peer() } else { false }
    }
}

impl Read for Pipe {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let outcome = match self {
            Self::Connecting | Self::Disconnected(_) => Ok(0),
            Self::Ring(ring) => ring.read(bytes),
            Self::Socket(socket) => (&***socket).read(bytes),
        };
        self.check_io(outcome)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let outcome = match self {
            Self::Connecting | Self::Disconnected(_) => Ok(0),
            Self::Ring(ring) => ring.write(bytes),
            Self::Socket(socket) => SockRef::from(&***socket)
                .send_with_flags(bytes, rustix::net::SendFlags::NOSIGNAL.bits() as i32),
        };
        self.check_io(outcome)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A datagram socket with a name that every rank of the host can derive. One doorbell serves all of a
/// group's rings, so descriptors do not grow with them. A stray datagram is only a wake-up.
pub(super) struct Doorbell {
    socket: Guarded<Socket>,
    own_address: SockAddr,
}

impl Doorbell {
    pub(super) fn new(group: &Membership) -> io::Result<Self> {
        let socket = Guarded::open(|| Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None))?;
        let own_address = Self::address(group, group.rank_info.rank)?;
        socket.bind(&own_address)?;
        Ok(Self { socket, own_address })
    }

    fn address(group: &Membership, rank: Rank) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0{}", group.socket_name(rank)))
    }

    /// A ring that fails costs one tick, since a progress thread with work to do sleeps no longer.
    pub(super) fn ring(&self, group: &Membership, rank: Rank) {
        let _ = Self::address(group, rank).and_then(|address| self.socket.send_to(&[0], &address));
    }

    pub(super) fn ring_own(&self) {
        let _ = self.socket.send_to(&[0], &self.own_address);
    }

    pub(super) fn drain(&self) {
        for _ in 0..64 {
            if (&*self.socket).read(&mut [0]).is_err() {
                break;
            }
        }
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

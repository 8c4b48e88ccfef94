//! A one-way stream to or from a peer, and the doorbell that wakes a progress thread that sleeps on some.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ringlet_call::{Span, SpanMut};
use ringlet_net::Connection;
use ringlet_sys::event::Interest;
use ringlet_sys::socket::{Address, Socket};
use ringlet_work::Rank;

use super::ring::Ring;
use crate::membership::Membership;

/// Never blocks: a send or a receive returns the number of bytes that it moved.
pub(super) enum Pipe {
    Ring(Ring),
    Network(Connection),
}

impl Pipe {
    pub(super) fn send(&mut self, head: &[u8], body: Span<'_>) -> usize {
        match self {
            Self::Ring(ring) => ring.send(head, body),
            Self::Network(connection) => connection.send(head, body),
        }
    }

    pub(super) fn receive(&mut self, into: SpanMut<'_>) -> usize {
        match self {
            Self::Ring(ring) => ring.receive(into),
            Self::Network(connection) => connection.receive(into),
        }
    }

    pub(super) fn ring(&mut self) -> Option<&mut Ring> {
        if let Self::Ring(ring) = self { Some(ring) } else { None }
    }

    pub(super) fn connection(&self) -> Option<&Connection> {
        if let Self::Network(connection) = self { Some(connection) } else { None }
    }

    /// Prepares to sleep until the pipe can move. A socket is to be polled; a ring rings the doorbell.
    pub(super) fn arm(&self, interest: Interest) -> Option<(Arc<Socket>, Interest)> {
        if let Self::Ring(ring) = self {
            ring.arm();
        }
        Some((self.connection()?.socket(interest)?.clone(), interest))
    }

    pub(super) fn must_wake_peer(&mut self) -> bool {
        self.ring().is_some_and(Ring::must_wake_peer)
    }
}

/// A datagram socket with a name that every rank of the host can derive. One doorbell serves all of a
/// group's rings, so descriptors do not grow with them. A stray datagram is only a wake-up.
pub(super) struct Doorbell {
    socket: Socket,
    own_address: Address,
}

impl Doorbell {
    pub(super) fn new(group: &Membership) -> io::Result<Self> {
        let own_address = Self::address(group, group.rank_info.rank);
        Ok(Self { socket: Socket::bind_datagram(&own_address)?, own_address })
    }

    fn address(group: &Membership, rank: Rank) -> Address {
        Address::Local(group.socket_name(rank))
    }

    /// A ring that fails costs one tick, since a progress thread with work to do sleeps no longer.
    pub(super) fn ring(&self, group: &Membership, rank: Rank) {
        let _ = self.socket.send_to(&[0], &Self::address(group, rank));
    }

    pub(super) fn ring_own(&self) {
        let _ = self.socket.send_to(&[0], &self.own_address);
    }

    pub(super) fn drain(&self) {
        let _ = (0..64).try_for_each(|_| (&self.socket).read(&mut [0]).map(drop));
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

//! Moves whole spans over a transport that takes what it can.

use std::future::poll_fn;
use std::task::Poll;

use ringlet_call::{Cache, Span, SpanMut};

use crate::Tuning;
use crate::scratch::Scratch;
use crate::task::pause;

/// An ordered, reliable stream of bytes to and from each other host. No call blocks.
///
/// Both methods return the number of bytes moved, and are never asked to move none. A return of
/// 0 means that the task is waiting for this peer, whether it is slow, not yet connected or gone.
pub trait Transport {
    /// Takes some of `head` followed by `body` for `peer`.
    fn send(&self, peer: usize, head: &[u8], body: Span<'_>) -> usize;

    /// Fills the start of `into` with what has come from `peer`.
    fn receive(&self, peer: usize, into: SpanMut<'_>) -> usize;
}

/// All that an algorithm has to work with.
pub(crate) struct Wire<'a> {
    pub(crate) transport: &'a dyn Transport,
    pub(crate) scratch: &'a Scratch,
    pub(crate) tuning: Tuning,
    /// This host.
    pub(crate) me: usize,
    /// The number of hosts.
    pub(crate) hosts: usize,
}

impl Wire<'_> {
    /// The host `distance` places further round the ring.
    pub(crate) fn ahead(&self, distance: usize) -> usize {
        (self.me + distance) % self.hosts
    }

    /// The host `distance` places back.
    pub(crate) fn behind(&self, distance: usize) -> usize {
        self.ahead(self.hosts - distance % self.hosts)
    }

    /// Sends `body`. An empty one costs nothing, not even a connection.
    pub(crate) async fn send(&self, peer: usize, body: Span<'_>) {
        self.send_after(peer, &[], body).await;
    }

    /// Sends `head` and then `body`, in one write if they fit.
    pub(crate) async fn send_after(&self, peer: usize, head: &[u8], body: Span<'_>) {
        let send = |done: usize, most| {
            let body = body.window(done.saturating_sub(head.len()), most);
            self.transport.send(peer, head.get(done..).unwrap_or_default(), body)
        };
        self.transfer(head.len() + body.len(), send).await;
    }

    /// Fills `into`. An empty one costs nothing, not even a connection.
    pub(crate) async fn receive(&self, peer: usize, into: SpanMut<'_>) {
        let receive = |done, most| self.transport.receive(peer, into.window(done, most));
        self.transfer(into.len(), receive).await;
    }

    /// Copies this host's own part, while transfers go on.
    pub(crate) async fn copy(&self, from: Span<'_>, to: SpanMut<'_>) {
        let copy = |done, most| {
            to.window(done, most).copy_from(Cache::Keep, from.window(done, most));
            most
        };
        self.transfer(if to.is_same(&from) { 0 } else { to.len() }, copy).await;
    }

    /// Moves `len` bytes, with a pause after each segment. `attempt` is told how many are done
    /// and how many more the segment has, and returns how many it moved.
    async fn transfer(&self, len: usize, mut attempt: impl FnMut(usize, usize) -> usize) {
        let mut done = 0;
        while done < len {
            if done > 0 {
                pause().await;
            }
            let end = len.min(done + self.tuning.segment);
            poll_fn(|_| {
                while done < end {
                    match attempt(done, end - done) {
                        0 => return Poll::Pending,
                        moved => done += moved,
                    }
                }
                Poll::Ready(())
            })
            .await;
        }
    }
}

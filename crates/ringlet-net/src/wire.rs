//! Moves spans over byte streams. Contiguous memory goes straight to and from the link.
#![allow(unsafe_code)]

use std::future::poll_fn;
use std::io::IoSlice;
use std::task::Poll;

use ringlet_call::Span;
use ringlet_work::Result;

use crate::Tuning;
use crate::scratch::Scratch;
use crate::task::pause;

/// An ordered, reliable stream of bytes to and from each other host. No call blocks.
///
/// Both methods return the number of bytes moved, and are never asked to move none. A return of
/// 0 means that the task is waiting for this peer, whether it is slow, not yet connected or gone.
pub trait Transport {
    /// Takes some of `bytes` for `peer`.
    fn send(&self, peer: usize, bytes: &[IoSlice<'_>]) -> Result<usize>;

    /// Fills the start of `into` with what has come from `peer`.
    fn receive(&self, peer: usize, into: &mut [u8]) -> Result<usize>;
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
    pub(crate) async fn send(&self, peer: usize, body: Span<'_>) -> Result<()> {
        self.send_after(peer, &[], body).await
    }

    /// Sends `head` and then `body`, in one write if they fit.
    pub(crate) async fn send_after(&self, peer: usize, head: &[u8], body: Span<'_>) -> Result<()> {
        let segment = self.tuning.segment;
        self.send_segment(peer, head, body.window(0, segment)).await?;
        for offset in (segment..body.len()).step_by(segment) {
            pause().await;
            self.send_segment(peer, &[], body.window(offset, segment)).await?;
        }
        Ok(())
    }

    async fn send_segment(&self, peer: usize, head: &[u8], body: Span<'_>) -> Result<()> {
        let mut packed = self.scratch.lease(if body.address().is_some() { 0 } else { body.len() });
        if body.address().is_none() {
            body.read(&mut packed);
        }
        transfer(head.len() + body.len(), |done| {
            // SAFETY: the slice ends with this closure's call, in which nothing but the link runs.
            let body = unsafe { body.as_slice() }.unwrap_or(&packed);
            match done.checked_sub(head.len()) {
                Some(done) => self.transport.send(peer, &[IoSlice::new(&body[done..])]),
                None => {
                    self.transport.send(peer, &[IoSlice::new(&head[done..]), IoSlice::new(body)])
                }
            }
        })
        .await
    }

    /// Fills `into`. An empty one costs nothing, not even a connection.
    pub(crate) async fn receive(&self, peer: usize, into: Span<'_>) -> Result<()> {
        for offset in (0..into.len()).step_by(self.tuning.segment) {
            if offset > 0 {
                pause().await;
            }
            self.receive_segment(peer, into.window(offset, self.tuning.segment)).await?;
        }
        Ok(())
    }

    async fn receive_segment(&self, peer: usize, into: Span<'_>) -> Result<()> {
        let mut packed = self.scratch.lease(if into.address().is_some() { 0 } else { into.len() });
        transfer(into.len(), |done| {
            // SAFETY: the slice ends with this closure's call, in which nothing but the link runs.
            let into = unsafe { into.as_mut_slice() }.unwrap_or(&mut packed);
            self.transport.receive(peer, &mut into[done..])
        })
        .await?;
        if into.address().is_none() {
            into.write(&packed);
        }
        Ok(())
    }

    /// Copies this host's own part, a segment at a time, so that transfers go on meanwhile.
    pub(crate) async fn copy(&self, from: Span<'_>, to: Span<'_>) -> Result<()> {
        let segment = self.tuning.segment;
        for offset in (0..if to.is_same(&from) { 0 } else { to.len() }).step_by(segment) {
            if offset > 0 {
                pause().await;
            }
            to.window(offset, segment).copy_from(from.window(offset, segment));
        }
        Ok(())
    }
}

/// Calls `attempt` with the bytes done so far, until they are `len`.
async fn transfer(len: usize, mut attempt: impl FnMut(usize) -> Result<usize>) -> Result<()> {
    let mut done = 0;
    poll_fn(|_| {
        while done < len {
            match attempt(done)? {
                0 => return Poll::Pending,
                moved => done += moved,
            }
        }
        Poll::Ready(Ok(()))
    })
    .await
}

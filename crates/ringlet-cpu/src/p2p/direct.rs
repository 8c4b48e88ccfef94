//! Large messages within a host, which the receiver reads where they lie if it can.
//!
//! It says so a piece at a time, which shows the sender that they move. At any point it can ask
//! for the rest through the ring.

use std::time::{Duration, Instant};

use ringlet_call::{Call, OpType};
use ringlet_work::{Rank, Result};

use super::Request;
use super::connections::Connections;
use super::frame::{Frame, LARGEST_EAGER};
use super::inbound::Accepted;
use crate::cache::cache_for_copy;
use crate::remote::{CopyBy, Exposed, Remote};

const PIECE: usize = 1 << 20;

impl Connections {
    /// Where `peer`, which is on this host, can read what is sent to it.
    pub(super) fn expose(&mut self, send: &Call, peer: Rank) -> Result<Option<Exposed>> {
        let input = send.input();
        match (input.len() > LARGEST_EAGER).then(|| Exposed::of(input)).flatten() {
            Some(Exposed::Private { .. }) if self.tuner.is_none() => Ok(None),
            exposed @ Some(Exposed::Heap { offset }) => {
                self.heaps.share(peer, offset + input.len()).map(|()| exposed)
            }
            exposed => Ok(exposed),
        }
    }

    /// Starts to move an offered message into `receive`.
    pub(super) fn accept(
        &mut self,
        source: Rank,
        id: u32,
        exposed: Option<Exposed>,
        receive: Request,
    ) -> Result<()> {
        let is_private = matches!(exposed, Some(Exposed::Private { .. }));
        let is_contiguous = receive.call.locations().1.address().is_some();
        let tuner = self.tuner.as_mut().filter(|_| is_private && is_contiguous);
        let way = tuner.and_then(|tuner| tuner.next(OpType::Recv, receive.call.bytes()));
        let exposed = exposed.filter(|_| !is_private || way == Some(CopyBy::Kernel));
        let mut has_to_wait = false;
        if let Some(from) = self.inbound.get_mut(&source) {
            has_to_wait = !from.to_read.is_empty();
            let timed = way.map(|way| (way, Instant::now()));
            from.accepted.insert(id, Accepted { receive, filled: 0, timed });
            from.to_read.extend(exposed.map(|exposed| (id, exposed)));
        }
        if exposed.is_none() {
            self.outbound_to(source)?.push_frame(Frame::ClearToSend { id });
        } else if has_to_wait {
            // So that those ahead of it count as its progress.
            self.outbound_to(source)?.push_frame(Frame::Read { id, len: 0 });
        }
        Ok(())
    }

    /// Gives the receive of a message that has all come.
    pub(super) fn received(&mut self, Accepted { receive, filled, timed }: Accepted) -> Request {
        if let (Some(tuner), Some((way, start))) = (&mut self.tuner, timed) {
            tuner.record(OpType::Recv, filled, way, start.elapsed());
        }
        receive
    }

    /// Reads the next piece that `source` has exposed, and tells whether there was one.
    pub(super) fn read_exposed(&mut self, source: Rank) -> Result<bool> {
        let Some(from) = self.inbound.get_mut(&source) else { return Ok(false) };
        let Some(&(id, exposed)) = from.to_read.front() else { return Ok(false) };
        let (Some(ring), Some(accepted)) = (from.pipe.ring(), from.accepted.get_mut(&id)) else {
            return Ok(false);
        };
        let whole = accepted.receive.call.bytes();
        self.heaps.receive(Duration::ZERO);
        let remote = match exposed {
            Exposed::Heap { offset } => self.heaps.find(source, offset, whole),
            Exposed::Private { address } => {
                Some(Remote::private(&self.identity, &ring.owner, address, whole))
            }
        };
        let Some(piece) = remote.map(|it| it.window(accepted.filled, PIECE)) else {
            return Ok(false);
        };
        let output = accepted.receive.call.output().window(accepted.filled, PIECE);
        let (len, was_read) = (piece.len(), piece.copy_to(cache_for_copy(whole), output));
        // The receive then waits for the news of why.
        if ring.owner.has_withdrawn() {
            from.to_read.clear();
            return Ok(false);
        }
        if !was_read {
            from.to_read.pop_front();
            self.tuner = None;
            self.outbound_to(source)?.push_frame(Frame::ClearToSend { id });
            return Ok(true);
        }
        (accepted.filled, from.moved) = (accepted.filled + len, from.moved + len);
        let is_whole = accepted.filled == whole;
        match is_whole.then(|| from.accepted.remove(&id)).flatten() {
            None => self.outbound_to(source)?.push_frame(Frame::Read { id, len }),
            Some(accepted) => {
                from.to_read.pop_front();
                let receive = self.received(accepted);
                self.outbound_to(source)?.acknowledge(Frame::Read { id, len }, receive);
            }
        }
        Ok(true)
    }
}

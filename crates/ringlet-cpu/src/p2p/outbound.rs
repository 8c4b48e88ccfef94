//! The sending half of the traffic with one peer.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use ringlet_call::{Call, Span};
use ringlet_work::Work;

use super::Request;
use super::frame::{Envelope, FRAME, Frame, LARGEST_EAGER, WINDOW};
use super::pipe::Pipe;
use crate::remote::Exposed;

/// A large message goes in pieces, so that other frames can pass between them.
const PIECE: usize = 256 << 10;

/// A frame to write, with the message whose `payload` follows it.
struct QueuedFrame {
    frame: Frame,
    /// The request that waits for it, and the range of its bytes that goes with this frame.
    payload: Option<(Request, Range<usize>)>,
}

pub(super) struct Outbound {
    pub(super) pipe: Pipe,
    /// Nothing is written before this has ended.
    pub(super) held_for: Option<Arc<Work>>,
    /// In order, and ahead of `accepted`.
    queue: VecDeque<QueuedFrame>,
    /// How much of the first of those has gone.
    written: usize,
    /// Messages that wait for the peer, with how much of each it has read if it will read it.
    offered: HashMap<u32, (Request, Option<usize>)>,
    /// Messages that the peer has asked for, with how much of each has gone.
    accepted: VecDeque<(u32, Request, usize)>,
    window: usize,
    next_id: u32,
    /// How many sends have not ended.
    pub(super) unfinished: usize,
    /// All bytes so far.
    pub(super) moved: usize,
}

impl Outbound {
    pub(super) fn new(pipe: Pipe) -> Self {
        let (held_for, queue, offered, accepted) = Default::default();
        let (written, window, next_id, unfinished, moved) = (0, WINDOW, 0, 0, 0);
        Self {
            pipe,
            held_for,
            queue,
            written,
            offered,
            accepted,
            window,
            next_id,
            unfinished,
            moved,
        }
    }

    fn is_eager(&self, envelope: Envelope) -> bool {
        envelope.len <= LARGEST_EAGER && envelope.cost() <= self.window
    }

    /// Sends a small message at once, if nothing is ahead of it and the ring has room for all of it.
    #[inline]
    pub(super) fn send_now(&mut self, send: &Call) -> bool {
        let envelope = Envelope::of(send);
        let may_go = self.is_eager(envelope) && !self.has_frames() && self.held_for.is_none();
        let (Some(ring), true) = (self.pipe.ring(), may_go) else { return false };
        if ring.available(FRAME + envelope.len) < FRAME + envelope.len {
            return false;
        }
        let mut rest = send.input();
        // The first step has room for the frame, which begins on a line.
        rest.take(ring.send(&Frame::Eager(envelope).encode(), rest) - FRAME);
        while !rest.is_empty() {
            rest.take(ring.send(&[], rest));
        }
        (self.window, self.moved) =
            (self.window - envelope.cost(), self.moved + FRAME + envelope.len);
        true
    }

    pub(super) fn send(&mut self, send: Request, exposed: Option<Exposed>) {
        let envelope = Envelope::of(&send.call);
        self.unfinished += 1;
        if self.is_eager(envelope) {
            self.window -= envelope.cost();
            let payload = Some((send, 0..envelope.len));
            self.queue.push_back(QueuedFrame { frame: Frame::Eager(envelope), payload });
        } else {
            self.next_id = self.next_id.wrapping_add(1);
            self.offered.insert(self.next_id, (send, None));
            self.push_frame(Frame::ReadyToSend { id: self.next_id, envelope, exposed });
        }
    }

    pub(super) fn push_frame(&mut self, frame: Frame) {
        self.queue.push_back(QueuedFrame { frame, payload: None });
    }

    pub(super) fn credit(&mut self, bytes: usize) {
        self.window = self.window.saturating_add(bytes).min(WINDOW);
    }

    pub(super) fn accept(&mut self, id: u32) -> Option<()> {
        let (send, gone) = self.offered.remove(&id)?;
        self.accepted.push_back((id, send, gone.unwrap_or(0)));
        Some(())
    }

    /// Notes that the peer has read more of an offer. Gives the send once it has read all.
    pub(super) fn was_read(&mut self, id: u32, len: usize) -> Option<Option<Request>> {
        let (send, gone) = self.offered.get_mut(&id)?;
        let all = gone.unwrap_or(0).checked_add(len).filter(|&all| all <= send.call.bytes())?;
        (*gone, self.moved) = (Some(all), self.moved + len);
        Some(if all == send.call.bytes() { self.withdraw(id) } else { None })
    }

    /// Ends `receive` once `frame` has gone, so that its sender hears even if this process ends.
    pub(super) fn acknowledge(&mut self, frame: Frame, receive: Request) {
        self.unfinished += 1;
        self.queue.push_back(QueuedFrame { frame, payload: Some((receive, 0..0)) });
    }

    /// The offers that the peer will read itself, or else those that it has not answered.
    fn offers(&self, answered: bool) -> impl Iterator<Item = &Request> {
        self.offered
            .values()
            .filter(move |(_, gone)| gone.is_some() == answered)
            .map(|(send, _)| send)
    }

    pub(super) fn withdraw(&mut self, id: u32) -> Option<Request> {
        self.offered.remove(&id).map(|(send, _)| send).inspect(|_| self.unfinished -= 1)
    }

    pub(super) fn has_frames(&self) -> bool {
        !self.queue.is_empty() || !self.accepted.is_empty()
    }

    /// The sends that have not ended.
    pub(super) fn sends(&self) -> impl Iterator<Item = &Request> {
        self.under_way().chain(self.offers(false))
    }

    /// The sends that do not wait for the peer to ask for them.
    pub(super) fn under_way(&self) -> impl Iterator<Item = &Request> {
        let framed = self.queue.iter().filter_map(|item| Some(&item.payload.as_ref()?.0));
        framed.chain(self.accepted.iter().map(|(_, send, _)| send)).chain(self.offers(true))
    }

    /// Writes until the pipe is full or a piece has gone, and returns how many bytes that was.
    pub(super) fn write(&mut self, mut sent: impl FnMut(Request)) -> usize {
        self.held_for.take_if(|work| work.outcome().is_some());
        if self.held_for.is_some() {
            return 0;
        }
        let mut moved = 0;
        while moved < PIECE {
            if self.queue.is_empty()
                && let Some((id, send, gone)) = self.accepted.pop_front()
            {
                let len = (send.call.bytes() - gone).min(PIECE);
                let payload = Some((send, gone..gone + len));
                self.queue.push_back(QueuedFrame { frame: Frame::Data { id, len }, payload });
            }
            let Some(QueuedFrame { frame, payload }) = self.queue.front() else { break };
            let body = payload.as_ref().map_or(Span::default(), |(send, bytes)| {
                send.call.input().window(bytes.start, bytes.len())
            });
            let rest = body.window(self.written.saturating_sub(FRAME), usize::MAX);
            match self.pipe.send(&frame.encode()[self.written.min(FRAME)..], rest) {
                0 => break,
                taken => (self.written, moved) = (self.written + taken, moved + taken),
            }
            if self.written < FRAME + body.len() {
                continue;
            }
            self.written = 0;
            match self.queue.pop_front().and_then(|item| Some((item.frame, item.payload?))) {
                Some((Frame::Data { id, .. }, (send, bytes))) if bytes.end < send.call.bytes() => {
                    self.accepted.push_front((id, send, bytes.end));
                }
                Some((_, (send, _))) => {
                    self.unfinished -= 1;
                    sent(send);
                }
                None => {}
            }
        }
        self.moved += moved;
        moved
    }
}

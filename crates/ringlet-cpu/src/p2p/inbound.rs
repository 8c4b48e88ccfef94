//! The receiving half of the traffic with one peer: bytes in, whole frames and messages out.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use ringlet_call::{Call, Span};

use super::Request;
use super::frame::{Envelope, FRAME, Frame, LARGEST_EAGER, WINDOW};
use super::pipe::Pipe;
use crate::remote::{CopyBy, Exposed};

/// A receive whose offer was accepted.
pub(super) struct Accepted {
    pub(super) receive: Request,
    /// How much has come.
    pub(super) filled: usize,
    /// If there was a choice of ways: the one that was taken, and when.
    pub(super) timed: Option<(CopyBy, Instant)>,
}

/// Something whole that has come.
pub(super) enum Arrival {
    /// A small message.
    Eager(Envelope, Vec<u8>),
    /// A receive whose offered message is complete.
    Received(Accepted),
    /// A frame with no payload.
    Frame(Frame),
    /// A piece of a large message.
    Piece,
    /// Bytes that no ringlet would send.
    Malformed,
}

/// What the next bytes are.
enum Due {
    Frame([u8; FRAME]),
    Eager(Envelope, Vec<u8>),
    Data { id: u32, len: usize },
}

const FRAME_DUE: Due = Due::Frame([0; FRAME]);

pub(super) struct Inbound {
    pub(super) pipe: Pipe,
    due: Due,
    /// How much of that has come.
    filled: usize,
    pub(super) accepted: HashMap<u32, Accepted>,
    /// Those of them that this rank reads where they lie, in order.
    pub(super) to_read: VecDeque<(u32, Exposed)>,
    /// How much of the window the sender has used and not been given back.
    held: usize,
    /// How much of that is free again.
    freed: usize,
    /// All bytes so far.
    pub(super) moved: usize,
}

impl Inbound {
    pub(super) fn new(pipe: Pipe) -> Self {
        let (accepted, to_read) = Default::default();
        Self { pipe, due: FRAME_DUE, filled: 0, accepted, to_read, held: 0, freed: 0, moved: 0 }
    }

    /// The receives whose offers were accepted.
    pub(super) fn receives(&self) -> impl Iterator<Item = &Request> {
        self.accepted.values().map(|accepted| &accepted.receive)
    }

    /// Notes that a small message has been received, and returns the credit to send, if any is due.
    pub(super) fn free(&mut self, envelope: Envelope) -> Option<usize> {
        self.freed += envelope.cost();
        let credit = (self.freed >= WINDOW / 4).then(|| std::mem::take(&mut self.freed))?;
        self.held -= credit;
        Some(credit)
    }

    /// Fills `receive` if its message is next in the ring, and is small. `None` until that is known.
    #[inline]
    pub(super) fn receive_now(&mut self, receive: &mut Call) -> Option<bool> {
        let is_between_messages = matches!(self.due, Due::Frame(_)) && self.filled == 0;
        let (Some(ring), true) = (self.pipe.ring(), is_between_messages) else {
            return Some(false);
        };
        let (envelope, mut frame) = (Envelope::of(receive), ring.peek()?);
        if !matches!(Frame::decode(&frame), Some(Frame::Eager(sent)) if sent == envelope) {
            return Some(false);
        }
        if ring.available(FRAME + envelope.len) < FRAME + envelope.len {
            return None;
        }
        for mut rest in [Span::of_mut(&mut frame), receive.output()] {
            while !rest.is_empty() {
                rest.take(ring.receive(rest));
            }
        }
        (self.held, self.moved) = (self.held + envelope.cost(), self.moved + FRAME + envelope.len);
        Some(true)
    }

    /// `None` once the pipe is empty.
    pub(super) fn read(&mut self) -> Option<Arrival> {
        loop {
            let whole = match &mut self.due {
                Due::Frame(bytes) => Span::of_mut(bytes),
                Due::Eager(_, bytes) => Span::of_mut(bytes),
                Due::Data { id, len } => {
                    let Accepted { receive, filled, .. } = self.accepted.get_mut(id)?;
                    receive.call.output().window(*filled, *len)
                }
            };
            while self.filled < whole.len() {
                match self.pipe.receive(whole.window(self.filled, usize::MAX)) {
                    0 => return None,
                    got => (self.filled, self.moved) = (self.filled + got, self.moved + got),
                }
            }
            self.filled = 0;
            let arrival = match std::mem::replace(&mut self.due, FRAME_DUE) {
                Due::Frame(bytes) => self.begin(Frame::decode(&bytes)),
                Due::Eager(envelope, bytes) => Some(Arrival::Eager(envelope, bytes)),
                Due::Data { id, len } => {
                    let Accepted { receive, filled, .. } = self.accepted.get_mut(&id)?;
                    *filled += len;
                    if *filled < receive.call.bytes() {
                        return Some(Arrival::Piece);
                    }
                    Some(Arrival::Received(self.accepted.remove(&id)?))
                }
            };
            if arrival.is_some() {
                return arrival;
            }
        }
    }

    /// Checks a frame's length before anything is done with it. `None` if a payload follows.
    fn begin(&mut self, frame: Option<Frame>) -> Option<Arrival> {
        let room = |id| self.accepted.get(&id).map(|it| it.receive.call.bytes() - it.filled);
        self.due = match frame {
            Some(Frame::Eager(envelope))
                if envelope.len <= LARGEST_EAGER && self.held + envelope.cost() <= WINDOW =>
            {
                self.held += envelope.cost();
                Due::Eager(envelope, vec![0; envelope.len])
            }
            Some(Frame::Data { id, len }) if room(id).is_some_and(|room| len <= room) => {
                Due::Data { id, len }
            }
            None | Some(Frame::Eager(_) | Frame::Data { .. }) => return Some(Arrival::Malformed),
            Some(frame) => return Some(Arrival::Frame(frame)),
        };
        None
    }
}

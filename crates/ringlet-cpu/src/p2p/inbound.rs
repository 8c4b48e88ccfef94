//! The receiving half of the traffic with one peer: bytes in, whole frames and messages out.

use std::collections::HashMap;
use std::io::Read;

use super::Request;
use super::frame::{Envelope, FRAME, Frame, LARGEST_EAGER, WINDOW};
use super::pipe::Pipe;

/// Something whole that has come.
pub(super) enum Arrival {
    /// A small message.
    Eager(Envelope, Vec<u8>),
    /// A receive whose offered message is complete.
    Received(Request),
    /// A frame with no payload.
    Frame(Frame),
    /// A piece of a large message.
    Piece,
    /// Bytes that no ringlet would send.
    Malformed,
}

enum ReadState {
    Frame { bytes: [u8; FRAME], filled: usize },
    Eager { envelope: Envelope, bytes: Vec<u8>, filled: usize },
    Data { id: u32, left: usize },
}

const NEXT_FRAME: ReadState = ReadState::Frame { bytes: [0; FRAME], filled: 0 };

pub(super) struct Inbound {
    pub(super) pipe: Pipe,
    state: ReadState,
    /// Receives whose offers were accepted, with how much of each has come.
    pub(super) accepted: HashMap<u32, (Request, usize)>,
    /// How much of the window the sender has used and not been given back.
    held: usize,
    /// How much of that is free again.
    freed: usize,
    /// All bytes so far.
    pub(super) moved: usize,
}

impl Inbound {
    pub(super) fn new(pipe: Pipe) -> Self {
        Self { pipe, state: NEXT_FRAME, accepted: HashMap::new(), held: 0, freed: 0, moved: 0 }
    }

    /// The receives whose offers were accepted.
    pub(super) fn receives(&self) -> impl Iterator<Item = &Request> {
        self.accepted.values().map(|(receive, _)| receive)
    }

    /// Notes that a small message has been received, and returns the credit to send, if any is due.
    pub(super) fn free(&mut self, envelope: Envelope) -> Option<usize> {
        self.freed += envelope.cost();
        let credit = (self.freed >= WINDOW / 4).then(|| std::mem::take(&mut self.freed))?;
        self.held -= credit;
        Some(credit)
    }

    /// `None` once the pipe is empty.
    pub(super) fn read(&mut self) -> Option<Arrival> {
        loop {
            self.moved += match &mut self.state {
                ReadState::Frame { bytes, filled: FRAME } => {
                    let frame = Frame::decode(bytes);
                    match self.begin(frame) {
                        Some(arrival) => return Some(arrival),
                        None => 0,
                    }
                }
                ReadState::Frame { bytes, filled } => {
                    self.pipe.read(&mut bytes[*filled..]).inspect(|n| *filled += n).ok()?
                }
                ReadState::Eager { envelope, bytes, filled } if *filled == bytes.len() => {
                    let arrival = Arrival::Eager(*envelope, std::mem::take(bytes));
                    self.state = NEXT_FRAME;
                    return Some(arrival);
                }
                ReadState::Eager { bytes, filled, .. } => {
                    self.pipe.read(&mut bytes[*filled..]).inspect(|n| *filled += n).ok()?
                }
                &mut ReadState::Data { id, left: 0 } => {
                    self.state = NEXT_FRAME;
                    let (receive, filled) = self.accepted.get(&id)?;
                    if *filled < receive.call.bytes() {
                        return Some(Arrival::Piece);
                    }
                    return self
                        .accepted
                        .remove(&id)
                        .map(|(receive, _)| Arrival::Received(receive));
                }
                ReadState::Data { id, left } => {
                    let (receive, filled) = self.accepted.get_mut(id)?;
                    let got = receive
                        .call
                        .output()
                        .window(*filled, *left)
                        .read_from(&mut self.pipe)
                        .ok()?;
                    (*filled, *left) = (*filled + got, *left - got);
                    got
                }
            };
        }
    }

    /// Checks a frame's length before anything is done with it. `None` if a payload follows.
    fn begin(&mut self, frame: Option<Frame>) -> Option<Arrival> {
        self.state = NEXT_FRAME;
        let room =
            |id| self.accepted.get(&id).map(|(receive, filled)| receive.call.bytes() - filled);
        self.state = match frame {
            Some(Frame::Eager(envelope))
                if envelope.len <= LARGEST_EAGER && self.held + envelope.cost() <= WINDOW =>
            {
                self.held += envelope.cost();
                ReadState::Eager { envelope, bytes: vec![0; envelope.len], filled: 0 }
            }
            Some(Frame::Data { id, len }) if room(id).is_some_and(|room| len <= room) => {
                ReadState::Data { id, left: len }
            }
            None | Some(Frame::Eager(_) | Frame::Data { .. }) => return Some(Arrival::Malformed),
            Some(frame) => return Some(Arrival::Frame(frame)),
        };
        None
    }
}

//! The sending half of the traffic with one peer.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::sync::Arc;

use ringlet_work::Work;

use super::Request;
use super::frame::{Envelope, FRAME, Frame, LARGEST_EAGER, WINDOW};
use super::pipe::Pipe;

/// A large message goes in pieces, so that other frames can pass between them.
const PIECE: usize = 256 << 10;

/// A frame to write, with the message whose `payload` follows it.
struct QueuedFrame {
    frame: Frame,
    /// The send, and the range of its bytes that goes with this frame.
    payload: Option<(Request, std::ops::Range<usize>)>,
}

pub(super) struct Outbound {
    pub(super) pipe: Pipe,
    /// Nothing is written before this has ended.
    pub(super) held_for: Option<Arc<Work>>,
    /// In order, and ahead of `accepted`.
    queue: VecDeque<QueuedFrame>,
    offered: HashMap<u32, Request>,
    /// Messages that the peer has asked for, with how much of each has gone.
    accepted: VecDeque<(u32, Request, usize)>,
    /// The frame, and a small payload with it, that is being written; and what is left of it.
    head: Vec<u8>,
    head_written: usize,
    current: Option<QueuedFrame>,
    window: usize,
    next_id: u32,
    /// All bytes so far.
    pub(super) moved: usize,
}

impl Outbound {
    pub(super) fn new(pipe: Pipe) -> Self {
        let (queue, offered, accepted, head, head_written, current, next_id) = Default::default();
        Self {
            pipe,
            held_for: None,
            queue,
            offered,
            accepted,
            head,
            head_written,
            current,
            window: WINDOW,
            next_id,
            moved: 0,
        }
    }

    pub(super) fn send(&mut self, send: Request) {
        let envelope = Envelope::of(&send.call);
        if envelope.len <= LARGEST_EAGER && envelope.cost() <= self.window {
            self.window -= envelope.cost();
            self.queue.push_back(QueuedFrame {
                frame: Frame::Eager(envelope),
                payload: Some((send, 0..envelope.len)),
            });
        } else {
            self.next_id = self.next_id.wrapping_add(1);
            self.offered.insert(self.next_id, send);
            self.push_frame(Frame::ReadyToSend { id: self.next_id, envelope });
        }
    }

    pub(super) fn push_frame(&mut self, frame: Frame) {
        self.queue.push_back(QueuedFrame { frame, payload: None });
    }

    pub(super) fn credit(&mut self, bytes: usize) {
        self.window = self.window.saturating_add(bytes).min(WINDOW);
    }

    pub(super) fn accept(&mut self, id: u32) -> Option<()> {
        self.accepted.push_back((id, self.offered.remove(&id)?, 0));
        Some(())
    }

    pub(super) fn withdraw(&mut self, id: u32) -> Option<Request> {
        self.offered.remove(&id)
    }

    pub(super) fn has_frames(&self) -> bool {
        self.current.is_some() || !self.queue.is_empty() || !self.accepted.is_empty()
    }

    /// The sends that have not ended.
    pub(super) fn sends(&self) -> impl Iterator<Item = &Request> {
        self.under_way().chain(self.offered.values())
    }

    /// The sends that do not wait for the peer to ask for them.
    pub(super) fn under_way(&self) -> impl Iterator<Item = &Request> {
        let items = self.current.iter().chain(&self.queue);
        let framed = items.filter_map(|item| item.payload.as_ref().map(|(send, _)| send));
        framed.chain(self.accepted.iter().map(|(_, send, _)| send))
    }

    /// Writes until the pipe is full or a piece has gone, and returns how many bytes that was.
    pub(super) fn write(&mut self, mut sent: impl FnMut(Request)) -> usize {
        self.held_for.take_if(|work| work.outcome().is_some());
        if self.held_for.is_some() {
            return 0;
        }
        let mut moved = 0;
        while moved < PIECE && (self.current.is_some() || self.begin_next()) {
            let Some(item) = &mut self.current else { break };
            let written = match &mut item.payload {
                _ if self.head_written < self.head.len() => self
                    .pipe
                    .write(&self.head[self.head_written..])
                    .inspect(|n| self.head_written += n),
                Some((send, bytes)) if bytes.start < bytes.end => {
                    let idle_wait = send.call.input().window(bytes.start, bytes.len());
                    idle_wait.write_to(&mut self.pipe).inspect(|n| bytes.start += n)
                }
                _ => Ok(0),
            };
            let Ok(written) = written else { break };
            moved += written;
            let payload_left = item.payload.as_ref().is_some_and(|(_, bytes)| !bytes.is_empty());
            if self.head_written == self.head.len() && !payload_left {
                match self.current.take() {
                    Some(QueuedFrame {
                        frame: Frame::Data { id, .. },
                        payload: Some((send, bytes)),
                    }) if bytes.end < send.call.bytes() => {
                        self.accepted.push_front((id, send, bytes.end));
                    }
                    Some(QueuedFrame { payload: Some((send, _)), .. }) => sent(send),
                    _ => {}
                }
            }
        }
        self.moved += moved;
        moved
    }

    fn begin_next(&mut self) -> bool {
        self.current = self.queue.pop_front().or_else(|| {
            let (id, send, gone) = self.accepted.pop_front()?;
            let len = (send.call.bytes() - gone).min(PIECE);
            Some(QueuedFrame {
                frame: Frame::Data { id, len },
                payload: Some((send, gone..gone + len)),
            })
        });
        let Some(item) = &mut self.current else { return false };
        self.head.clear();
        self.head.extend(item.frame.encode());
        self.head_written = 0;
        // A small payload goes in one write with its frame.
        if let Some((send, bytes)) = item.payload.as_mut().filter(|(_, bytes)| bytes.len() <= 2048)
        {
            self.head.resize(FRAME + bytes.len(), 0);
            send.call.input().window(bytes.start, bytes.len()).read(&mut self.head[FRAME..]);
            bytes.start = bytes.end;
        }
        true
    }
}

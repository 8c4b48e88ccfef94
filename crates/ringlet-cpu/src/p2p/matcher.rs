//! Matches messages to receives, by source and tag, and moves whatever can move without blocking.

use std::sync::Arc;

use ringlet_call::{Cache, Call, DType, OpType, message_mismatch};
use ringlet_work::{Error, Rank, Result, Work};

use super::Request;
use super::connections::Connections;
use super::frame::{Envelope, Frame, LARGEST_EAGER};
use super::inbound::Arrival;
use super::match_queue::MatchQueue;
use crate::allocate::zeroed;
use crate::membership::Membership;
use crate::remote::Exposed;
use crate::work_state::Matched;

/// A message that has come, or been offered.
struct Unexpected {
    source: Rank,
    envelope: Envelope,
    payload: Payload,
}

impl Unexpected {
    fn matched(&self) -> Matched {
        Matched { source: self.source, dtype: self.envelope.dtype, bytes: self.envelope.len }
    }
}

enum Payload {
    Here(Vec<u8>),
    AtSender(u32, Option<Exposed>),
    /// From this rank to itself, and too large to keep a copy of.
    Own(Request),
}

pub(super) struct Matcher {
    group: Arc<Membership>,
    pub(super) connections: Connections,
    /// Receives that no message has matched, and messages that no receive has.
    posted: MatchQueue<Request>,
    unexpected: MatchQueue<Unexpected>,
    /// How many of those are [`Payload::Own`].
    own_sends: usize,
    /// Probes that no message has matched. Each has a thread that waits for it, so they are few.
    probes: Vec<Request>,
}

impl Matcher {
    pub(super) fn open(group: Arc<Membership>) -> Result<Self> {
        let connections = Connections::open(group.clone())?;
        let (posted, unexpected) = (MatchQueue::new(), MatchQueue::new());
        Ok(Self { group, connections, posted, unexpected, own_sends: 0, probes: Vec::new() })
    }

    pub(super) fn post(&mut self, request: Request) -> Result<()> {
        request.work_state.work.start();
        match (request.call.op_type(), request.call.peer()) {
            (op_type, Some(peer)) if op_type.is_send() && peer != self.group.rank_info.rank => {
                let is_near = self.group.shares_host_with(peer);
                let exposed =
                    if is_near { self.connections.expose(&request.call, peer)? } else { None };
                self.connections.outbound_to(peer)?.send(request, exposed)
            }
            (op_type, _) if op_type.is_send() => self.send_to_self(request)?,
            (OpType::Probe, _) => {
                self.probes.push(request);
                self.match_probes();
            }
            _ => self.match_receive(request)?,
        }
        Ok(())
    }

    /// What [`post`](Self::post) and [`progress`](Self::progress) do with a small message within a
    /// host, if that needs no queue. `None` if it may yet, once the message has come.
    #[inline]
    pub(super) fn transfer_now(&mut self, call: &mut Call, peer: Rank) -> Result<Option<bool>> {
        let is_first = self.posted.is_empty() && !self.unexpected.has(Some(peer), call.tag());
        let Connections { outbound, inbound, doorbell, .. } = &mut self.connections;
        let (outcome, pipe) =
            match (call.op_type(), outbound.get_mut(&peer), inbound.get_mut(&peer)) {
                (op_type, Some(to), _) if op_type.is_send() => {
                    (Some(to.send_now(call)), &mut to.pipe)
                }
                (OpType::Recv, _, Some(from)) if is_first => {
                    (from.receive_now(call), &mut from.pipe)
                }
                _ => return Ok(Some(false)),
            };
        if pipe.must_wake_peer() {
            doorbell.ring(&self.group, peer);
        }
        if outcome == Some(true)
            && call.op_type() == OpType::Recv
            && self.free(peer, Envelope::of(call))?
        {
            self.connections.write(succeed);
        }
        Ok(outcome)
    }

    /// Notes that a small message has been received, and tells whether its sender is due credit.
    fn free(&mut self, source: Rank, envelope: Envelope) -> Result<bool> {
        let credit = self.connections.inbound.get_mut(&source).and_then(|from| from.free(envelope));
        if let Some(credit) = credit {
            self.connections.outbound_to(source)?.push_frame(Frame::Credit(credit));
        }
        Ok(credit.is_some())
    }

    fn send_to_self(&mut self, send: Request) -> Result<()> {
        let envelope = Envelope::of(&send.call);
        let payload = if envelope.len <= LARGEST_EAGER {
            let bytes = send.call.input().to_vec();
            succeed(send);
            Payload::Here(bytes)
        } else {
            self.own_sends += 1;
            Payload::Own(send)
        };
        self.match_message(Unexpected { source: self.group.rank_info.rank, envelope, payload })
    }

    /// Gives a receive the oldest message that it matches, or keeps it for one to come.
    fn match_receive(&mut self, receive: Request) -> Result<()> {
        let (source, tag) = (receive.call.peer(), receive.call.tag());
        let message = match source {
            Some(_) => self.unexpected.take(&[source], tag),
            None => self.unexpected.take_from_any(tag),
        };
        match message {
            Some(message) => return self.deliver(message, receive),
            None => self.posted.push(source, tag, receive),
        }
        Ok(())
    }

    /// Gives a message to the oldest receive that it matches, or keeps it for one to come.
    fn match_message(&mut self, message: Unexpected) -> Result<()> {
        let (source, tag) = (Some(message.source), message.envelope.tag);
        match self.posted.take(&[source, None], tag) {
            Some(receive) => return self.deliver(message, receive),
            None => self.unexpected.push(source, tag, message),
        }
        self.match_probes();
        Ok(())
    }

    /// Ends the probes whose messages have come, and that no receive has taken.
    fn match_probes(&mut self) {
        self.probes.retain(|Request { call, work_state }| {
            let Some(message) = self.unexpected.peek(call.peer(), call.tag()) else { return true };
            let _ = work_state.matched.set(message.matched());
            work_state.work.finish(Ok(()));
            false
        });
    }

    /// Ends the probe with this `work`, unless it has ended, with no match.
    pub(super) fn expire_probe(&mut self, work: &Work) {
        let is_it = |probe: &mut Request| std::ptr::eq(&probe.work_state.work, work);
        self.probes.extract_if(.., is_it).for_each(succeed);
    }

    /// A message that does not fit its receive is dropped. The receive fails, and so does a send
    /// that is still waiting; the group goes on.
    fn deliver(&mut self, message: Unexpected, mut receive: Request) -> Result<()> {
        let _ = receive.work_state.matched.set(message.matched());
        let Unexpected { source, envelope, payload } = message;
        if receive.call.op_type() == OpType::RecvObject && envelope.dtype == DType::OBJECT {
            // Neither end is in a queue any more, where the group's failure would find it.
            let memory = zeroed(envelope.len).map_err(|error| self.group.fail(error));
            receive.call.receive_into(memory.inspect_err(|error| {
                receive.work_state.work.finish(Err(error.clone()));
                if let Payload::Own(send) = &payload {
                    send.work_state.work.finish(Err(error.clone()));
                }
            })?);
        }
        let expected = Envelope::of(&receive.call);
        self.own_sends -= usize::from(matches!(payload, Payload::Own(_)));
        let fits = envelope == expected;
        if !fits {
            let error = self.mismatch(receive.call.op_type(), source, envelope, expected);
            if let Payload::Own(send) = &payload {
                send.work_state.work.finish(Err(error.clone()));
            }
            receive.work_state.work.finish(Err(error));
        }
        match payload {
            Payload::Here(bytes) => {
                if fits {
                    receive.call.output().write(&bytes);
                    succeed(receive);
                }
                self.free(source, envelope)?;
            }
            Payload::AtSender(id, exposed) if fits => {
                self.connections.accept(source, id, exposed, receive)?;
            }
            Payload::AtSender(id, _) => {
                self.connections.outbound_to(source)?.push_frame(Frame::Reject { id, expected })
            }
            Payload::Own(send) if fits => {
                receive.call.output().copy_from(Cache::Keep, send.call.input());
                succeed(send);
                succeed(receive);
            }
            Payload::Own(_) => {}
        }
        Ok(())
    }

    fn mismatch(&self, op_type: OpType, peer: Rank, sent: Envelope, expected: Envelope) -> Error {
        let (me, name) = (self.group.rank_info.rank, |ranks: &[Rank]| self.group.named(ranks));
        let (from, to) = if op_type.is_send() { (me, peer) } else { (peer, me) };
        let site = self.group.site(op_type.name(), None);
        message_mismatch(site, (from, &sent.describe()), (to, &expected.describe()), &name)
    }

    /// Moves what can move, and tells whether anything did.
    pub(super) fn progress(&mut self) -> Result<bool> {
        self.connections.adopt_arrivals()?;
        let mut moved = false;
        let mut next = 0;
        while let Some(source) = self.connections.first_source_from(next) {
            // Stops at the end of a large piece, so that one busy peer does not hold up the rest.
            while let Some(arrival) = self.connections.read(source, &mut moved) {
                match arrival {
                    Arrival::Piece => break,
                    arrival => self.handle(source, arrival)?,
                }
            }
            moved |= self.connections.read_exposed(source)?;
            next = source + 1;
        }
        Ok(self.connections.write(succeed) || moved)
    }

    fn handle(&mut self, source: Rank, arrival: Arrival) -> Result<()> {
        let to = self.connections.outbound.get_mut(&source);
        let message = |envelope, payload| Unexpected { source, envelope, payload };
        let understood = match arrival {
            Arrival::Eager(envelope, bytes) => {
                return self.match_message(message(envelope, Payload::Here(bytes)));
            }
            Arrival::Frame(Frame::ReadyToSend { id, envelope, exposed }) => {
                return self.match_message(message(envelope, Payload::AtSender(id, exposed)));
            }
            Arrival::Received(accepted) => {
                succeed(self.connections.received(accepted));
                return Ok(());
            }
            Arrival::Frame(Frame::ClearToSend { id }) => to.and_then(|to| to.accept(id)),
            Arrival::Frame(Frame::Read { id, len }) => to
                .and_then(|to| to.was_read(id, len))
                .map(|send| send.into_iter().for_each(succeed)),
            Arrival::Frame(Frame::Credit(bytes)) => to.map(|to| to.credit(bytes)),
            Arrival::Frame(Frame::Reject { id, expected }) => {
                to.and_then(|to| to.withdraw(id)).map(|send| {
                    let sent = Envelope::of(&send.call);
                    let error = self.mismatch(send.call.op_type(), source, sent, expected);
                    send.work_state.work.finish(Err(error));
                })
            }
            Arrival::Frame(_) | Arrival::Piece | Arrival::Malformed => None,
        };
        understood.ok_or_else(|| {
            let rank = self.group.named(&[source]);
            Error::System(format!("{rank} sent bytes that are not ringlet's protocol"))
        })
    }

    /// Every send and receive that has not ended.
    fn requests(&self) -> impl Iterator<Item = &Request> {
        let own = self.unexpected.items().filter_map(|message| match &message.payload {
            Payload::Own(send) => Some(send),
            _ => None,
        });
        self.connections.requests().chain(own).chain(self.posted.items()).chain(&self.probes)
    }

    /// The peers that sends and receives wait for. A receive from any rank has none.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (OpType, Option<Rank>)> {
        let under_way = self.connections.awaited().map(|(op_type, peer)| (op_type, Some(peer)));
        let probes = self.probes.iter().map(|probe| (OpType::Probe, probe.call.peer()));
        under_way.chain(self.posted.sources().map(|source| (OpType::Recv, source))).chain(probes)
    }

    /// Whether anything is waiting to move.
    pub(super) fn is_busy(&self) -> bool {
        !self.posted.is_empty()
            || self.own_sends > 0
            || !self.probes.is_empty()
            || self.connections.awaited().next().is_some()
            || self.connections.has_frames_due()
    }

    /// Ends every request with `error`, and lets go of their buffers.
    pub(super) fn fail_all(&mut self, error: &Error) {
        let work_states: Vec<_> =
            self.requests().map(|request| request.work_state.clone()).collect();
        self.connections.close();
        self.probes.clear();
        (self.posted, self.unexpected, self.own_sends) = (MatchQueue::new(), MatchQueue::new(), 0);
        for work_state in work_states {
            work_state.work.finish(Err(error.clone()));
        }
    }
}

fn succeed(request: Request) {
    let Request { call, work_state } = request;
    match call.op_type() {
        OpType::RecvObject => *work_state.collected.lock() = Some(vec![call.into_received()]),
        _ => drop(call),
    }
    work_state.work.finish(Ok(()));
}

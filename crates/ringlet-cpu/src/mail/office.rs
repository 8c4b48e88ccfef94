//! Matches messages to receives, by source and tag, and moves whatever can move without blocking.

use std::collections::{BTreeMap, VecDeque};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use ringlet_call::Kind;
use ringlet_work::fork::Guarded;
use ringlet_work::{Error, Rank, Result};
use rustix::event::PollFlags;

use super::Posting;
use super::frame::{Envelope, Frame};
use super::inbound::{Arrival, Inbound};
use super::outbound::Outbound;
use super::pipe::{Bell, Pipe};
use super::ring::{self, End, Ring};
use crate::group::{Ledger, Record};
use crate::membership::Membership;
use crate::node::{Lane, Message, Purpose};

/// A message that has come, or been offered.
struct Letter {
    source: Rank,
    envelope: Envelope,
    body: Body,
}

enum Body {
    Here(Vec<u8>),
    Offered(u32),
    /// From this rank to itself, and too large to keep a copy of.
    Own(Posting),
}

pub(super) struct Office {
    group: Arc<Membership>,
    pub(super) bell: Arc<Bell>,
    outbound: BTreeMap<Rank, Outbound>,
    inbound: BTreeMap<Rank, Inbound>,
    /// Receives that no message has matched, and messages that no receive has; oldest first.
    posted: VecDeque<Posting>,
    unclaimed: VecDeque<Letter>,
    arrivals_seen: u64,
    pub(super) ledger: Ledger,
}

fn matches(receive: &Posting, letter: &Letter) -> bool {
    receive.call.tag() == letter.envelope.tag
        && receive.call.peer().is_none_or(|peer| peer == letter.source)
}

impl Office {
    pub(super) fn open(group: Arc<Membership>) -> Result<Self> {
        let bell = Arc::new(
            Bell::new(&group).map_err(|cause| Error::system("open a Unix socket", cause))?,
        );
        let ringer = bell.clone();
        group.desk.papers().on_arrival.push(Box::new(move || ringer.ring_own()));
        let (outbound, inbound, posted, unclaimed, arrivals_seen, ledger) = Default::default();
        Ok(Self { group, bell, outbound, inbound, posted, unclaimed, arrivals_seen, ledger })
    }

    pub(super) fn post(&mut self, posting: Posting) -> Result<()> {
        posting.ticket.work.start();
        match (posting.call.kind(), posting.call.peer()) {
            (Kind::Send, Some(peer)) if peer != self.group.seat.rank => {
                self.towards(peer)?.send(posting)
            }
            (Kind::Send, _) => self.send_to_self(posting)?,
            _ => match self.unclaimed.iter().position(|letter| matches(&posting, letter)) {
                Some(index) => {
                    self.unclaimed
                        .remove(index)
                        .map(|letter| self.hand_over(letter, posting))
                        .transpose()?;
                }
                None => self.posted.push_back(posting),
            },
        }
        Ok(())
    }

    fn send_to_self(&mut self, send: Posting) -> Result<()> {
        let envelope = Envelope::of(&send.call);
        let body = if envelope.len <= super::frame::LARGEST_EAGER {
            let mut bytes = vec![0; envelope.len];
            send.call.input().read(&mut bytes);
            succeed(&mut self.ledger, send);
            Body::Here(bytes)
        } else {
            Body::Own(send)
        };
        self.sort(Letter { source: self.group.seat.rank, envelope, body })
    }

    /// The way to `rank`, opened at first use.
    fn towards(&mut self, rank: Rank) -> Result<&mut Outbound> {
        let group = &self.group;
        let entry = match self.outbound.entry(rank) {
            std::collections::btree_map::Entry::Occupied(open) => return Ok(open.into_mut()),
            std::collections::btree_map::Entry::Vacant(entry) => entry,
        };
        if !group.shares_host_with(rank) {
            group.node.dial(group.peers[rank], Purpose::Mail(group.id));
            return Ok(entry.insert(Outbound::new(Pipe::Connecting)));
        }
        let parcel = group.node.allocate(ring::BYTES)?;
        let ring = Ring::new(parcel.region.clone(), End::Writer).map_err(no_ring)?;
        group.send(rank, Message::Lane, Some(parcel));
        // A small send ends once it is in the ring, and the process may end right after. So
        // nothing goes in before the ring itself is on its way.
        let (handed_over, bell) =
            (group.node.start_flush(Some(group.peers[rank])), self.bell.clone());
        handed_over.on_finish(move || bell.ring_own());
        let outbound = entry.insert(Outbound::new(Pipe::Ring(ring)));
        outbound.held_for = Some(handed_over);
        Ok(outbound)
    }

    fn sort(&mut self, letter: Letter) -> Result<()> {
        let index = self.posted.iter().position(|receive| matches(receive, &letter));
        match index.and_then(|index| self.posted.remove(index)) {
            Some(receive) => return self.hand_over(letter, receive),
            None => self.unclaimed.push_back(letter),
        }
        Ok(())
    }

    /// A message that does not fit its receive is dropped. The receive fails, and so does a send
    /// that is still waiting; the group goes on.
    fn hand_over(&mut self, letter: Letter, receive: Posting) -> Result<()> {
        let Letter { source, envelope, body } = letter;
        let expected = Envelope::of(&receive.call);
        let _ = receive.ticket.source.set(source);
        let fits = envelope == expected;
        if !fits {
            let error =
                self.mismatch(Kind::Recv, (source, envelope), (self.group.seat.rank, expected));
            if let Body::Own(send) = &body {
                send.ticket.work.finish(Err(error.clone()));
            }
            receive.ticket.work.finish(Err(error));
        }
        match body {
            Body::Here(bytes) => {
                if fits {
                    receive.call.output().write(&bytes);
                    succeed(&mut self.ledger, receive);
                }
                if let Some(credit) =
                    self.inbound.get_mut(&source).and_then(|from| from.free(envelope))
                {
                    self.towards(source)?.say(Frame::Credit(credit));
                }
            }
            Body::Offered(id) if fits => {
                self.inbound.get_mut(&source).map(|from| from.accepted.insert(id, (receive, 0)));
                self.towards(source)?.say(Frame::Accept { id });
            }
            Body::Offered(id) => self.towards(source)?.say(Frame::Decline { id, expected }),
            Body::Own(send) if fits => {
                receive.call.output().copy_from(send.call.input());
                succeed(&mut self.ledger, send);
                succeed(&mut self.ledger, receive);
            }
            Body::Own(_) => {}
        }
        Ok(())
    }

    fn mismatch(&self, kind: Kind, sent: (Rank, Envelope), expected: (Rank, Envelope)) -> Error {
        let mut ranks = self.group.labels(&[sent.0, expected.0]);
        let calls = vec![
            format!("rank {} sends {}", ranks[0], sent.1.describe()),
            format!("rank {} expects {}", ranks[1], expected.1.describe()),
        ];
        ranks.sort_unstable();
        ranks.dedup();
        Error::Mismatch { site: self.group.site(kind.name(), None).into(), ranks, calls }
    }

    /// Moves what can move, and tells whether anything did.
    pub(super) fn progress(&mut self) -> Result<bool> {
        self.adopt_lanes()?;
        let mut moved = false;
        let mut next = 0;
        while let Some((&rank, _)) = self.inbound.range(next..).next() {
            moved |= self.read_from(rank)?;
            next = rank + 1;
        }
        for (&rank, to) in &mut self.outbound {
            moved |= to.write(|send| succeed(&mut self.ledger, send)) > 0;
            if to.pipe.must_wake_peer() {
                self.bell.ring(&self.group, rank);
            }
        }
        Ok(moved)
    }

    fn adopt_lanes(&mut self) -> Result<()> {
        let arrivals = self.group.desk.arrivals();
        if std::mem::replace(&mut self.arrivals_seen, arrivals) == arrivals {
            return Ok(());
        }
        let mut papers = self.group.desk.papers();
        for (peer, lane) in papers.incoming_lanes.drain(..) {
            let pipe = match lane {
                Lane::Ring(region) => Pipe::Ring(Ring::new(region, End::Reader).map_err(no_ring)?),
                Lane::Socket(socket) => Pipe::Socket(socket.into()),
            };
            self.inbound.extend(self.group.rank_of(peer).map(|rank| (rank, Inbound::new(pipe))));
        }
        for (peer, socket) in papers.outgoing_lanes.drain(..) {
            if let Some(to) = self.group.rank_of(peer).and_then(|rank| self.outbound.get_mut(&rank))
            {
                to.pipe = Pipe::Socket(socket.into());
            }
        }
        Ok(())
    }

    /// Reads up to the end of a large piece, so that one busy peer does not hold up the rest.
    fn read_from(&mut self, source: Rank) -> Result<bool> {
        let mut moved = false;
        while let Some(from) = self.inbound.get_mut(&source) {
            let before = from.moved;
            let arrival = from.read();
            moved |= from.moved != before;
            if from.pipe.must_wake_peer() {
                self.bell.ring(&self.group, source);
            }
            match arrival {
                None | Some(Arrival::Piece) => break,
                Some(arrival) => self.handle(source, arrival)?,
            }
        }
        Ok(moved)
    }

    fn handle(&mut self, source: Rank, arrival: Arrival) -> Result<()> {
        let to = self.outbound.get_mut(&source);
        let understood = match arrival {
            Arrival::Eager(envelope, bytes) => {
                return self.sort(Letter { source, envelope, body: Body::Here(bytes) });
            }
            Arrival::Frame(Frame::Offer { id, envelope }) => {
                return self.sort(Letter { source, envelope, body: Body::Offered(id) });
            }
            Arrival::Received(receive) => {
                succeed(&mut self.ledger, receive);
                return Ok(());
            }
            Arrival::Frame(Frame::Accept { id }) => to.and_then(|to| to.accept(id)),
            Arrival::Frame(Frame::Credit(bytes)) => to.map(|to| to.credit(bytes)),
            Arrival::Frame(Frame::Decline { id, expected }) => {
                to.and_then(|to| to.withdraw(id)).map(|send| {
                    let sent = (self.group.seat.rank, Envelope::of(&send.call));
                    send.ticket.work.finish(Err(self.mismatch(
                        Kind::Send,
                        sent,
                        (source, expected),
                    )));
                })
            }
            Arrival::Frame(_) | Arrival::Piece | Arrival::Garbage => None,
        };
        understood.ok_or_else(|| {
            let rank = self.group.global_ranks[source];
            Error::System(format!("rank {rank} sent bytes that are not ringlet's protocol"))
        })
    }

    /// Every send and receive that has not ended, with its peer where that is known.
    pub(super) fn postings(&self) -> impl Iterator<Item = (&Posting, Option<Rank>)> {
        let own = self.unclaimed.iter().filter_map(|letter| match &letter.body {
            Body::Own(send) => Some(send),
            _ => None,
        });
        let sends = self.outbound.values().flat_map(Outbound::sends).chain(own);
        let accepted = self.inbound.values().flat_map(|from| from.accepted.values());
        let all = sends.chain(&self.posted).chain(accepted.map(|(receive, _)| receive));
        all.map(|posting| (posting, posting.call.peer().or(posting.ticket.source.get().copied())))
    }

    /// Whether a stream from `rank` is open, so that more may come though that rank has ended.
    pub(super) fn is_draining(&self, rank: Rank) -> bool {
        self.inbound.get(&rank).is_some_and(|from| matches!(from.pipe, Pipe::Socket(_)))
    }

    /// When a stream to or from `rank` ended, if one has.
    pub(super) fn severed(&self, rank: Rank) -> Option<Instant> {
        let pipes =
            [self.inbound.get(&rank).map(|i| &i.pipe), self.outbound.get(&rank).map(|o| &o.pipe)];
        pipes.into_iter().flatten().find_map(|pipe| match pipe {
            Pipe::Severed(when) => Some(*when),
            _ => None,
        })
    }

    /// Whether anything is waiting to move.
    pub(super) fn is_busy(&self) -> bool {
        let is_due = |to: &Outbound| to.has_frames() && !matches!(to.pipe, Pipe::Severed(_));
        self.postings().next().is_some() || self.outbound.values().any(is_due)
    }

    /// Prepares to sleep, and returns the sockets to poll. Make progress once more before that.
    pub(super) fn arm(&self) -> Vec<(Arc<Guarded<TcpStream>>, PollFlags)> {
        let reading =
            self.inbound.values().filter_map(|from| Some((from.pipe.arm()?, PollFlags::IN)));
        let blocked = self.outbound.values().filter(|to| to.has_frames());
        reading.chain(blocked.filter_map(|to| Some((to.pipe.arm()?, PollFlags::OUT)))).collect()
    }

    /// Ends every posting with `error`, and lets go of their buffers.
    pub(super) fn fail_all(&mut self, error: &Error) {
        let tickets: Vec<_> = self.postings().map(|(posting, _)| posting.ticket.clone()).collect();
        (self.outbound, self.inbound, self.posted, self.unclaimed) = Default::default();
        for ticket in tickets {
            ticket.work.finish(Err(error.clone()));
        }
    }
}

fn succeed(ledger: &mut Ledger, posting: Posting) {
    let Posting { call, ticket } = posting;
    ledger.add(Record {
        peer: call.peer().or(ticket.source.get().copied()),
        ..Record::of(&call, None)
    });
    drop(call);
    ticket.work.finish(Ok(()));
}

fn no_ring(cause: std::io::Error) -> Error {
    Error::system("open a ring", cause)
}

//! Matches messages to receives, by source and tag, and moves whatever can move without blocking.

use std::collections::VecDeque;
use std::sync::Arc;

use ringlet_call::OpType;
use ringlet_work::{Error, Rank, Result};

use super::Posting;
use super::frame::{Envelope, Frame, LARGEST_EAGER};
use super::inbound::Arrival;
use super::lanes::Lanes;
use crate::group::{Ledger, Record};
use crate::membership::Membership;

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
    pub(super) lanes: Lanes,
    /// Receives that no message has matched, and messages that no receive has; oldest first.
    posted: VecDeque<Posting>,
    unclaimed: VecDeque<Letter>,
    pub(super) ledger: Ledger,
}

fn matches(receive: &Posting, letter: &Letter) -> bool {
    receive.call.tag() == letter.envelope.tag
        && receive.call.peer().is_none_or(|peer| peer == letter.source)
}

impl Office {
    pub(super) fn open(group: Arc<Membership>) -> Result<Self> {
        let lanes = Lanes::open(group.clone())?;
        let (posted, unclaimed, ledger) = Default::default();
        Ok(Self { group, lanes, posted, unclaimed, ledger })
    }

    pub(super) fn post(&mut self, posting: Posting) -> Result<()> {
        posting.ticket.work.start();
        match (posting.call.op_type(), posting.call.peer()) {
            (OpType::Send, Some(peer)) if peer != self.group.rank_info.rank => {
                self.lanes.towards(peer)?.send(posting)
            }
            (OpType::Send, _) => self.send_to_self(posting)?,
            _ => self.claim(posting)?,
        }
        Ok(())
    }

    fn send_to_self(&mut self, send: Posting) -> Result<()> {
        let envelope = Envelope::of(&send.call);
        let body = if envelope.len <= LARGEST_EAGER {
            let mut bytes = vec![0; envelope.len];
            send.call.input().read(&mut bytes);
            succeed(&mut self.ledger, send);
            Body::Here(bytes)
        } else {
            Body::Own(send)
        };
        self.sort(Letter { source: self.group.rank_info.rank, envelope, body })
    }

    /// Gives a receive the oldest message that it matches, or keeps it for one to come.
    fn claim(&mut self, receive: Posting) -> Result<()> {
        let index = self.unclaimed.iter().position(|letter| matches(&receive, letter));
        match index.and_then(|index| self.unclaimed.remove(index)) {
            Some(letter) => return self.hand_over(letter, receive),
            None => self.posted.push_back(receive),
        }
        Ok(())
    }

    /// Gives a message to the oldest receive that it matches, or keeps it for one to come.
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
            let error = self.mismatch(
                OpType::Recv,
                (source, envelope),
                (self.group.rank_info.rank, expected),
            );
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
                    self.lanes.inbound.get_mut(&source).and_then(|from| from.free(envelope))
                {
                    self.lanes.towards(source)?.say(Frame::Credit(credit));
                }
            }
            Body::Offered(id) if fits => {
                self.lanes
                    .inbound
                    .get_mut(&source)
                    .map(|from| from.accepted.insert(id, (receive, 0)));
                self.lanes.towards(source)?.say(Frame::Accept { id });
            }
            Body::Offered(id) => self.lanes.towards(source)?.say(Frame::Decline { id, expected }),
            Body::Own(send) if fits => {
                receive.call.output().copy_from(send.call.input());
                succeed(&mut self.ledger, send);
                succeed(&mut self.ledger, receive);
            }
            Body::Own(_) => {}
        }
        Ok(())
    }

    fn mismatch(
        &self,
        op_type: OpType,
        sent: (Rank, Envelope),
        expected: (Rank, Envelope),
    ) -> Error {
        let mut ranks = self.group.labels(&[sent.0, expected.0]);
        let calls = vec![
            format!("rank {} sends {}", ranks[0], sent.1.describe()),
            format!("rank {} expects {}", ranks[1], expected.1.describe()),
        ];
        ranks.sort_unstable();
        ranks.dedup();
        Error::Mismatch { site: self.group.site(op_type.name(), None).into(), ranks, calls }
    }

    /// Moves what can move, and tells whether anything did.
    pub(super) fn progress(&mut self) -> Result<bool> {
        self.lanes.adopt_arrivals()?;
        let mut moved = false;
        let mut next = 0;
        while let Some(source) = self.lanes.first_source_from(next) {
            // Stops at the end of a large piece, so that one busy peer does not hold up the rest.
            while let Some(arrival) = self.lanes.read(source, &mut moved) {
                match arrival {
                    Arrival::Piece => break,
                    arrival => self.handle(source, arrival)?,
                }
            }
            next = source + 1;
        }
        Ok(self.lanes.write(|send| succeed(&mut self.ledger, send)) || moved)
    }

    fn handle(&mut self, source: Rank, arrival: Arrival) -> Result<()> {
        let to = self.lanes.outbound.get_mut(&source);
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
                    let sent = (self.group.rank_info.rank, Envelope::of(&send.call));
                    send.ticket.work.finish(Err(self.mismatch(
                        OpType::Send,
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

    /// Every send and receive that has not ended.
    pub(super) fn postings(&self) -> impl Iterator<Item = &Posting> {
        let own = self.unclaimed.iter().filter_map(|letter| match &letter.body {
            Body::Own(send) => Some(send),
            _ => None,
        });
        self.lanes.postings().chain(own).chain(&self.posted)
    }

    /// Whether anything is waiting to move.
    pub(super) fn is_busy(&self) -> bool {
        self.postings().next().is_some() || self.lanes.has_frames_due()
    }

    /// Ends every posting with `error`, and lets go of their buffers.
    pub(super) fn fail_all(&mut self, error: &Error) {
        let tickets: Vec<_> = self.postings().map(|posting| posting.ticket.clone()).collect();
        self.lanes.close();
        (self.posted, self.unclaimed) = Default::default();
        for ticket in tickets {
            ticket.work.finish(Err(error.clone()));
        }
    }
}

fn succeed(ledger: &mut Ledger, posting: Posting) {
    ledger.add(Record { peer: posting.peer(), ..Record::of(&posting.call, None) });
    let Posting { call, ticket } = posting;
    drop(call);
    ticket.work.finish(Ok(()));
}

//! The first step of every collective, and the whole of a barrier.
//!
//! Steps: in each round of the [butterfly](super::butterfly), a host sends the merged fingerprint
//!   of its block to its destinations and merges those of its sources. A small collective is
//!   piggybacked as the payload of the same frames, and is over when they are.
//! Cost: R = ceil(log_radix P) rounds, each of about radix-1 frames sent per host. With radix 4
//!   that takes at most 6R connections, or 3R if P is a power of 4.
//! Safe: who sends to whom depends on nothing but P, and a frame carries its own length. So hosts
//!   that make different calls still read exactly what was sent, and all end with the same
//!   fingerprint. A payload is used only while every fingerprint met so far is the same. A round's
//!   sends and receives run side by side, so full socket buffers cannot deadlock it.

use std::cell::Cell;

use ringlet_call::{CollectiveArgs, Exit, Fingerprint, Span, SpanMut, total_len};
use ringlet_work::{Error, Result};
use smallvec::SmallVec;

use super::butterfly::{self, Round};
use crate::frame::Header;
use crate::scratch::Lease;
use crate::task::{all, both, until};
use crate::wire::Wire;

/// A collective that is small enough to travel with the fingerprints. By default it has no data.
pub(super) trait Piggyback {
    /// The payload for `destination`. It is not changed before the round's sends are done.
    fn payload(&self, _round: &Round, _destination: usize) -> Span<'_> {
        Span::default()
    }

    /// The length of the payload that `source` must have sent.
    fn expected_len(&self, _round: &Round, _source: usize) -> usize {
        0
    }

    /// Takes the round's payloads, in the order of its sources.
    fn consume(&mut self, _round: &Round, _payloads: &[&[u8]]) {}
}

pub(super) struct NoPayload;

impl Piggyback for NoPayload {}

/// A first step that is yet to be taken.
#[derive(Clone, Copy)]
pub(super) struct Agreement<'a> {
    pub(super) wire: &'a Wire<'a>,
    pub(super) call: &'a CollectiveArgs<'a>,
}

type Frame<'a> = (Fingerprint, Lease<'a>);

impl<'a> Agreement<'a> {
    /// The longest payload of any frame. The more rounds there are, the more a ring would take,
    /// so the more it pays to send whole messages in place of chunks.
    pub(super) fn payload_limit(&self) -> usize {
        let (hosts, tuning) = (self.wire.hosts, self.wire.tuning);
        let destinations = hosts.clamp(2, tuning.radix) - 1;
        tuning.eager * butterfly::depth(hosts, tuning.radix) as usize / destinations
    }

    /// Whether all hosts meet in one round.
    pub(super) fn is_direct(&self) -> bool {
        self.wire.hosts <= self.wire.tuning.radix
    }

    /// Whether a frame has room for the `parts` of all the hosts that its sender speaks for.
    pub(super) fn carries_blocks_of(&self, parts: &[SpanMut<'_>]) -> bool {
        self.rounds().last().is_some_and(|last| {
            last.blocks().all(|block| total_len(&parts[block]) <= self.payload_limit())
        })
    }

    fn rounds(&self) -> SmallVec<[Round; 4]> {
        butterfly::rounds(self.wire.me, self.wire.hosts, self.wire.tuning.radix, self.call.root)
    }

    /// Compares the fingerprints alone, and runs `transfer` if they are unanimous.
    pub(super) async fn then(self, transfer: impl Future<Output = ()>) -> Result<(), Exit> {
        self.reach(&mut NoPayload).await?;
        transfer.await;
        Ok(())
    }

    /// Succeeds if the fingerprints are unanimous. `piggyback` has then been through every round.
    pub(super) async fn reach(self, piggyback: &mut dyn Piggyback) -> Result<(), Exit> {
        let mut fingerprint = self.call.fingerprint;
        let mut fits = true;
        for round in &self.rounds() {
            let sender: &dyn Piggyback =
                if fits && fingerprint.hash != 0 { piggyback } else { &NoPayload };
            let frames = self.exchange(round, fingerprint, sender).await?;
            fingerprint =
                frames.iter().fold(fingerprint, |merged, (theirs, _)| merged.merge(*theirs));
            let payloads: SmallVec<[&[u8]; 4]> = frames.iter().map(|frame| &*frame.1).collect();
            let lens = round.sources().map(|source| piggyback.expected_len(round, source));
            // Where only two hosts know a length, a wrong one shows in the balance, at the end.
            fits &= fingerprint.hash != 0 && lens.eq(payloads.iter().map(|payload| payload.len()));
            if fits {
                piggyback.consume(round, &payloads);
            }
        }
        match fingerprint.is_agreed() {
            true if fits => Ok(()),
            true => Err(malformed("a payload of the wrong length for the call it signed").into()),
            false => Err(Exit::Mismatch(fingerprint)),
        }
    }

    async fn exchange(
        &self,
        round: &Round,
        fingerprint: Fingerprint,
        sender: &dyn Piggyback,
    ) -> Result<Vec<Frame<'a>>> {
        let sends = round.destinations().map(async |destination| {
            let payload = sender.payload(round, destination);
            let header = Header { fingerprint, len: payload.len() as u32 };
            self.wire.send_after(destination, &header.encode(), payload).await
        });
        let frames: SmallVec<[_; 4]> = round.sources().map(|_| Cell::new(None)).collect();
        let failed = Cell::new(false);
        let receives = round.sources().zip(&frames).map(async |(source, frame)| {
            frame.set(Some(self.receive(source).await.inspect_err(|_| failed.set(true))));
        });
        until(|| failed.get(), both(all(sends), all(receives))).await;
        frames.iter().filter_map(Cell::take).collect()
    }

    async fn receive(&self, source: usize) -> Result<Frame<'a>> {
        let mut bytes = [0; Header::SIZE];
        self.wire.receive(source, Span::of_mut(&mut bytes)).await;
        let header = Header::decode(&bytes, self.payload_limit()).map_err(malformed)?;
        let mut payload = self.wire.scratch.lease(header.len as usize);
        self.wire.receive(source, Span::of_mut(&mut payload)).await;
        Ok((header.fingerprint, payload))
    }
}

fn malformed(what: impl std::fmt::Display) -> Error {
    Error::System(format!(
        "another host sent {what}. Check that every rank runs the same build of ringlet, and \
         that nothing between the hosts alters their traffic."
    ))
}

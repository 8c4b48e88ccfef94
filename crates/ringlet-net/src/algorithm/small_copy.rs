//! Small collectives that only move data, as piggybacks on the first step.
//!
//! Steps: a broadcast is sent by the block that holds the root to the other blocks. In an
//!   all_gather each block sends all its hosts' parts. In gather, scatter and all_to_all, a short
//!   part goes along if its two hosts meet in some round; the rest go [pairwise](super::pairwise).
//! Cost: no round beyond the first step's. Each host receives each byte that it needs once.
//! Safe: a host sends only what it had before the round, and writes only what it lacked.

use std::ops::Range;

use ringlet_call::{Span, SpanMut, Spans};

use super::agreement::Piggyback;
use super::butterfly::Round;

/// A broadcast or an all_gather: every host gets all that any has.
pub(super) struct Gathered<'a, F> {
    /// The whole message: the input of a broadcast's root, or else `output`.
    pub(super) data: Span<'a>,
    pub(super) output: SpanMut<'a>,
    /// The offset and the length of what a block of hosts has to begin with.
    pub(super) share: F,
}

impl<F: Fn(Range<usize>) -> (usize, usize)> Piggyback for Gathered<'_, F> {
    fn payload(&self, round: &Round, _: usize) -> Span<'_> {
        let (offset, len) = (self.share)(round.block_of(round.me));
        self.data.window(offset, len)
    }

    fn expected_len(&self, round: &Round, source: usize) -> usize {
        (self.share)(round.block_of(source)).1
    }

    fn consume(&mut self, round: &Round, payloads: &[&[u8]]) {
        for (source, payload) in round.sources().zip(payloads) {
            let (offset, len) = (self.share)(round.block_of(source));
            self.output.window(offset, len).write(payload);
        }
    }
}

/// A part for each peer and one from each. Those that were piggybacked are left empty.
pub(super) struct Direct<'a> {
    pub(super) sends: Spans<'a>,
    pub(super) receives: Spans<'a, true>,
    /// The longest part to piggyback.
    pub(super) limit: usize,
}

impl<'a> Direct<'a> {
    fn if_short(&self, part: Span<'a>) -> Span<'a> {
        if part.len() <= self.limit { part } else { Span::default() }
    }
}

impl Piggyback for Direct<'_> {
    fn payload(&self, _: &Round, destination: usize) -> Span<'_> {
        self.if_short(self.sends[destination])
    }

    fn expected_len(&self, _: &Round, source: usize) -> usize {
        self.if_short(self.receives[source].read_only()).len()
    }

    fn consume(&mut self, round: &Round, payloads: &[&[u8]]) {
        for (source, payload) in round.sources().zip(payloads).filter(|(_, p)| !p.is_empty()) {
            std::mem::take(&mut self.receives[source]).write(payload);
        }
        for destination in round.destinations() {
            if self.sends[destination].len() <= self.limit {
                self.sends[destination] = Span::default();
            }
        }
    }
}

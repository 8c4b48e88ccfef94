//! Small collectives that only move data, as piggybacks on the first step.
//!
//! Steps: a broadcast is sent by the block that holds the root to the other blocks. In an
//!   all_gather each block sends all its hosts' parts. In gather, scatter and all_to_all, a short
//!   part rides if its two hosts meet in some round; the rest go [pairwise](super::pairwise).
//! Cost: no round beyond the first step's. Each host receives each byte that it needs once.
//! Safe: a host sends only what it had before the round, and writes only what it lacked.

use ringlet_call::{Concat, Span, Spans};

use super::agreement::{Piggyback, total};
use super::butterfly::Round;

/// A broadcast.
pub(super) struct Broadcast<'a> {
    /// The root's input, or another host's output.
    pub(super) data: Span<'a>,
    pub(super) root: usize,
}

impl Broadcast<'_> {
    fn held_by(&self, round: &Round, host: usize) -> Span<'_> {
        if round.block_of(host).contains(&self.root) { self.data } else { Span::default() }
    }
}

impl Piggyback for Broadcast<'_> {
    fn load(&self, round: &Round, _: usize) -> Span<'_> {
        self.held_by(round, round.me)
    }

    fn due(&self, round: &Round, source: usize) -> usize {
        self.held_by(round, source).len()
    }

    fn unload(&mut self, _: &Round, payloads: &[&[u8]]) {
        if let Some(payload) = payloads.iter().find(|payload| !payload.is_empty()) {
            self.data.write(payload);
        }
    }
}

/// An all_gather.
pub(super) struct AllGather<'a> {
    parts: &'a [Span<'a>],
    whole: Concat<'a>,
}

impl<'a> AllGather<'a> {
    /// `parts` are the outputs, of which this host's own is filled already.
    pub(super) fn new(parts: &'a [Span<'a>]) -> Self {
        Self { parts, whole: Concat::new(parts.iter().copied()) }
    }

    fn held_by(&self, round: &Round, host: usize) -> Span<'_> {
        let block = round.block_of(host);
        self.whole.span().window(total(&self.parts[..block.start]), total(&self.parts[block]))
    }
}

impl Piggyback for AllGather<'_> {
    fn load(&self, round: &Round, _: usize) -> Span<'_> {
        self.held_by(round, round.me)
    }

    fn due(&self, round: &Round, source: usize) -> usize {
        self.held_by(round, source).len()
    }

    fn unload(&mut self, round: &Round, payloads: &[&[u8]]) {
        for (source, payload) in round.sources().zip(payloads) {
            self.held_by(round, source).write(payload);
        }
    }
}

/// A part for each peer and one from each. Those that have ridden are left empty.
pub(super) struct Direct<'a> {
    pub(super) sends: Spans<'a>,
    pub(super) receives: Spans<'a>,
    /// The longest part that rides.
    pub(super) limit: usize,
}

impl<'a> Direct<'a> {
    fn if_short(&self, part: Span<'a>) -> Span<'a> {
        if part.len() <= self.limit { part } else { Span::default() }
    }
}

impl Piggyback for Direct<'_> {
    fn load(&self, _: &Round, listener: usize) -> Span<'_> {
        self.if_short(self.sends[listener])
    }

    fn due(&self, _: &Round, source: usize) -> usize {
        self.if_short(self.receives[source]).len()
    }

    fn unload(&mut self, round: &Round, payloads: &[&[u8]]) {
        for (source, payload) in round.sources().zip(payloads).filter(|(_, p)| !p.is_empty()) {
            std::mem::take(&mut self.receives[source]).write(payload);
        }
        for listener in round.listeners() {
            if self.sends[listener].len() <= self.limit {
                self.sends[listener] = Span::default();
            }
        }
    }
}

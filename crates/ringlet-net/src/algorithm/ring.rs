//! The ring: reduce_scatter, all_gather, and all_reduce as one and then the other. The message is
//! P chunks, and indices are mod P.
//!
//! Steps: in round k, host h sends chunk h-1-k to h+1 and receives chunk h-2-k from h-1. In rounds
//!   0..P-1 it adds its own elements to what it receives, after which it holds finished chunk h.
//!   In rounds P-1..2(P-1) the finished chunks are passed along. A lap takes one window of every
//!   chunk through all the rounds, a segment at a time: while one segment is added the next are
//!   on their way, and a finished one is sent on while it is still in cache.
//! Cost: P-1 rounds a lap and S(P-1)/P bytes sent per host for either half, over two connections.
//! Safe: sending and receiving run side by side, and each waits only for an earlier item of the
//!   other. A segment is received before the slot for its sum is waited for, so a full ring still
//!   drains. Each chunk is finished once and then copied: all hosts get equal bits. A finished
//!   chunk overwrites only input that has gone into it.

use std::ops::Range;

use ringlet_call::{Fold, Span, SpanMut, Terms};

use super::{Reduction, longest};
use crate::task::{Counter, both};
use crate::wire::Wire;

/// A reduce_scatter into `own`. If there are `outputs`, an all_gather into them follows.
pub(super) async fn reduce(
    wire: &Wire<'_>,
    inputs: &[Span<'_>],
    own: SpanMut<'_>,
    outputs: &[SpanMut<'_>],
    reduction: &Reduction,
) {
    let chunks = Chunks { first: inputs[wire.behind(1)], inputs, own, outputs };
    let halves = if outputs.is_empty() { 1 } else { 2 };
    run(wire, 0..halves * (wire.hosts - 1), chunks, Some(reduction)).await
}

pub(super) async fn all_gather(wire: &Wire<'_>, first: Span<'_>, outputs: &[SpanMut<'_>]) {
    let (rounds, own) = (wire.hosts - 1..2 * (wire.hosts - 1), outputs[wire.me]);
    let passing = run(wire, rounds, Chunks { first, inputs: &[], own, outputs }, None);
    both(passing, wire.copy(first, own)).await
}

struct Chunks<'a> {
    /// What is sent in the first round.
    first: Span<'a>,
    inputs: &'a [Span<'a>],
    /// Holds this host's finished chunk.
    own: SpanMut<'a>,
    outputs: &'a [SpanMut<'a>],
}

async fn run(
    wire: &Wire<'_>,
    rounds: Range<usize>,
    chunks: Chunks<'_>,
    reduction: Option<&Reduction>,
) {
    let longest = longest(chunks.inputs).max(longest(chunks.outputs));
    let passes_sums = reduction.is_some() && wire.hosts > 2;
    let mut sums =
        wire.scratch.lease(if passes_sums { wire.tuning.window().min(longest) } else { 0 });
    let (sent, received) = Default::default();
    let ring =
        Ring { wire, rounds, chunks, longest, sums: Span::of_mut(&mut sums), sent, received };
    both(ring.send(), ring.receive(reduction)).await
}

struct Ring<'a> {
    wire: &'a Wire<'a>,
    rounds: Range<usize>,
    chunks: Chunks<'a>,
    longest: usize,
    /// A slot for each segment of a lap, where a partial result waits to be sent on.
    sums: SpanMut<'a>,
    sent: Counter,
    received: Counter,
}

/// One segment sent and one received. Either is empty if its chunk has ended.
#[derive(Clone, Copy)]
struct Item {
    round: usize,
    /// Where the segments begin in their chunks.
    offset: usize,
    /// The items in each round of this lap.
    per_round: usize,
}

impl<'a> Ring<'a> {
    fn items(&self) -> impl Iterator<Item = Item> {
        let (segment, window) = (self.wire.tuning.segment, self.wire.tuning.window());
        (0..self.longest).step_by(window).flat_map(move |lap| {
            let offsets = (lap..self.longest.min(lap + window)).step_by(segment);
            let per_round = offsets.len();
            self.rounds.clone().flat_map(move |round| {
                offsets.clone().map(move |offset| Item { round, offset, per_round })
            })
        })
    }

    fn segment<const MUT: bool>(&self, chunk: Span<'a, MUT>, item: Item) -> Span<'a, MUT> {
        chunk.window(item.offset, self.wire.tuning.segment)
    }

    /// Where the round before puts the segment that is sent in `round`.
    fn sent_in(&self, round: usize, item: Item) -> SpanMut<'a> {
        let (chunk, last_sum) = (self.wire.behind(round + 1), self.wire.hosts - 1);
        match round {
            _ if round < last_sum => {
                let len = self.segment(self.chunks.inputs[chunk], item).len();
                self.sums.window(item.offset % self.wire.tuning.window(), len)
            }
            _ if round == last_sum => self.segment(self.chunks.own, item),
            _ => self.segment(self.chunks.outputs[chunk], item),
        }
    }

    async fn send(&self) {
        for (index, item) in self.items().enumerate() {
            let segment = if item.round > self.rounds.start {
                self.received.reach(index + 1 - item.per_round).await;
                self.sent_in(item.round, item).read_only()
            } else {
                self.segment(self.chunks.first, item)
            };
            self.wire.send(self.wire.ahead(1), segment).await;
            self.sent.add_one().await;
        }
    }

    async fn receive(&self, reduction: Option<&Reduction>) {
        let (wire, last_sum) = (self.wire, self.wire.hosts - 1);
        let mut inbox = wire.scratch.lease(reduction.map_or(0, |_| wire.tuning.segment));
        let mut fold = Fold::default();
        for (index, item) in self.items().enumerate() {
            let next = item.round + 1;
            let destination = self.sent_in(next, item);
            if let Some(reduction) = reduction.filter(|_| next <= last_sum) {
                let theirs = &mut inbox[..destination.len()];
                wire.receive(wire.behind(1), Span::of_mut(theirs)).await;
                if next < last_sum {
                    // The slot is free once the sum that it held has been sent.
                    self.sent.reach(index + 1).await;
                }
                let own = self.segment(self.chunks.inputs[wire.behind(next + 1)], item);
                let terms = Terms { own, own_position: 1, others: &[theirs], factors: &[] };
                let reducer = if next < last_sum { &reduction.partial } else { &reduction.last };
                fold.run(reducer, terms, Some(destination), None);
            } else {
                wire.receive(wire.behind(1), destination).await;
            }
            self.received.add_one().await;
        }
    }
}

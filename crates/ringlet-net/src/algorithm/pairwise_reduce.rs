//! Reductions in which no partial result travels: for narrow floats, which a ring would round at
//! every hop, for PREMUL_SUM, and among few hosts. Chunk c of the message belongs to host c.
//!
//! Steps: in step t, each host sends piece t of every other chunk to its owner, by rising
//!   distance. The owner reduces the P pieces in one go. In step t + lag it sends the finished
//!   piece to all (all_reduce), to the root (reduce) or to nobody (reduce_scatter).
//! Cost: a ring's bytes, S(P-1)/P sent per host and as much again for all_reduce, in two rounds
//!   while socket buffers have room. It takes a connection to every host.
//! Safe: each element is reduced once, in host order and in the accumulator type, and then copied:
//!   all get equal bits, rounded once. Every wait is for something earlier in an order that all
//!   hosts share. A finished piece overwrites only input that its owner has received.

use ringlet_call::{Fold, ReduceOp, Reducer, Span, SpanMut, Terms};

use super::longest;
use crate::Tuning;
use crate::task::{Counter, both};
use crate::wire::Wire;

/// Where the finished chunks go.
#[derive(Clone, Copy)]
pub(super) enum Delivery<'a> {
    /// Each to its owner, whose output this is.
    Owner(SpanMut<'a>),
    /// To every host's chunks of output.
    All(&'a [SpanMut<'a>]),
    /// To the root's chunks of output.
    Root(usize, &'a [SpanMut<'a>]),
}

pub(super) async fn run(
    wire: &Wire<'_>,
    inputs: &[Span<'_>],
    delivery: Delivery<'_>,
    reducer: Reducer,
    factor: f64,
) {
    let (tuning, peers) = (wire.tuning, (wire.hosts - 1).max(1));
    let piece = (tuning.window() / peers).clamp(tuning.segment / 16, tuning.segment);
    let piece = piece.max(1).next_multiple_of(Tuning::GRAIN);
    let lag = tuning.window().div_ceil(piece * peers);
    let has_output = !matches!(delivery, Delivery::Root(root, _) if root != wire.me);
    let mut held = wire.scratch.lease(if has_output { 0 } else { (lag + 1) * piece });
    let factors =
        if reducer.op() == ReduceOp::PremulSum { factors(wire, factor).await } else { vec![] };
    let schedule = Schedule {
        wire,
        inputs,
        delivery,
        piece,
        pieces: longest(inputs).div_ceil(piece),
        lag,
        held: Span::of_mut(&mut held),
        reduced: Counter::default(),
        delivered: Counter::default(),
    };
    both(schedule.send(), schedule.receive(&reducer, &factors)).await
}

/// Every host's PREMUL_SUM factor.
async fn factors(wire: &Wire<'_>, own: f64) -> Vec<f64> {
    let (own, mut all) = (own.to_le_bytes(), vec![[0; 8]; wire.hosts]);
    let sends = vec![Span::of(&own); wire.hosts];
    let receives: Vec<_> = all.iter_mut().map(|factor| Span::of_mut(factor)).collect();
    super::pairwise::swap(wire, &sends, &receives).await;
    all.into_iter().map(f64::from_le_bytes).collect()
}

struct Schedule<'a> {
    wire: &'a Wire<'a>,
    inputs: &'a [Span<'a>],
    delivery: Delivery<'a>,
    /// The bytes of a chunk that one step takes.
    piece: usize,
    pieces: usize,
    /// The steps between sending a piece and sending its result, which cover the latency.
    lag: usize,
    /// On a host with no output, room for the finished pieces that are yet to be sent.
    held: SpanMut<'a>,
    reduced: Counter,
    delivered: Counter,
}

impl<'a> Schedule<'a> {
    fn piece<const MUT: bool>(&self, chunk: Span<'a, MUT>, index: usize) -> Span<'a, MUT> {
        chunk.window(index * self.piece, self.piece)
    }

    /// Where this host's finished piece goes.
    fn finished(&self, index: usize) -> SpanMut<'a> {
        let me = self.wire.me;
        match self.delivery {
            Delivery::Root(root, _) if root != me => {
                let len = self.piece(self.inputs[me], index).len();
                self.held.window(index % (self.lag + 1) * self.piece, len)
            }
            Delivery::Root(_, outputs) | Delivery::All(outputs) => self.piece(outputs[me], index),
            Delivery::Owner(output) => self.piece(output, index),
        }
    }

    /// The chunks of output, if `host` gets the other hosts' finished pieces.
    fn collected_by(&self, host: usize) -> Option<&'a [SpanMut<'a>]> {
        match self.delivery {
            Delivery::All(outputs) => Some(outputs),
            Delivery::Root(root, outputs) => (host == root).then_some(outputs),
            Delivery::Owner(_) => None,
        }
    }

    async fn send(&self) {
        let wire = self.wire;
        let peers = || (1..wire.hosts).map(|distance| wire.ahead(distance));
        for step in 0..self.pieces + self.lag {
            for peer in peers() {
                wire.send(peer, self.piece(self.inputs[peer], step)).await;
            }
            let Some(index) = step.checked_sub(self.lag) else { continue };
            self.reduced.reach(index + 1).await;
            for peer in peers().filter(|&peer| self.collected_by(peer).is_some()) {
                wire.send(peer, self.finished(index).read_only()).await;
            }
            self.delivered.add_one().await;
        }
    }

    async fn receive(&self, reducer: &Reducer, factors: &[f64]) {
        let (wire, me) = (self.wire, self.wire.me);
        let peers = || (1..wire.hosts).map(|distance| wire.behind(distance));
        let room = self.piece.min(self.inputs[me].len());
        let mut inbox = wire.scratch.lease(room * (wire.hosts - 1));
        let mut fold = Fold::default();
        for step in 0..self.pieces + self.lag {
            let own = self.piece(self.inputs[me], step);
            if !own.is_empty() {
                for peer in peers() {
                    let slot = Span::of_mut(&mut inbox[(peer - usize::from(peer > me)) * room..]);
                    wire.receive(peer, slot.window(0, own.len())).await;
                }
                if !self.held.is_empty() {
                    self.delivered.reach(step.saturating_sub(self.lag)).await;
                }
                let others: Vec<_> = inbox.chunks(room).map(|slot| &slot[..own.len()]).collect();
                let terms = Terms { own, own_position: me, others: &others, factors };
                fold.run(reducer, terms, Some(self.finished(step)), None);
            }
            if step < self.pieces {
                self.reduced.add_one().await;
            }
            if let (Some(outputs), Some(index)) =
                (self.collected_by(me), step.checked_sub(self.lag))
            {
                for peer in peers() {
                    wire.receive(peer, self.piece(outputs[peer], index)).await;
                }
            }
        }
    }
}

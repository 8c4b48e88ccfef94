//! Small all_reduce, reduce and reduce_scatter, as a piggyback on the first step.
//!
//! Steps: each host widens its elements to the accumulator type and applies its factor. In every
//!   round it sends its block's partial result and reduces those of all the blocks, in order. For
//!   reduce, only the hosts on the way to the root are sent to. For reduce_scatter, the last round
//!   carries only the listener's part.
//! Cost: no round beyond the first step's, and up to S, widened, in each frame.
//! Safe: every host reduces the same partial results in the same order, so all get equal bits.
//!   Narrow floats are rounded once, at the end. The output is written after the last send.

use ringlet_call::{CollectiveArgs, Fingerprint, Fold, OpType, ReduceOp, Reducer, Span, Terms};
use ringlet_kernels::{narrow, widen};
use ringlet_work::Result;

use super::agreement::{Agreement, Piggyback, total};
use super::butterfly::Round;
use super::{Reduction, longest};
use crate::wire::Wire;

/// Whether the reduction is small enough to ride.
pub(super) fn fits(first: &Agreement<'_>, call: &CollectiveArgs<'_>, math: &Reduction) -> bool {
    let in_a_frame = if first.is_direct() { longest(call.inputs) } else { total(call.inputs) };
    math.widened(in_a_frame) <= first.payload_limit()
}

/// `input` is all of the call's inputs, end to end.
pub(super) async fn run(
    wire: &Wire<'_>,
    first: Agreement<'_>,
    call: &CollectiveArgs<'_>,
    input: Span<'_>,
    math: Reduction,
) -> Result<Fingerprint> {
    let (dtype, output) = (math.whole.dtype(), call.output());
    let stays_in_place = math.can_chain() && first.is_direct();
    let mut sums = wire.scratch.lease(if stays_in_place { 0 } else { math.widened(input.len()) });
    if math.is_narrow() {
        let mut packed = wire.scratch.lease(input.len());
        input.read(&mut packed);
        widen(dtype, &packed, &mut sums);
    }
    let mut wide =
        wire.scratch.lease(if math.is_narrow() { math.widened(output.len()) } else { 0 });
    let sums = Span::of(&mut sums);
    let mut piggyback = Partial {
        op_type: call.op_type,
        parts: call.inputs,
        math,
        hosts: wire.hosts,
        held: if math.is_narrow() { sums } else { input },
        sums,
        result: if math.is_narrow() { Span::of(&mut wide) } else { output },
    };
    if math.whole.op() == ReduceOp::PremulSum {
        let terms =
            Terms { own: piggyback.held, own_position: 0, others: &[], factors: &[call.factor] };
        piggyback.accumulate(math.whole.widened(), terms);
    }
    let fingerprint = first.reach(&mut piggyback).await?;
    if math.is_narrow() && fingerprint.is_agreed() {
        let mut packed = wire.scratch.lease(output.len());
        narrow(dtype, &wide, &mut packed);
        output.write(&packed);
    }
    Ok(fingerprint)
}

/// All spans but the call's input `parts` hold the accumulator type.
struct Partial<'a> {
    op_type: OpType,
    parts: &'a [Span<'a>],
    math: Reduction,
    hosts: usize,
    /// The result for this host's block: the input at first, and later `sums`.
    held: Span<'a>,
    sums: Span<'a>,
    result: Span<'a>,
}

impl<'a> Partial<'a> {
    fn is_last(&self, round: &Round) -> bool {
        round.hosts.len() == self.hosts
    }

    /// The stretch of a partial result that `host` needs in `round`.
    fn needed_by(&self, round: &Round, host: usize) -> Span<'a> {
        match self.op_type {
            OpType::Reduce if host != round.towards_root => Span::default(),
            OpType::ReduceScatter if self.is_last(round) => {
                let (offset, len) = (total(&self.parts[..host]), self.parts[host].len());
                self.held.window(self.math.widened(offset), self.math.widened(len))
            }
            _ => self.held,
        }
    }

    fn accumulate(&mut self, reducer: Reducer, terms: Terms<'_>) {
        Fold::default().run(&reducer, terms, Some(self.sums), None);
        self.held = self.sums;
    }
}

impl Piggyback for Partial<'_> {
    fn load(&self, round: &Round, listener: usize) -> Span<'_> {
        self.needed_by(round, listener)
    }

    fn due(&self, round: &Round, _: usize) -> usize {
        self.needed_by(round, round.me).len()
    }

    fn unload(&mut self, round: &Round, payloads: &[&[u8]]) {
        let own = self.needed_by(round, round.me);
        if own.is_empty() {
            return;
        }
        let terms = Terms { own, own_position: round.position(), others: payloads, factors: &[] };
        if self.is_last(round) {
            Fold::default().run(&self.math.last, terms, Some(self.result), None);
        } else {
            self.accumulate(self.math.partial, terms);
        }
    }
}

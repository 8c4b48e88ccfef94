//! Small all_reduce, reduce and reduce_scatter, as a piggyback on the first step.
//!
//! Steps: each host widens its elements to the accumulator type and applies its factor. In every
//!   round it sends its block's partial result and reduces those of all the blocks, in order. For
//!   reduce, only the hosts on the way to the root are sent to. For reduce_scatter, the last round
//!   carries only the destination's part.
//! Cost: no round beyond the first step's, and up to S, widened, in each frame.
//! Safe: every host reduces the same partial results in the same order, so all get equal bits.
//!   Narrow floats are rounded once, at the end. The output is written after the last send.

use ringlet_call::{
    Concat, Exit, Fold, OpType, ReduceOp, Reducer, Span, SpanMut, Terms, total_len,
};
use ringlet_kernels::{narrow, widen};

use super::agreement::{Agreement, Piggyback};
use super::butterfly::Round;
use super::{Reduction, longest};

/// Whether the reduction is small enough to piggyback.
pub(super) fn fits(agreement: Agreement<'_>, reduction: &Reduction) -> bool {
    let inputs = agreement.call.inputs;
    let in_a_frame = if agreement.is_direct() { longest(inputs) } else { total_len(inputs) };
    reduction.widened(in_a_frame) <= agreement.payload_limit()
}

pub(super) async fn run(agreement: Agreement<'_>, reduction: Reduction) -> Result<(), Exit> {
    let Agreement { wire, call } = agreement;
    let inputs = Concat::new(call.inputs.iter().copied());
    let (dtype, input, output) = (reduction.whole.dtype(), inputs.span(), call.output());
    let stays_in_place = reduction.can_chain() && agreement.is_direct();
    let mut sums =
        wire.scratch.lease(if stays_in_place { 0 } else { reduction.widened(input.len()) });
    if reduction.is_narrow() {
        let mut packed = wire.scratch.lease(input.len());
        input.read(&mut packed);
        widen(dtype, &packed, &mut sums);
    }
    let mut wide =
        wire.scratch.lease(if reduction.is_narrow() { reduction.widened(output.len()) } else { 0 });
    let sums = Span::of_mut(&mut sums);
    let mut piggyback = Partial {
        op_type: call.op_type,
        parts: call.inputs,
        reduction,
        hosts: wire.hosts,
        held: if reduction.is_narrow() { sums.read_only() } else { input },
        sums,
        result: if reduction.is_narrow() { Span::of_mut(&mut wide) } else { output },
    };
    if reduction.whole.op() == ReduceOp::PremulSum {
        let terms =
            Terms { own: piggyback.held, own_position: 0, others: &[], factors: &[call.factor] };
        piggyback.accumulate(reduction.whole.widened(), terms);
    }
    agreement.reach(&mut piggyback).await?;
    if reduction.is_narrow() {
        let mut packed = wire.scratch.lease(output.len());
        narrow(dtype, &wide, &mut packed);
        output.write(&packed);
    }
    Ok(())
}

/// All spans but the call's input `parts` hold the accumulator type.
struct Partial<'a> {
    op_type: OpType,
    parts: &'a [Span<'a>],
    reduction: Reduction,
    hosts: usize,
    /// The result for this host's block: the input at first, and later `sums`.
    held: Span<'a>,
    sums: SpanMut<'a>,
    result: SpanMut<'a>,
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
                let (offset, len) = (total_len(&self.parts[..host]), self.parts[host].len());
                self.held.window(self.reduction.widened(offset), self.reduction.widened(len))
            }
            _ => self.held,
        }
    }

    fn accumulate(&mut self, reducer: Reducer, terms: Terms<'_>) {
        Fold::default().run(&reducer, terms, Some(self.sums), None);
        self.held = self.sums.read_only();
    }
}

impl Piggyback for Partial<'_> {
    fn payload(&self, round: &Round, destination: usize) -> Span<'_> {
        self.needed_by(round, destination)
    }

    fn expected_len(&self, round: &Round, _: usize) -> usize {
        self.needed_by(round, round.me).len()
    }

    fn consume(&mut self, round: &Round, payloads: &[&[u8]]) {
        let own = self.needed_by(round, round.me);
        if own.is_empty() {
            return;
        }
        let terms = Terms { own, own_position: round.position(), others: payloads, factors: &[] };
        if self.is_last(round) {
            Fold::default().run(&self.reduction.last, terms, Some(self.result), None);
        } else {
            self.accumulate(self.reduction.partial, terms);
        }
    }
}

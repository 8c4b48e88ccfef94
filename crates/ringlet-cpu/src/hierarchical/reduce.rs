//! Reductions in a group of H hosts with several ranks on some.
//!
//! Steps: each host reduces its ranks' elements, the hosts reduce their partial results, and each
//!   host hands out what its ranks are due. all_reduce works in the outputs; a large one is cut
//!   evenly among the rails. reduce and reduce_scatter pass through staging buffers, and each rail
//!   takes a whole bufferful, so their bits do not depend on how many rails there are.
//! Cost: the network carries what it would for H ranks. A staging buffer is bounded whatever the message.
//! Safe: every element is finished once and then copied, or finished alike on all hosts, so all
//!   ranks get equal bits. Small narrow floats are widened first and round once. Large ones stay
//!   narrow and round twice: on their host, and at the end. AVG divides once, at the end.

use ringlet_call::{
    CollectiveArgs, Concat, Exit, OpType, ReduceOp, Reducer, Span, SpanMut, Spans, total_len,
};
use ringlet_kernels::{narrow, widen};
use ringlet_net::Tuning;

use super::steps::Steps;

pub(super) fn run(
    steps: &mut Steps<'_>,
    call: &CollectiveArgs<'_>,
    reducer: Reducer,
    staging: &mut Vec<u8>,
) -> Result<(), Exit> {
    let growth = reducer.widened().dtype().size() / reducer.dtype().size();
    let len = total_len(call.inputs);
    if growth == 1 || len * growth > steps.tuning.eager / steps.tuning.radix {
        return Reduction::new(steps, reducer, call.factor).run(call, staging);
    }
    let mut packed = Concat::new(call.inputs.iter().copied()).span().to_vec();
    let (mut inputs, mut output) = (vec![0; len * growth], vec![0; call.output().len() * growth]);
    widen(reducer.dtype(), &packed, &mut inputs);
    let parts = Span::of(&inputs).cut(call.inputs.iter().map(|part| part.len() * growth));
    let wide = CollectiveArgs { inputs: &parts, outputs: &[Span::of_mut(&mut output)], ..*call };
    run(steps, &wide, reducer.widened(), staging)?;
    let packed = &mut packed[..call.output().len()];
    narrow(reducer.dtype(), &output, packed);
    call.output().write(packed);
    Ok(())
}

/// An op, with this rank's factor for it.
#[derive(Clone, Copy)]
struct ScaledOp(Reducer, f64);

impl ScaledOp {
    fn step<'a>(
        self,
        op_type: OpType,
        inputs: &'a [Span<'a>],
        output: &'a SpanMut<'a>,
    ) -> CollectiveArgs<'a> {
        let step = CollectiveArgs::internal(op_type, inputs, std::slice::from_ref(output));
        CollectiveArgs { reducer: Some(self.0), factor: self.1, ..step }
    }
}

/// One op as two: within a host, and across hosts.
struct Reduction<'a, 'b> {
    steps: &'a mut Steps<'b>,
    within: ScaledOp,
    across: ScaledOp,
}

impl<'a, 'b> Reduction<'a, 'b> {
    fn new(steps: &'a mut Steps<'b>, reducer: Reducer, factor: f64) -> Self {
        let (dtype, ranks) = (reducer.dtype(), steps.placement.rank_info.size as f64);
        let (within, across) = match reducer.op() {
            // A host's sum might overflow the narrow type, where the average would not. Dividing
            // it by a power of two adds no rounding.
            ReduceOp::Avg if dtype != dtype.accumulator() => {
                let most = steps.placement.hosts.iter().map(Vec::len).max().unwrap_or(1);
                let scale = most.next_power_of_two() as f64;
                (reducer.with_divisor(scale), reducer.with_divisor(ranks / scale))
            }
            ReduceOp::Avg => (reducer.partial(), reducer.with_divisor(ranks)),
            _ => (reducer, reducer.partial()),
        };
        Self { steps, within: ScaledOp(within, factor), across: ScaledOp(across, 1.0) }
    }

    fn run(&mut self, call: &CollectiveArgs<'_>, staging: &mut Vec<u8>) -> Result<(), Exit> {
        if call.op_type == OpType::AllReduce {
            return self.all_reduce(call.input(), call.output());
        }
        let Steps { placement, tuning, .. } = *self.steps;
        // Each host's chunk of a bufferful is a whole segment at least.
        let room = (4 * tuning.window()).max(placement.hosts.len() * tuning.segment);
        let piece = (room / call.inputs.len()).max(1).next_multiple_of(Tuning::GRAIN);
        let longest = call.inputs.iter().map(|part| part.len()).max().unwrap_or(0);
        let needed = total_len(call.inputs).min(piece * call.inputs.len());
        for offset in (0..longest).step_by(piece * placement.rails) {
            let rails = (longest - offset).div_ceil(piece).min(placement.rails);
            let needed = if placement.local_rank < rails { needed } else { 0 };
            staging.resize(staging.len().max(needed), 0);
            let batch = Batch { offset, piece, rails, local_ranks: placement.local_ranks().len() };
            let (staging, outputs) = (Span::of_mut(staging), batch.cut(call.output()));
            match call.op_type {
                OpType::Reduce => {
                    self.reduce(rails, &batch.cut(call.input()), staging, &outputs, call.root)?
                }
                _ => {
                    let inputs = Vec::from_iter(call.inputs.iter().map(|&part| batch.cut(part)));
                    self.reduce_scatter(rails, &inputs, staging, &outputs)?
                }
            }
        }
        Ok(())
    }

    fn all_reduce(&mut self, input: Span<'_>, output: SpanMut<'_>) -> Result<(), Exit> {
        let rails = self.steps.rails_for(input.len());
        let (inputs, outputs) = (self.steps.cut(input, rails), self.steps.cut(output, rails));
        let own = outputs[self.steps.placement.local_rank];
        self.reduce_within(rails, &inputs, own)?;
        let partial = [own.read_only()];
        self.steps.across_rails(rails, self.across.step(OpType::AllReduce, &partial, &own))?;
        self.steps.share(rails, &outputs)
    }

    /// `inputs` and `outputs` have a part for each rank on this host, as in the methods below.
    fn reduce(
        &mut self,
        rails: usize,
        inputs: &[Span<'_>],
        staging: SpanMut<'_>,
        outputs: &[SpanMut<'_>],
        root: usize,
    ) -> Result<(), Exit> {
        let placement = self.steps.placement;
        let (host, local_root) = placement.locate(root);
        let needs_no_copy = rails == 1 && local_root == 0;
        let is_direct = needs_no_copy && placement.rank_info.rank == root;
        let sum = if is_direct { outputs[0] } else { staging };
        let sum = sum.window(0, inputs[placement.local_rank].len());
        self.reduce_within(rails, inputs, sum)?;
        let partial = [sum.read_only()];
        let step = self.across.step(OpType::Reduce, &partial, &sum);
        self.steps.across_rails(rails, CollectiveArgs { root: host, ..step })?;
        if placement.host != host || needs_no_copy {
            return Ok(());
        }
        let lens =
            placement.local_ranks().iter().map(|&rank| usize::from(rank == root) * sum.len());
        self.hand_out(rails, &partial[0].cut(lens), outputs)
    }

    /// `inputs` has such parts for each rank of the group.
    fn reduce_scatter(
        &mut self,
        rails: usize,
        inputs: &[Spans<'_>],
        staging: SpanMut<'_>,
        outputs: &[SpanMut<'_>],
    ) -> Result<(), Exit> {
        let placement = self.steps.placement;
        let ranks = || placement.hosts.iter().flatten();
        let by_host = |rail: usize| Concat::new(ranks().map(|&rank| inputs[rank][rail]));
        let joined = Vec::from_iter((0..rails).map(by_host));
        let mut parts: Spans<'_> = joined.iter().map(Concat::span).collect();
        parts.resize(outputs.len(), Span::default());
        let sums = staging.window(0, parts[placement.local_rank].len());
        self.reduce_within(rails, &parts, sums)?;

        let len = |&rank: &usize| inputs[rank][placement.local_rank].len();
        let lens = || placement.hosts.iter().map(|ranks| ranks.iter().map(len).sum());
        let (chunks, own) = (sums.read_only().cut(lens()), sums.cut(lens())[placement.host]);
        self.steps.across_rails(rails, self.across.step(OpType::ReduceScatter, &chunks, &own))?;

        self.hand_out(rails, &own.read_only().cut(placement.local_ranks().iter().map(len)), outputs)
    }

    /// Gives each rail the sum of this host's parts for it.
    fn reduce_within(
        &mut self,
        rails: usize,
        parts: &[Span<'_>],
        sum: SpanMut<'_>,
    ) -> Result<(), Exit> {
        self.steps.within(match rails {
            1 => self.within.step(OpType::Reduce, &parts[..1], &sum),
            _ => self.within.step(OpType::ReduceScatter, parts, &sum),
        })
    }

    /// Sends each rank of this host its part of this rail's result.
    fn hand_out(
        &mut self,
        rails: usize,
        parts: &[Span<'_>],
        outputs: &[SpanMut<'_>],
    ) -> Result<(), Exit> {
        self.steps.within(match rails {
            1 => CollectiveArgs::internal(OpType::Scatter, parts, &outputs[..1]),
            _ => CollectiveArgs::internal(OpType::AllToAll, parts, outputs),
        })
    }
}

/// The bufferfuls that the rails take across at one time.
struct Batch {
    offset: usize,
    piece: usize,
    rails: usize,
    local_ranks: usize,
}

impl Batch {
    /// A part of `span` for each rank on the host.
    fn cut<'a, const MUT: bool>(&self, span: Span<'a, MUT>) -> Spans<'a, MUT> {
        let span = span.window(self.offset, self.rails * self.piece);
        span.cut(std::iter::repeat_n(self.piece, self.local_ranks))
    }
}

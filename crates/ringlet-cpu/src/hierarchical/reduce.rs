//! Reductions in a group of H hosts with several ranks on some.
//!
//! Steps: each host reduces its ranks' elements, the hosts reduce their partial results, and each
//!   host hands out what its ranks are due. all_reduce works in the outputs; a large one is cut
//!   into rails, each of which a different rank of every host takes across. reduce and
//!   reduce_scatter pass through the leaders' staging buffers, one bufferful at a time.
//! Cost: the network carries what it would for H ranks. A staging buffer is bounded whatever the message.
//! Safe: every element is finished once and then copied, or finished alike on all hosts, so all
//!   ranks get equal bits. Small narrow floats are widened first and round once. Large ones stay
//!   narrow and round twice: on their host, and at the end. AVG divides once, at the end.

use ringlet_call::{
    CollectiveArgs, Concat, Exit, OpType, ReduceOp, Reducer, Span, SpanMut, total_len,
};
use ringlet_kernels::{narrow, widen};
use ringlet_net::Tuning;

use super::placement::Placement;
use super::steps::Steps;

pub(super) fn run(
    steps: &mut Steps<'_>,
    call: &CollectiveArgs<'_>,
    reducer: Reducer,
    tuning: Tuning,
    staging: &mut Vec<u8>,
) -> Result<(), Exit> {
    let growth = reducer.widened().dtype().size() / reducer.dtype().size();
    let len = total_len(call.inputs);
    if growth == 1 || len * growth > tuning.eager / tuning.radix {
        return Reduction::new(steps, reducer, call.factor).run(call, tuning, staging);
    }
    let mut packed = Concat::new(call.inputs.iter().copied()).span().to_vec();
    let (mut inputs, mut output) = (vec![0; len * growth], vec![0; call.output().len() * growth]);
    widen(reducer.dtype(), &packed, &mut inputs);
    let parts = Span::of(&inputs).cut(call.inputs.iter().map(|part| part.len() * growth));
    let wide = CollectiveArgs { inputs: &parts, outputs: &[Span::of_mut(&mut output)], ..*call };
    run(steps, &wide, reducer.widened(), tuning, staging)?;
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

    fn run(
        &mut self,
        call: &CollectiveArgs<'_>,
        tuning: Tuning,
        staging: &mut Vec<u8>,
    ) -> Result<(), Exit> {
        let Placement { hosts, rails, .. } = self.steps.placement;
        let len = total_len(call.inputs);
        if call.op_type == OpType::AllReduce {
            let fills_rails = *rails > 1 && len >= rails * hosts.len() * tuning.segment;
            let all_reduce = if fills_rails { Self::on_rails } else { Self::through_leaders };
            return all_reduce(self, call.input(), call.output());
        }
        // Each host's chunk of a bufferful is a whole segment at least.
        let room = (4 * tuning.window()).max(hosts.len() * tuning.segment);
        let piece = (room / call.inputs.len()).max(1).next_multiple_of(Tuning::GRAIN);
        let needed =
            if self.steps.placement.leads() { len.min(piece * call.inputs.len()) } else { 0 };
        staging.resize(staging.len().max(needed), 0);
        let longest = call.inputs.iter().map(|part| part.len()).max().unwrap_or(0);
        for offset in (0..longest).step_by(piece) {
            let (staging, output) = (Span::of_mut(staging), call.output().window(offset, piece));
            let input = |rank: usize| call.inputs[rank].window(offset, piece);
            match call.op_type {
                OpType::Reduce => self.reduce(input(0), staging, output, call.root)?,
                _ => self.reduce_scatter(input, staging, output)?,
            }
        }
        Ok(())
    }

    fn through_leaders(&mut self, input: Span<'_>, output: SpanMut<'_>) -> Result<(), Exit> {
        self.steps.within(self.within.step(OpType::Reduce, &[input], &output))?;
        self.steps.across(self.across.step(OpType::AllReduce, &[output.read_only()], &output))?;
        self.steps.share(output)
    }

    fn on_rails(&mut self, input: Span<'_>, output: SpanMut<'_>) -> Result<(), Exit> {
        let placement = self.steps.placement;
        let width = input.len().div_ceil(placement.rails).next_multiple_of(Tuning::GRAIN);
        let widths = || placement.local_ranks().iter().map(|_| width);
        let (inputs, outputs) = (input.cut(widths()), output.cut(widths()));
        let own = outputs[placement.local_rank];
        self.steps.within(self.within.step(OpType::ReduceScatter, &inputs, &own))?;
        self.steps.agree()?;
        if !own.is_empty() {
            self.steps.along_rail(&self.across.step(
                OpType::AllReduce,
                &[own.read_only()],
                &own,
            ))?;
        }
        self.steps.within(CollectiveArgs::internal(OpType::AllGather, &[own.read_only()], &outputs))
    }

    fn reduce(
        &mut self,
        input: Span<'_>,
        staging: SpanMut<'_>,
        output: SpanMut<'_>,
        root: usize,
    ) -> Result<(), Exit> {
        let placement = self.steps.placement;
        let (host, local_rank) = placement.locate(root);
        let sum =
            if placement.rank_info.rank == root && local_rank == 0 { output } else { staging };
        let sum = sum.window(0, input.len());
        self.steps.within(self.within.step(OpType::Reduce, &[input], &sum))?;
        let partial = [sum.read_only()];
        let step = self.across.step(OpType::Reduce, &partial, &sum);
        self.steps.across(CollectiveArgs { root: host, ..step })?;
        if placement.host != host || local_rank == 0 {
            return Ok(());
        }
        let lens =
            placement.local_ranks().iter().map(|&rank| usize::from(rank == root) * sum.len());
        self.steps.within(CollectiveArgs::internal(
            OpType::Scatter,
            &partial[0].cut(lens),
            &[output],
        ))
    }

    /// `input` gives each rank's part.
    fn reduce_scatter<'s>(
        &mut self,
        input: impl Fn(usize) -> Span<'s>,
        staging: SpanMut<'_>,
        output: SpanMut<'_>,
    ) -> Result<(), Exit> {
        let placement = self.steps.placement;
        let by_host = Concat::new(placement.hosts.iter().flatten().map(|&rank| input(rank)));
        let sums = staging.window(0, by_host.span().len());
        self.steps.within(self.within.step(OpType::Reduce, &[by_host.span()], &sums))?;

        let len = |&rank: &usize| input(rank).len();
        let lens = || placement.hosts.iter().map(|ranks| ranks.iter().map(len).sum());
        let (chunks, own) = (sums.read_only().cut(lens()), sums.cut(lens())[placement.host]);
        self.steps.across(self.across.step(OpType::ReduceScatter, &chunks, &own))?;

        let parts = own.read_only().cut(placement.local_ranks().iter().map(len));
        self.steps.within(CollectiveArgs::internal(OpType::Scatter, &parts, &[output]))
    }
}

//! A collective at the moment it runs on the CPU, and the transports that run one.

use ringlet_kernels::Reducer;
use ringlet_work::{Monitor, Rank, Result};
use smallvec::smallvec;

use crate::{Call, Fingerprint, OpType, RankInfo, Span, Spans};

/// A collective over host memory. It comes from a [`Call`], or from an engine that builds a
/// larger collective out of smaller ones.
///
/// Each side has one span for each rank where [`OpType`] says so, else at most one. The input
/// of this rank's own part may be the very span of its output; nothing else overlaps.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveArgs<'a> {
    /// Any operation but a message or [`OpType::AllGatherUnsized`].
    pub op_type: OpType,
    /// This rank's claim.
    pub fingerprint: Fingerprint,
    /// Present if the operation reduces.
    pub reducer: Option<Reducer>,
    /// This rank's PREMUL_SUM factor.
    pub factor: f64,
    /// Meaningful if the operation has a root.
    pub root: Rank,
    /// What is read.
    pub inputs: &'a [Span<'a>],
    /// What is written.
    pub outputs: &'a [Span<'a>],
}

impl<'a> CollectiveArgs<'a> {
    /// A step that an engine takes on its own account, rooted at rank 0.
    pub fn internal(op_type: OpType, inputs: &'a [Span<'a>], outputs: &'a [Span<'a>]) -> Self {
        Self {
            op_type,
            fingerprint: Fingerprint::INTERNAL,
            reducer: None,
            factor: 1.0,
            root: 0,
            inputs,
            outputs,
        }
    }

    /// Only compares `fingerprint` between the ranks.
    pub fn barrier(fingerprint: Fingerprint) -> Self {
        Self { fingerprint, ..Self::internal(OpType::Barrier, &[], &[]) }
    }

    /// `call`, now that its turn has come. Its spans are kept in `room`, which starts empty.
    #[inline]
    pub fn of<'c>(call: &'c Call, room: &'a mut [Spans<'c>; 2]) -> Self {
        if call.is_metadata() {
            return Self::barrier(call.fingerprint());
        }
        for (spans, side) in room.iter_mut().zip([&call.input, &call.output]) {
            (0..side.part_count().max(1)).for_each(|rank| spans.push(side.part(rank)));
        }
        Self {
            op_type: call.op_type(),
            fingerprint: call.fingerprint(),
            reducer: call.reducer(),
            factor: call.read_factor(),
            root: call.peer().unwrap_or(0),
            inputs: &room[0],
            outputs: &room[1],
        }
    }

    /// In a gather, scatter or all_to_all: what this rank sends to each rank, and what it
    /// receives from each. Empty where nothing flows.
    pub fn by_peer(&self, rank_info: RankInfo) -> (Spans<'a>, Spans<'a>) {
        let each = |parts: &[Span<'a>], only_with_root: bool, only_at_root: bool| {
            let mut all: Spans<'a> = smallvec![Span::default(); rank_info.size];
            if only_with_root {
                all[self.root] = parts.first().copied().unwrap_or_default();
            } else if !only_at_root || rank_info.rank == self.root {
                all.copy_from_slice(parts);
            }
            all
        };
        let (gathers, scatters) = (self.op_type == OpType::Gather, self.op_type == OpType::Scatter);
        (each(self.inputs, gathers, scatters), each(self.outputs, scatters, gathers))
    }

    /// The bytes of all inputs.
    pub fn input_len(&self) -> usize {
        self.inputs.iter().map(Span::len).sum()
    }

    /// The bytes of all outputs.
    pub fn output_len(&self) -> usize {
        self.outputs.iter().map(Span::len).sum()
    }

    /// The only input; empty where this rank has none.
    pub fn input(&self) -> Span<'a> {
        self.inputs.first().copied().unwrap_or_default()
    }

    /// The only output; empty where this rank has none.
    pub fn output(&self) -> Span<'a> {
        self.outputs.first().copied().unwrap_or_default()
    }
}

/// Runs collectives among a fixed set of ranks, one at a time.
pub trait Collectives: Send {
    /// Runs `collective` and returns the merge of every rank's fingerprint, which is the same on all.
    ///
    /// The first step is the same whatever the collective, so no rank returns before all have
    /// entered. If the merged fingerprint is not unanimous, every rank stops after that step, the
    /// outputs are undefined, and the transport is ready for the next collective. After an error
    /// it is not used again.
    fn run(
        &mut self,
        collective: &CollectiveArgs<'_>,
        monitor: &mut dyn Monitor,
    ) -> Result<Fingerprint>;
}

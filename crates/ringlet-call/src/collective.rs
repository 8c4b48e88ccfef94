//! A collective at the moment it runs on the CPU, and the transports that run one.

use ringlet_kernels::Reducer;
use ringlet_work::{Error, Monitor, Rank, Result};
use smallvec::smallvec;

use crate::{Call, Fingerprint, OpType, RankInfo, Span, SpanMut, Spans};

/// A collective over host memory. It comes from a [`Call`], or from an engine that builds a
/// larger collective out of smaller ones.
///
/// Each side has one span for each rank where [`OpType`] says so, else at most one. The input
/// of this rank's own part may be the very span of its output; any other overlap spoils the result.
#[derive(Clone, Copy, Debug)]
pub struct CollectiveArgs<'a> {
    /// A transport runs no message, no scan and nothing [unsized](OpType::is_unsized).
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
    pub outputs: &'a [SpanMut<'a>],
}

impl<'a> CollectiveArgs<'a> {
    /// A step that an engine takes on its own account, rooted at rank 0.
    pub fn internal(op_type: OpType, inputs: &'a [Span<'a>], outputs: &'a [SpanMut<'a>]) -> Self {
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
    pub fn of<'c>(call: &'c mut Call, room: &'a mut (Spans<'c>, Spans<'c, true>)) -> Self {
        let Call { op_type, reducer, peer, .. } = *call;
        let (fingerprint, (inputs, outputs)) = (call.fingerprint(), room);
        let factor = call.lend(inputs, outputs);
        Self { op_type, fingerprint, reducer, factor, root: peer.unwrap_or(0), inputs, outputs }
    }

    /// In a gather, scatter or all_to_all: what this rank sends to each rank, and what it
    /// receives from each. Empty where nothing flows.
    pub fn by_peer(&self, rank_info: RankInfo) -> (Spans<'a>, Spans<'a, true>) {
        (
            self.for_each_rank(self.inputs, rank_info, OpType::Gather),
            self.for_each_rank(self.outputs, rank_info, OpType::Scatter),
        )
    }

    /// In `with_root` the side is one part, for the root.
    fn for_each_rank<const MUT: bool>(
        &self,
        side: &[Span<'a, MUT>],
        RankInfo { rank, size }: RankInfo,
        with_root: OpType,
    ) -> Spans<'a, MUT> {
        let mut all: Spans<'a, MUT> = smallvec![Span::default(); size];
        if self.op_type == with_root {
            all[self.root] = side.first().copied().unwrap_or_default();
        } else if !self.op_type.is_rooted() || rank == self.root {
            all.copy_from_slice(side);
        }
        all
    }

    /// The only input; empty where this rank has none.
    pub fn input(&self) -> Span<'a> {
        self.inputs.first().copied().unwrap_or_default()
    }

    /// The only output; empty where this rank has none.
    pub fn output(&self) -> SpanMut<'a> {
        self.outputs.first().copied().unwrap_or_default()
    }
}

/// Why a collective ends early.
#[derive(Debug, PartialEq, Eq)]
pub enum Exit {
    /// The ranks' fingerprints, whose merge this is on all of them, are not unanimous. The outputs
    /// are undefined, and the transport is ready for the next collective.
    Mismatch(Fingerprint),
    /// The transport is not used again.
    Failed(Error),
}

impl From<Error> for Exit {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Runs collectives among a fixed set of ranks, one at a time.
pub trait Collectives: Send {
    /// The first step merges the ranks' fingerprints. It is the same whatever the collective, so
    /// no rank returns before all have entered, and at a mismatch every rank stops after it.
    fn run(&mut self, call: &CollectiveArgs<'_>, monitor: &mut dyn Monitor) -> Result<(), Exit>;
}

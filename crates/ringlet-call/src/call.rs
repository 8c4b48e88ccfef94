//! A checked call.

use std::sync::Arc;

use ringlet_kernels::{DType, ReduceOp, Reducer};
use ringlet_work::{Rank, Result};
use smallvec::SmallVec;

use crate::side::Side;
use crate::{
    Buffer, Device, Fingerprint, Location, OpType, Owner, Place, RankInfo, Signature, overlap,
    stable_hash,
};

/// This rank's factor in a PREMUL_SUM.
#[derive(Clone)]
pub enum Factor {
    /// Known when the call is made.
    Scalar(f64),
    /// One real element on the call's device, read when the call runs.
    Tensor(Arc<Buffer>),
}

/// Which of a call's buffers share memory, other than by being in place. In place, the input of
/// this rank's own part is the very span of that part's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Overlap {
    /// None do.
    None,
    /// Writing the output could spoil input that is still needed. An engine works from a copy of
    /// the input.
    Input,
    /// The output holds some memory twice, as [`coalesce`](crate::coalesce) allows. An engine works
    /// on copies of both sides, and stores the result in order.
    Output,
}

/// A call whose arguments have been checked. It keeps its memory alive, and lends it as
/// [`Span`](crate::Span)s.
pub struct Call {
    pub(crate) op_type: OpType,
    pub(crate) rank_info: RankInfo,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) reducer: Option<Reducer>,
    pub(crate) factor: Factor,
    pub(crate) peer: Option<Rank>,
    pub(crate) tag: i64,
    pub(crate) input: Side,
    pub(crate) output: Side,
    /// A hash of the signatures of the calls that were coalesced into this one; else 0.
    pub(crate) grouping: u64,
    pub(crate) overlap: Overlap,
    pub(crate) owners: SmallVec<[Owner; 2]>,
    /// The memory of a side, where that is not the caller's.
    pub(crate) allocated: Vec<u8>,
}

impl Call {
    /// A call with no arguments yet.
    pub(crate) fn blank(op_type: OpType, rank_info: RankInfo) -> Self {
        Self {
            op_type,
            rank_info,
            dtype: DType::U8,
            device: Device::Cpu,
            reducer: None,
            factor: Factor::Scalar(1.0),
            peer: None,
            tag: 0,
            input: Side::default(),
            output: Side::default(),
            grouping: 0,
            overlap: Overlap::None,
            owners: SmallVec::new(),
            allocated: Vec::new(),
        }
    }

    /// What the call does.
    pub fn op_type(&self) -> OpType {
        self.op_type
    }

    /// The place in the group that the call was checked for.
    pub fn rank_info(&self) -> RankInfo {
        self.rank_info
    }

    /// The type of every buffer.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The device of every buffer; the CPU for a barrier.
    pub fn device(&self) -> Device {
        self.device
    }

    /// This rank's PREMUL_SUM factor; 1 for other ops.
    pub fn factor(&self) -> &Factor {
        &self.factor
    }

    /// The root, or the other end of a message. `None` on a receive means any rank.
    pub fn peer(&self) -> Option<Rank> {
        self.peer
    }

    /// The tag of a message.
    pub fn tag(&self) -> i64 {
        self.tag
    }

    /// Where all of the input and all of the output lie. Either may be empty.
    pub fn locations(&self) -> (Location<'_>, Location<'_>) {
        (self.input.whole(), self.output.whole())
    }

    /// Like [`Call::locations`], but of a side that has a part for each rank only that of `rank`.
    pub fn parts(&self, rank: Rank) -> (Location<'_>, Location<'_>) {
        (self.input.part(rank), self.output.part(rank))
    }

    /// Whether the ranks' parts all have one length. Of a call with two such sides, the input's.
    pub fn is_even(&self) -> bool {
        self.cut_side().uneven_ends().is_empty()
    }

    fn cut_side(&self) -> &Side {
        if self.input.part_count() == 0 { &self.output } else { &self.input }
    }

    /// Which buffers share memory.
    pub fn overlap(&self) -> Overlap {
        self.overlap
    }

    pub(crate) fn count_of(&self, part: Location<'_>) -> u64 {
        part.len().checked_div(self.dtype.size()).unwrap_or(0) as u64
    }

    /// The size of the message: the larger of what this rank reads and what it writes.
    pub fn bytes(&self) -> usize {
        self.input.len.max(self.output.len)
    }

    /// The bytes that this rank reads, and those that it writes.
    #[inline]
    pub fn sizes(&self) -> (usize, usize) {
        (self.input.len, self.output.len)
    }

    /// In a pairwise call, the elements that this rank sends to `rank`, if it sends to it.
    pub fn count_to(&self, rank: Rank) -> Option<u64> {
        self.flows(self.rank_info.rank, rank).then(|| self.count_of(self.input.part(rank)))
    }

    /// In a pairwise call, the elements that this rank expects from `rank`, if it expects any.
    pub fn count_from(&self, rank: Rank) -> Option<u64> {
        self.flows(rank, self.rank_info.rank).then(|| self.count_of(self.output.part(rank)))
    }

    fn flows(&self, source: Rank, destination: Rank) -> bool {
        match self.op_type {
            OpType::Gather => self.peer == Some(destination),
            OpType::Scatter => self.peer == Some(source),
            op_type => op_type.is_pairwise(),
        }
    }

    /// What must be the same on every rank.
    pub fn signature(&self) -> Signature {
        let sizes_known = !self.op_type.is_pairwise() && !self.op_type.is_unsized();
        let has_data = self.op_type != OpType::Barrier;
        let ends = if sizes_known { self.cut_side().uneven_ends() } else { &[] };
        let divided = !ends.is_empty() || self.grouping != 0 || self.tag != 0;
        let count = self.bytes().checked_div(self.dtype.size()).unwrap_or(0) as u64;
        Signature {
            op_type: self.op_type,
            dtype: has_data.then_some(self.dtype),
            op: self.op(),
            root: self.peer,
            count: (has_data && sizes_known).then_some(count),
            division: if divided { stable_hash((ends, self.grouping, self.tag)) } else { 0 },
            place: if self.device == Device::Cpu { Place::Host } else { Place::Gpu },
        }
    }

    /// This rank's claim about the call.
    pub fn fingerprint(&self) -> Fingerprint {
        let me = self.rank_info.rank;
        let mut balance = 0u64;
        let ranks = if self.op_type.is_pairwise() { self.rank_info.size } else { 0 };
        for peer in (0..ranks).filter(|&peer| peer != me) {
            let sent = self.count_to(peer).map_or(0, |count| stable_hash((me, peer, count)));
            let due = self.count_from(peer).map_or(0, |count| stable_hash((peer, me, count)));
            balance = balance.wrapping_add(sent).wrapping_sub(due);
        }
        Fingerprint { hash: stable_hash(self.signature()), balance }
    }

    /// The op, if the call reduces.
    pub fn op(&self) -> Option<ReduceOp> {
        self.reducer.map(|reducer| reducer.op())
    }

    /// The input and the output of what this rank passes to itself, if it does.
    pub(crate) fn own_parts(&self) -> Option<(Location<'_>, Location<'_>)> {
        let (reads, writes) = self.op_type.arity(self.peer == Some(self.rank_info.rank));
        let both = reads != crate::op_type::Arity::None && writes != crate::op_type::Arity::None;
        both.then(|| self.parts(self.rank_info.rank))
    }

    /// Refuses an output that overlaps itself, and notes an input that overlaps the output.
    pub(crate) fn check_overlap(&mut self) -> Result<(), &'static str> {
        if overlap::repeats_memory(&self.output.pieces) {
            return Err("overlaps itself: it holds the same memory twice, as an expanded tensor \
                        or a repeated list entry does; give every element its own memory");
        }
        let me = self.rank_info.rank;
        let in_place = self.own_parts().is_some_and(|(input, output)| input.is_same(&output));
        let meets = if !in_place {
            overlap::may_meet(&self.input.pieces, &self.output.pieces)
        } else if self.input.part_count() == 0 {
            false
        } else {
            let for_peers = (0..self.rank_info.size).filter(|&rank| rank != me);
            let rest: Vec<_> =
                for_peers.flat_map(|rank| self.input.part(rank).to_pieces()).collect();
            overlap::may_meet(&rest, &self.output.pieces)
        };
        self.overlap = if meets { Overlap::Input } else { Overlap::None };
        Ok(())
    }
}

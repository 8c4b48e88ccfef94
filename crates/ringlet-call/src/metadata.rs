//! A call's description, without its memory.

use ringlet_kernels::DType;
use ringlet_work::Rank;

use crate::{Call, Fingerprint, OpType, Overlap, Place, RankInfo, Signature, stable_hash};

/// What ranks compare of a call. It holds no pointer, and so may outlive the call's memory.
#[derive(Clone)]
pub struct CallMetadata {
    /// See [`Call::op_type`].
    pub op_type: OpType,
    /// See [`Call::rank_info`].
    pub rank_info: RankInfo,
    /// See [`Call::dtype`].
    pub dtype: DType,
    /// See [`Call::bytes`].
    pub bytes: usize,
    /// See [`Call::peer`].
    pub peer: Option<Rank>,
    /// See [`Call::overlap`].
    pub overlap: Overlap,
    /// See [`Call::signature`].
    pub signature: Signature,
    /// See [`Call::fingerprint`].
    pub fingerprint: Fingerprint,
    /// In a pairwise call, [`Call::count_to`] and [`Call::count_from`] of each rank. Else empty.
    pub counts: Vec<(Option<u64>, Option<u64>)>,
}

impl CallMetadata {
    /// Notes that the call goes into a CUDA graph.
    pub fn mark_captured(&mut self) {
        self.signature.place = Place::Graph;
        self.fingerprint.hash = stable_hash(self.signature);
    }
}

impl Call {
    /// The call's description.
    pub fn metadata(&self) -> CallMetadata {
        let ranks = if self.op_type.is_pairwise() { self.rank_info.size } else { 0 };
        CallMetadata {
            op_type: self.op_type,
            rank_info: self.rank_info,
            dtype: self.dtype,
            bytes: self.bytes(),
            peer: self.peer,
            overlap: self.overlap,
            signature: self.signature(),
            fingerprint: self.fingerprint(),
            counts: (0..ranks).map(|rank| (self.count_to(rank), self.count_from(rank))).collect(),
        }
    }
}

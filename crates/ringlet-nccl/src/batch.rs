//! Calls that are enqueued as one operation, and what the ranks compare of them.

use ringlet_call::{Call, CallMetadata, OpType, Overlap, coalesced_metadata};
use ringlet_work::{Error, Result};
use smallvec::SmallVec;

use crate::arithmetic::Arithmetic;
use crate::work::Calls;

/// At least one call, all of which have passed their checks.
pub(crate) struct Batch {
    pub(crate) calls: Calls,
    /// One for each call.
    pub(crate) arithmetic: SmallVec<[Arithmetic; 1]>,
    /// What the ranks compare.
    pub(crate) metadata: SmallVec<[CallMetadata; 1]>,
    /// The worst overlap among the calls, which decides what all of them copy.
    pub(crate) overlap: Overlap,
}

impl Batch {
    /// Refuses all that can be refused before anything is sent, for a GPU of this `capability`.
    pub(crate) fn new(calls: Calls, capability: i32) -> Result<Self> {
        let arithmetic =
            calls.iter().map(|call| Arithmetic::of(call, capability)).collect::<Result<_>>()?;
        check_messages_to_self(&calls)?;
        let mut metadata = SmallVec::<[CallMetadata; 1]>::new();
        let identity = |call: &Call| (call.op_type(), call.op(), call.peer());
        for alike in calls.chunk_by(|a, b| !a.op_type().is_message() && identity(a) == identity(b))
        {
            // As one, because NCCL runs calls that are grouped otherwise than those that are not.
            metadata.extend(coalesced_metadata(alike)?);
        }
        let overlap = metadata.iter().map(|call| call.overlap).fold(Overlap::None, Ord::max);
        Ok(Self { calls, arithmetic, metadata, overlap })
    }
}

/// NCCL copies from a rank to itself only if the send and the receive are in one group.
pub(crate) fn check_messages_to_self(calls: &[Call]) -> Result<()> {
    let sizes = |op_type| {
        let to_self = move |call: &&Call| {
            call.op_type() == op_type && call.peer() == Some(call.rank_info().rank)
        };
        calls.iter().filter(to_self).map(|call| (call.bytes(), call.dtype()))
    };
    if sizes(OpType::Send).eq(sizes(OpType::Recv)) {
        return Ok(());
    }
    let message = "NCCL cannot pass a message from a rank to itself, unless the send and a receive \
                   of the same size and type are in one batch_isend_irecv";
    Err(Error::Value(message.to_owned()))
}

//! Collectives whose receivers do not know the sizes, on any transport: the engine allocates.
//!
//! Steps: the ranks exchange the sizes, and then the bytes.
//! Cost: one small collective more than the same call on arrays.
//! Safe: the first step carries the fingerprint. No object is empty, so a size of 0 says that its
//!   rank has none to send. Every rank learns that from the first step, and all skip the second.

use ringlet_call::{Cache, Call, CollectiveArgs, Collectives, Exit, OpType, RankInfo, Span};
use ringlet_work::{Monitor, Result};

use crate::allocate::zeroed;

/// What this rank has received, in rank order. `None` if some rank had no object to send.
pub(super) fn run(
    collectives: &mut dyn Collectives,
    call: &mut Call,
    monitor: &mut dyn Monitor,
) -> Result<Option<Vec<Vec<u8>>>, Exit> {
    let (RankInfo { rank, size }, mut room) = (call.rank_info(), Default::default());
    let call = CollectiveArgs::of(call, &mut room);
    let (op_type, is_root) = (call.op_type, rank == call.root);

    // Every rank needs to know whether any sender has failed, so a gather's sizes go to all.
    let (for_sizes, for_bytes, senders) = match op_type {
        OpType::BroadcastObject => (OpType::Broadcast, OpType::Broadcast, 1),
        OpType::ScatterObject => (OpType::Scatter, OpType::Scatter, 1),
        OpType::GatherObject => (OpType::AllGather, OpType::Gather, size),
        _ => (OpType::AllGather, OpType::AllGather, size),
    };
    // A broadcast writes nothing on its root, which is due a copy like any other rank.
    let copies_own = for_bytes == OpType::Broadcast && is_root;
    let sent = if for_sizes == OpType::AllGather || is_root { call.inputs } else { &[] };
    let own = Vec::from_iter(sent.iter().map(|part| (part.len() as u64).to_le_bytes()));
    let mut lens = vec![(call.input().len() as u64).to_le_bytes(); senders];
    let inputs = &Vec::from_iter(own.iter().map(|len| Span::of(len)));
    let outputs = Vec::from_iter(lens.iter_mut().map(|len| Span::of_mut(len)));
    let outputs = if copies_own { &[] } else { &outputs[..] };
    collectives.run(&CollectiveArgs { op_type: for_sizes, inputs, outputs, ..call }, monitor)?;
    if op_type != OpType::AllGatherUnsized && lens.contains(&[0; 8]) {
        return Ok(None);
    }

    let due = if for_bytes == OpType::Gather && !is_root { &[] } else { &lens[..] };
    let parts = due.iter().map(|&len| zeroed(u64::from_le_bytes(len) as usize));
    let mut parts = parts.collect::<Result<Vec<_>>>()?;
    let outputs = Vec::from_iter(parts.iter_mut().map(|part| Span::of_mut(part)));
    let written = if copies_own { &[] } else { &outputs[..] };
    let bytes = CollectiveArgs::internal(for_bytes, sent, written);
    collectives.run(&CollectiveArgs { root: call.root, ..bytes }, monitor)?;
    if copies_own {
        outputs[0].copy_from(Cache::Keep, call.input());
    }
    Ok(Some(parts))
}

//! Runs calls on CUDA memory in the CPU engine, between the copies that a [`Stager`] makes.
#![allow(unsafe_code)]

use std::sync::Arc;

use ringlet_call::Call;
use ringlet_cpu::{Group, WaitOptions};
use ringlet_nccl::Stager;
use ringlet_work::Result;

use crate::Streams;
use crate::work::Part;

/// Starts one message, or collectives that end together, after all that is on `streams` now.
pub(crate) fn start(
    group: &Group,
    stager: &Arc<Stager>,
    calls: Vec<Call>,
    streams: &Streams,
    wait: WaitOptions<'_>,
) -> Result<Part> {
    // SAFETY: the engine runs the calls once they are on the host, and `finish` is told only of
    // their end.
    let (on_host, copies) =
        unsafe { stager.stage(calls, streams.first, streams.allocator.is_some())? };
    let (before, after) = (copies.clone(), copies.clone());
    let started = group.start_when(Some(Box::new(move || before.is_on_host())), on_host, wait);
    let pending = started.inspect_err(|error| drop(copies.finish(Err(error.clone()))))?;
    // This runs before the next collective does, which may need the outputs.
    pending.on_outcome(move |outcome| drop(after.finish(outcome)));
    Ok(Part::Staged { pending, copies })
}

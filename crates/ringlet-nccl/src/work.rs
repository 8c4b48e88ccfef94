//! One enqueued operation, from its launch until the GPU and the peers are done with it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ringlet_call::{Call, OpType, Owner};
use ringlet_work::{CallSite, Result, Work};
use smallvec::SmallVec;

use crate::ffi::{Event, OwnedStream, Stream};

/// Calls that keep their memory alive.
pub(crate) type Calls = SmallVec<[Call; 1]>;

/// The memory that a work uses.
#[derive(Default)]
pub(crate) struct Held {
    pub(crate) _calls: Calls,
    pub(crate) _scratch: Vec<Owner>,
}

pub(crate) struct GpuWork {
    /// It succeeds when the GPU is done and the ranks are known to have agreed.
    pub(crate) work: Work,
    pub(crate) op_type: OpType,
    /// Its number among the group's collectives on the GPU.
    pub(crate) seq: Option<u64>,
    /// The caller's stream at the launch.
    pub(crate) origin: Stream,
    /// The stream that it runs on, if not `origin`.
    pub(crate) side: Option<Arc<OwnedStream>>,
    /// It went into a graph, so nothing runs now, and `end` may not be queried.
    pub(crate) captured: bool,
    /// Whether its memory, once freed, is reused only by later work on `origin`.
    pub(crate) stream_ordered_memory: bool,
    /// Some stream of the caller's waits for it.
    pub(crate) awaited: AtomicBool,
    /// Set when all of it is on its stream.
    pub(crate) end: OnceLock<Event>,
    pub(crate) held: Mutex<Held>,
}

impl GpuWork {
    pub(crate) fn site(&self, group: &str) -> CallSite {
        CallSite { group: group.to_owned(), call: self.op_type.to_string(), seq: self.seq }
    }

    pub(crate) fn stream(&self) -> Stream {
        self.side.as_ref().map_or(self.origin, |side| side.get())
    }

    /// Makes later work on `stream` wait for this.
    pub(crate) fn order_before(&self, stream: Stream) -> Result<()> {
        if let Some(end) = self.end.get().filter(|_| stream != self.stream()) {
            end.block(stream)?;
        }
        self.awaited.store(true, Ordering::Relaxed);
        // Holding on until the GPU is done would keep the allocator from reusing the memory for
        // as long as the host runs ahead, which can be a whole training step.
        if self.stream_ordered_memory && stream == self.origin {
            self.release();
        }
        Ok(())
    }

    /// Whether the GPU has nothing left to do for it.
    pub(crate) fn is_gpu_done(&self) -> Result<bool> {
        match self.end.get() {
            Some(end) if !self.captured => end.has_happened(),
            end => Ok(end.is_some()),
        }
    }

    pub(crate) fn release(&self) {
        // Dropped after the lock is released, since an owner may run any code.
        let _hold = std::mem::take(&mut *self.held.lock());
    }
}

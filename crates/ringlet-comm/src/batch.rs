//! The calls between the start of a batch and its end. Each device has a batch of its own.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use ringlet_call::{Call, Device};

use crate::work::{Part, Parts};

/// Each call starts at once, and the end waits for them.
#[derive(Default)]
pub(crate) struct CpuBatch(pub(crate) VecDeque<Arc<Part>>);

impl CpuBatch {
    /// torch never ends a batch whose block raised. So this forgets what has succeeded, which makes
    /// one that stays open harmless.
    pub(crate) fn add(&mut self, part: &Arc<Part>) {
        while self.0.front().is_some_and(|oldest| oldest.outcome() == Some(Ok(()))) {
            self.0.pop_front();
        }
        self.0.push_back(part.clone());
    }
}

/// NCCL needs the calls all at once, so they are launched at the end.
#[derive(Default)]
pub(crate) struct CudaBatch {
    /// As they were submitted.
    pub(crate) calls: Vec<Vec<Call>>,
    pub(crate) launched: Arc<OnceLock<Parts>>,
}

impl CudaBatch {
    /// That of all its calls, if it has any.
    pub(crate) fn gpu(&self) -> Option<i32> {
        match self.calls.first()?.first()?.device() {
            Device::Cuda(gpu) => Some(gpu),
            Device::Cpu => None,
        }
    }
}

//! The calls between the start of a batch and its end.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use ringlet_call::Call;

use crate::work::Part;

pub(crate) enum Batch {
    /// Each call starts at once, and the end waits for these. torch never ends a batch whose block
    /// raised, so this forgets what has succeeded, which makes one that stays open harmless.
    Cpu(VecDeque<Arc<Part>>),
    /// NCCL needs the calls all at once, so they are launched at the end.
    Cuda { calls: Vec<Call>, launched: Arc<OnceLock<Arc<Part>>> },
}

impl Batch {
    pub(crate) fn new(cuda: bool) -> Self {
        let (calls, launched, parts) = Default::default();
        if cuda { Self::Cuda { calls, launched } } else { Self::Cpu(parts) }
    }

    /// Takes note of a call that has started on the CPU.
    pub(crate) fn follow(&mut self, part: &Arc<Part>) {
        if let Self::Cpu(parts) = self {
            while parts.front().is_some_and(|oldest| oldest.outcome() == Some(Ok(()))) {
                parts.pop_front();
            }
            parts.push_back(part.clone());
        }
    }
}

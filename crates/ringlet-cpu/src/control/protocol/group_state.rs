//! The few words that a group's calls share with the protocol, so that a call takes no lock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use ringlet_call::OpType;
use ringlet_work::{Error, Result};

use super::Fault;

#[derive(Default)]
pub(crate) struct GroupState {
    /// The first cause.
    pub(super) fault: OnceLock<Fault>,
    entered: AtomicU64,
    finished: AtomicU64,
    last_op_type: AtomicU8,
}

impl GroupState {
    /// Ends this rank's calls with `error`. It is no fault: to its peers the rank has simply left.
    pub(crate) fn shut(&self, error: Error) {
        self.fault.get_or_init(|| Fault { error, finished: 0 });
    }

    /// What ends this rank's calls, if anything does.
    pub(crate) fn fault(&self) -> Option<&Fault> {
        self.fault.get()
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.error.clone()))
    }

    /// Only the thread that holds the group's executor calls this and `finish`.
    pub(crate) fn enter(&self, op_type: OpType, seq: u64) {
        self.last_op_type.store(op_type as u8, Relaxed);
        self.entered.store(seq, Relaxed);
    }

    pub(crate) fn finish(&self, seq: u64) {
        self.finished.store(seq, Relaxed);
    }

    pub(super) fn entered(&self) -> u64 {
        self.entered.load(Relaxed)
    }

    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    /// What this rank last did in the group, in words.
    pub(super) fn last_call(&self) -> String {
        let op_type = OpType::ALL[usize::from(self.last_op_type.load(Relaxed))];
        match self.entered() {
            0 => "has made no collective call in this group".into(),
            seq if seq == self.finished() => format!("last finished {op_type} #{seq}"),
            seq => format!("is in {op_type} #{seq}"),
        }
    }
}

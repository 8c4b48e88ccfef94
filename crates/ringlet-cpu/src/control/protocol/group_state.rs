//! The few words that a group's calls share with the protocol, so that a call takes no lock.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use ringlet_call::OpType;
use ringlet_work::{Error, Result};

use super::report::GroupReport;
use super::{Fault, GroupId};

#[derive(Default)]
pub(crate) struct GroupState {
    /// The first cause.
    pub(super) fault: OnceLock<Fault>,
    entered: AtomicU64,
    finished: AtomicU64,
    last_op_type: AtomicU8,
    /// In counts of a `Stamp`.
    busy: AtomicU64,
    busy_taken: AtomicU64,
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

    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    /// Adds to the time in calls. Two threads that do so at once may lose one's share.
    #[inline]
    pub(crate) fn add_busy(&self, counts: u64) {
        self.busy.store(self.busy.load(Relaxed).wrapping_add(counts), Relaxed);
    }

    /// What has been added since the last time. The protocol's lock is held.
    pub(super) fn take_busy(&self) -> u64 {
        let busy = self.busy.load(Relaxed);
        busy.saturating_sub(self.busy_taken.swap(busy, Relaxed))
    }

    pub(super) fn report(&self, id: GroupId, name: &str) -> GroupReport {
        let last_op_type = OpType::ALL[usize::from(self.last_op_type.load(Relaxed))];
        let (entered, finished) = (self.entered.load(Relaxed), self.finished());
        GroupReport { id, name: name.into(), entered, finished, last_op_type, calls: Vec::new() }
    }
}

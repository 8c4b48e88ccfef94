//! The handle on an operation that was started.

use std::sync::Arc;
use std::time::Duration;

use ringlet_call::{Call, OpType};
use ringlet_work::{Deadline, Error, Rank, Result, UNINTERRUPTED, Work};

use super::queue::Queue;
use super::{Matched, WaitOptions};
use crate::membership::Membership;
use crate::monitor::CallMonitor;
use crate::p2p::P2p;
use crate::work_state::WorkState;

const MPI_ANY_TAG: i64 = -1;
/// In a broken group an operation ends within a tick, and the time to copy a shared tensor.
const ENDS_WITHIN: Duration = Duration::from_secs(30);

enum Origin {
    Collective { queue: Arc<Queue>, seq: u64 },
    Message { p2p: Arc<P2p>, peer: Option<Rank>, tag: i64, expiry: Option<Deadline> },
}

/// An operation in flight, or its outcome. Dropping this does not stop it.
pub struct Pending {
    origin: Origin,
    op_type: OpType,
    work_state: Arc<WorkState>,
}

impl Pending {
    pub(super) fn of_collective(
        queue: Arc<Queue>,
        work_state: Arc<WorkState>,
        op_type: OpType,
        seq: u64,
    ) -> Self {
        Self { origin: Origin::Collective { queue, seq }, op_type, work_state }
    }

    pub(super) fn post(p2p: &Arc<P2p>, message: Call, timeout: Option<Duration>) -> Result<Self> {
        let (op_type, peer, tag) = (message.op_type(), message.peer(), message.tag());
        let expiry = timeout.filter(|_| op_type == OpType::Probe).map(Deadline::after);
        let work_state = Arc::new(WorkState::default());
        p2p.post(message.into(), work_state.clone())?;
        let origin = Origin::Message { p2p: p2p.clone(), peer, tag, expiry };
        Ok(Self { origin, op_type, work_state })
    }

    fn group(&self) -> &Membership {
        match &self.origin {
            Origin::Collective { queue, .. } => &queue.group,
            Origin::Message { p2p, .. } => &p2p.group,
        }
    }

    /// The operation's state.
    pub fn work(&self) -> &Work {
        &self.work_state.work
    }

    /// Passes the outcome to `callback`, as [`Work::on_finish`] would run it.
    pub fn on_outcome(&self, callback: impl FnOnce(Result<()>) + Send + 'static) {
        let state = self.work_state.clone();
        self.work().on_finish(move || state.work.outcome().map_or((), callback));
    }

    /// The number of its first collective.
    pub fn seq(&self) -> Option<u64> {
        match self.origin {
            Origin::Collective { seq, .. } => Some(seq),
            Origin::Message { .. } => None,
        }
    }

    /// How it ended, if it has. If not, it is left to the worker: this caller does not wait.
    pub fn poll(&self) -> Option<Result<()>> {
        let outcome = self.work().outcome();
        if let (None, Origin::Collective { queue, .. }) = (&outcome, &self.origin)
            && !queue.group.is_inherited()
        {
            queue.wake_worker();
        }
        outcome
    }

    /// The message that a receive or a probe has matched.
    pub fn matched(&self) -> Option<Matched> {
        self.work_state.matched.get().copied()
    }

    /// Takes what an [unsized](OpType::is_unsized) call has received, once it has succeeded. `None`
    /// if some rank had no object to send.
    pub fn take_collected(&self) -> Option<Vec<Vec<u8>>> {
        self.work_state.collected.lock().take()
    }

    /// Breaks the group as an interrupted wait would, unless the operation has ended.
    pub fn interrupt(&self) {
        if !self.group().is_inherited() && self.work().outcome().is_none() {
            self.end_interrupted();
        }
    }

    /// Until the operation has ended, its thread and its peers may still use its buffers.
    fn end_interrupted(&self) -> Error {
        let error = self.group().fail(Error::Interrupted);
        if let Origin::Collective { queue, .. } = &self.origin
            && queue.is_nested()
        {
            return error;
        }
        self.poll();
        self.work().wait(Deadline::after(ENDS_WITHIN), UNINTERRUPTED);
        error
    }

    /// Waits for the end. If `options` has a timeout and it expires, only this wait fails: the
    /// operation goes on, and can be awaited again.
    pub fn wait(&self, options: WaitOptions<'_>) -> Result<()> {
        self.group().check_process()?;
        if let (Origin::Collective { queue, .. }, None) = (&self.origin, options.timeout)
            && let Some(outcome) = queue.help_until(&self.work_state, options.interrupt)?
        {
            return outcome;
        }
        if let Some(outcome) = self.poll() {
            return outcome;
        }
        match &self.origin {
            Origin::Collective { queue, seq } => self.await_collective(queue, *seq, options),
            Origin::Message { p2p, peer, tag, expiry } => {
                let outcome = p2p.wait(self.work(), self.op_type, *peer, options, *expiry);
                if *tag == MPI_ANY_TAG { outcome.map_err(explain_any_tag) } else { outcome }
            }
        }
    }

    fn await_collective(&self, queue: &Queue, seq: u64, options: WaitOptions<'_>) -> Result<()> {
        let WaitOptions { timeout, interrupt } = options;
        // With no timeout here, that of the running call bounds this wait.
        let limit = timeout.unwrap_or(Duration::MAX);
        match self.work().wait(Deadline::after(limit), interrupt) {
            Some(Err(Error::Interrupted)) => Err(self.end_interrupted()),
            Some(outcome) => outcome,
            None => {
                let monitor =
                    CallMonitor::new(&queue.group, self.op_type.name(), Some(seq), None, interrupt);
                let error = monitor.timed_out(&queue.group.others().collect::<Vec<_>>(), limit);
                self.work().outcome().unwrap_or(Err(error))
            }
        }
    }
}

fn explain_any_tag(mut error: Error) -> Error {
    const HINT: &str = "`tag` is -1, but there is no wildcard: give both ends the same tag";
    match &mut error {
        Error::PeerTimeout { doing, .. } => doing.insert(0, HINT.into()),
        Error::PeerLost { how, .. } => *how += &format!("\n  {HINT}"),
        _ => {}
    }
    error
}

//! Runs a group's collectives in the order issued.
//!
//! Whoever holds the executor runs the next one. That is the caller, when it blocks and nothing is
//! ahead or when it waits for a call that has not begun; else it is the group's worker.
//!
//! Waking the worker costs more than a small collective. So while the caller waits for its small
//! calls as soon as it has made them, the worker is not woken, and looks for work now and then.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringlet_call::{Call, CallMetadata, OpType};
use ringlet_work::{Backoff, Deadline, Error, Interrupt, Result, State, UNINTERRUPTED, Waiter};

use super::executor::Executor;
use super::pending::Pending;
use super::{Readiness, WaitOptions};
use crate::membership::Membership;
use crate::monitor::CallMonitor;
use crate::work_state::WorkState;

/// How often the worker looks for a job that it was not woken for. It takes one at its second look.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A caller that waits this soon has done nothing that the call could have overlapped.
const AT_ONCE: Duration = Duration::from_micros(50);
/// Reading the clock twice would be a tenth of a small call. A prime, so no loop hides from it.
const TIMED: u64 = 7;
const PROBED: u64 = 31;
/// From this size on a call takes many times longer than waking the worker.
const LARGE: usize = 1 << 20;

pub(super) enum Task {
    /// Collectives that end together, and what they wait for first.
    Run(Vec<Call>, Option<Readiness>),
    /// A collective that another engine runs.
    Compare(Box<CallMetadata>),
}

struct Job {
    task: Task,
    /// Of small jobs; while callers wait at once, only of one in [`TIMED`].
    issued_at: Option<Instant>,
    /// The number of the first.
    seq: u64,
    timeout: Option<Duration>,
    work_state: Arc<WorkState>,
}

impl Job {
    /// A worker that is woken often takes its caller's core, and would never learn that the caller
    /// waits at once. So it leaves the caller one small job in [`PROBED`], for a moment.
    fn head_start(&self) -> Option<Duration> {
        let issued_at = self.issued_at.filter(|_| self.seq.is_multiple_of(PROBED))?;
        AT_ONCE.checked_sub(issued_at.elapsed())
    }
}

#[derive(Default)]
struct QueueState {
    /// Absent while a collective runs.
    executor: Option<Executor>,
    /// The thread that took the executor last.
    holder: usize,
    jobs: VecDeque<Job>,
    /// The number of the last collective issued.
    issued: u64,
    worker: Option<JoinHandle<()>>,
    stopping: bool,
    /// Whether the last job was run by a caller that waited for it at once.
    awaited_at_once: bool,
    /// Whether a caller has run a job since the worker last looked.
    helped: bool,
    /// Whether the worker will look for jobs without being woken.
    worker_polls: bool,
}

impl QueueState {
    fn take_executor(&mut self) -> Option<Executor> {
        self.executor.take().inspect(|_| self.holder = this_thread())
    }

    /// A signal handler runs inside the wait of a call, which cannot end before the handler does.
    fn check_not_nested(&self) -> Result<()> {
        if self.executor.is_some() || self.holder != this_thread() {
            return Ok(());
        }
        let message = "a signal handler cannot wait for a collective while it interrupts another \
                         of the same group; set a flag there, and make the call afterwards";
        Err(Error::System(message.into()))
    }
}

/// Cheaper than `ThreadId`, and unique among live threads.
fn this_thread() -> usize {
    thread_local!(static ANCHOR: u8 = const { 0 });
    ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
}

pub(crate) struct Queue {
    pub(super) group: Arc<Membership>,
    state: Mutex<QueueState>,
    /// Signalled when the executor is put back and someone may want it.
    executor_free: Condvar,
}

impl Queue {
    pub(super) fn new(group: Arc<Membership>) -> Arc<Self> {
        let state = QueueState { executor: Some(Executor::default()), ..Default::default() };
        Arc::new(Self { group, state: Mutex::new(state), executor_free: Condvar::new() })
    }

    /// The group's first step, before anyone else can reach the queue.
    pub(super) fn init_barrier(&self, interrupt: Interrupt<'_>) -> Result<()> {
        let mut state = self.state.lock();
        let mut monitor = CallMonitor::new(&self.group, "set-up", Some(0), None, interrupt);
        let running = state.executor.get_or_insert_default().running(&self.group, &mut monitor);
        running.and_then(|mut it| it.init_barrier()).map_err(|error| self.group.fail(error))
    }

    /// Runs `call` here, unless another is ahead of it.
    #[inline]
    pub(super) fn run_now(
        &self,
        call: &mut Call,
        options: WaitOptions<'_>,
        on_start: impl FnOnce(&Call, u64),
    ) -> Option<Result<()>> {
        let (mut executor, seq) = {
            let mut state = self.state.lock();
            if let nested @ Err(_) = state.check_not_nested() {
                return Some(nested);
            }
            let executor =
                if state.jobs.is_empty() { state.take_executor()? } else { return None };
            state.issued += 1;
            (executor, state.issued)
        };
        on_start(call, seq);
        let outcome = self.execute(call.op_type(), seq, options, |monitor| {
            executor.running(&self.group, monitor)?.run(call, None)
        });
        self.put_back(&mut self.state.lock(), executor);
        Some(outcome)
    }

    pub(super) fn start(
        self: &Arc<Self>,
        task: Task,
        timeout: Option<Duration>,
    ) -> Result<Pending> {
        let (count, op_type, bytes) = match &task {
            Task::Run(calls, _) => {
                let op_type = calls.first().map_or(OpType::Barrier, Call::op_type);
                (calls.len(), op_type, calls.iter().map(Call::bytes).sum())
            }
            Task::Compare(call) => (1, call.op_type, 0),
        };
        let work_state = Arc::new(WorkState::default());
        let mut state = self.state.lock();
        // Under the lock, so that no job slips in behind `stop`.
        self.group.check()?;
        if state.worker.is_none() {
            let (queue, thread) =
                (self.clone(), std::thread::Builder::new().name("ringlet-worker".into()));
            let worker = thread.spawn(move || queue.work());
            let fail = |cause| self.group.fail(Error::system("start a worker thread", cause));
            state.worker = Some(worker.map_err(fail)?);
        }
        let seq = state.issued + 1;
        state.issued += count as u64;
        let pending = Pending::of_collective(self.clone(), work_state.clone(), op_type, seq);
        state.awaited_at_once &= state.jobs.is_empty() && bytes < LARGE;
        let issued_at = (bytes < LARGE && (!state.awaited_at_once || seq.is_multiple_of(TIMED)))
            .then(Instant::now);
        state.jobs.push_back(Job { task, issued_at, seq, timeout, work_state });
        if state.executor.is_some() && !(state.awaited_at_once && state.worker_polls) {
            self.executor_free.notify_all();
        }
        Ok(pending)
    }

    /// Whether this thread is inside a collective of the group, as a signal handler may be.
    pub(super) fn is_nested(&self) -> bool {
        self.state.lock().check_not_nested().is_err()
    }

    pub(super) fn wake_worker(&self) {
        let mut state = self.state.lock();
        if !state.jobs.is_empty() && std::mem::take(&mut state.awaited_at_once) {
            self.executor_free.notify_all();
        }
    }

    fn work(&self) {
        crate::threads::become_worker();
        let mut state = self.state.lock();
        while !(state.stopping && state.jobs.is_empty()) {
            // It only looks on, for as long as callers go on running their own jobs.
            state.worker_polls = state.awaited_at_once && std::mem::take(&mut state.helped);
            if state.worker_polls {
                self.executor_free.wait_for(&mut state, POLL_INTERVAL);
            } else if let Some(head_start) = state.jobs.front().and_then(Job::head_start) {
                self.executor_free.wait_for(&mut state, head_start);
            } else if self.run_next(&mut state, UNINTERRUPTED).is_some() {
                state.awaited_at_once = false;
            } else {
                self.executor_free.wait(&mut state);
            }
        }
    }

    /// Runs jobs on this thread up to the one with `work_state`, for as long as the executor is free,
    /// and gives its outcome if it has one. That spares two thread switches.
    pub(super) fn help_until(
        &self,
        work_state: &WorkState,
        interrupt: Interrupt<'_>,
    ) -> Result<Option<Result<()>>> {
        let mut state = self.state.lock();
        if let [job] = state.jobs.as_slices().0 {
            let is_prompt = job.issued_at.map(|issued_at| issued_at.elapsed() < AT_ONCE);
            (state.awaited_at_once, state.helped) =
                (is_prompt.unwrap_or(state.awaited_at_once), true);
        }
        loop {
            match work_state.work.state() {
                State::Succeeded => return Ok(Some(Ok(()))),
                State::Failed(error) | State::Aborted(error) => return Ok(Some(Err(error))),
                State::Running => return state.check_not_nested().map(|()| None),
                State::Queued => state.check_not_nested()?,
            }
            match self.run_next(&mut state, interrupt) {
                Some(Err(Error::Interrupted)) => return Err(Error::Interrupted),
                Some(_) => {}
                None => return Ok(None),
            }
        }
    }

    /// `None` if there is no job, or the executor is taken.
    fn run_next(
        &self,
        state: &mut MutexGuard<'_, QueueState>,
        interrupt: Interrupt<'_>,
    ) -> Option<Result<()>> {
        let mut executor =
            if state.jobs.is_empty() { return None } else { state.take_executor()? };
        let Job { task, seq, timeout, work_state, .. } = state.jobs.pop_front()?;
        work_state.work.start();
        let outcome = MutexGuard::unlocked(state, || {
            let options = WaitOptions { timeout, interrupt };
            match task {
                Task::Run(mut calls, mut ready) => {
                    calls.iter_mut().zip(seq..).try_for_each(|(call, seq)| {
                        self.execute(call.op_type(), seq, options, |monitor| {
                            self.await_ready(ready.take(), options)?;
                            executor.running(&self.group, monitor)?.run(call, Some(&work_state))
                        })
                    })
                }
                Task::Compare(call) => self.execute(call.op_type, seq, options, |monitor| {
                    executor.running(&self.group, monitor)?.compare(&call)
                }),
            }
        });
        self.put_back(state, executor);
        // Under the lock, so that works end in order, as their callbacks must run. Others may wait
        // for this work, and it is not they who were interrupted.
        work_state
            .work
            .finish(outcome.clone().map_err(|error| self.group.check().err().unwrap_or(error)));
        if let (Some(began), Some((ended, _))) = work_state.work.history() {
            self.group.group_state.add_busy(ended.since(began));
        }
        Some(outcome)
    }

    pub(super) fn await_ready(
        &self,
        ready: Option<Readiness>,
        WaitOptions { timeout, interrupt }: WaitOptions<'_>,
    ) -> Result<()> {
        let Some(is_ready) = ready else { return Ok(()) };
        let timeout = timeout.unwrap_or_else(|| self.group.timeout());
        let ready = || self.group.check().and_then(|()| is_ready()).map(|it| it.then_some(()));
        let late = || {
            let why = "its CUDA stream has not come to the call; look for a stuck kernel";
            Err(Error::System(format!("after {timeout:?}, {why}")))
        };
        let (mut waiter, deadline) = (Waiter::new(interrupt), Deadline::after(timeout));
        waiter.poll(deadline, Backoff::PROMPT, || ready().transpose()).unwrap_or_else(late)
    }

    #[inline]
    fn execute(
        &self,
        op_type: OpType,
        seq: u64,
        options: WaitOptions<'_>,
        run: impl FnOnce(&mut CallMonitor<'_>) -> Result<()>,
    ) -> Result<()> {
        let (group, WaitOptions { timeout, interrupt }) = (&*self.group, options);
        group.check()?;
        group.group_state.enter(op_type, seq);
        let mut monitor = CallMonitor::new(group, op_type.name(), Some(seq), timeout, interrupt);
        let outcome = catch_unwind(AssertUnwindSafe(|| run(&mut monitor)));
        match outcome.unwrap_or_else(|_| Err(Error::bug())) {
            Ok(()) => {
                group.group_state.finish(seq);
                Ok(())
            }
            Err(error) => Err(group.fail(error)),
        }
    }

    fn put_back(&self, state: &mut QueueState, executor: Executor) {
        state.executor = Some(executor);
        if !state.jobs.is_empty() || state.stopping {
            self.executor_free.notify_all();
        }
    }

    /// 0 once no collective is pending; until then, a number that changes as they make progress.
    pub(super) fn backlog(&self) -> usize {
        let state = self.state.lock();
        let is_idle = state.jobs.is_empty()
            && (state.executor.is_some() || state.check_not_nested().is_err());
        let steps = self.group.group_state.finished() + self.group.resumptions.load(Relaxed);
        if is_idle { 0 } else { 1 + steps as usize }
    }

    /// Ends the worker and frees the transport. The group is shut, so every call ends within a tick.
    pub(super) fn stop(&self) {
        let mut state = self.state.lock();
        state.stopping = true;
        for job in std::mem::take(&mut state.jobs) {
            job.work_state.work.finish(self.group.check());
        }
        self.executor_free.notify_all();
        if let Some(worker) = state.worker.take() {
            let _ = MutexGuard::unlocked(&mut state, || worker.join());
        }
        if state.check_not_nested().is_ok() {
            let is_taken = |state: &mut QueueState| state.executor.is_none();
            self.executor_free.wait_while_for(&mut state, is_taken, Duration::from_secs(1));
        }
        state.executor = state.executor.take().map(|_| Executor::default());
    }
}

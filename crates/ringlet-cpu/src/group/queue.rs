//! Runs a group's collectives in the order issued.
//!
//! Whoever holds the executor runs the next one. That is the caller, when it blocks and nothing is
//! ahead or when it waits for a call that has not begun; else it is the group's worker.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringlet_call::Call;
use ringlet_work::{Error, Interrupt, Result, State, UNINTERRUPTED};

use super::WaitOptions;
use super::executor::Executor;
use super::pending::Pending;
use super::stats::{Record, Stats};
use crate::membership::Membership;
use crate::monitor::CallMonitor;
use crate::work_state::WorkState;

struct Job {
    calls: Vec<Arc<Call>>,
    /// The number of the first.
    seq: u64,
    timeout: Option<Duration>,
    work_state: Arc<WorkState>,
}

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
    stats: Stats,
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
        let (holder, jobs, issued, worker, stopping, stats) = Default::default();
        let state = QueueState {
            executor: Some(Executor::default()),
            holder,
            jobs,
            issued,
            worker,
            stopping,
            stats,
        };
        Arc::new(Self { group, state: Mutex::new(state), executor_free: Condvar::new() })
    }

    /// The group's first step, before anyone else can reach the queue.
    pub(super) fn init_barrier(&self, interrupt: Interrupt<'_>) -> Result<()> {
        let mut state = self.state.lock();
        let mut monitor = CallMonitor::new(&self.group, "set-up", Some(0), None, interrupt);
        let outcome =
            state.executor.get_or_insert_default().init_barrier(&self.group, &mut monitor);
        outcome.map_err(|error| self.group.fail(error))
    }

    /// Runs `call` here, unless another is ahead of it.
    #[inline]
    pub(super) fn run_now(&self, call: &Call, options: WaitOptions<'_>) -> Option<Result<()>> {
        let (mut executor, seq) = {
            let mut state = self.state.lock();
            if let nested @ Err(_) = state.check_not_nested() {
                return Some(nested);
            }
            let executor =
                if state.jobs.is_empty() { state.take_executor()? } else { return None };
            state.issued += 1;
            let seq = state.issued;
            state.stats.begin(Record::of(call, Some(seq)));
            (executor, seq)
        };
        let outcome = self.execute(&mut executor, call, seq, None, options);
        self.put_back(executor, outcome.is_ok());
        Some(outcome)
    }

    pub(super) fn start(
        self: &Arc<Self>,
        calls: Vec<Arc<Call>>,
        timeout: Option<Duration>,
    ) -> Result<Pending> {
        let work_state = Arc::new(WorkState::default());
        let mut state = self.state.lock();
        // Under the lock, so that no job slips in behind `stop`.
        self.group.check()?;
        if state.worker.is_none() {
            let (queue, thread) =
                (self.clone(), std::thread::Builder::new().name("ringlet-worker".into()));
            let worker = thread.spawn(move || queue.work());
            state.worker =
                Some(worker.map_err(|cause| Error::system("start a worker thread", cause))?);
        }
        let seq = state.issued + 1;
        state.issued += calls.len() as u64;
        let pending = Pending::of_collective(
            self.clone(),
            work_state.clone(),
            calls.first().map(|c| c.op_type()),
            seq,
        );
        state.jobs.push_back(Job { calls, seq, timeout, work_state });
        if state.executor.is_some() {
            self.executor_free.notify_all();
        }
        Ok(pending)
    }

    fn work(&self) {
        let mut state = self.state.lock();
        while !(state.stopping && state.jobs.is_empty()) {
            if self.run_next(&mut state, UNINTERRUPTED).is_none() {
                self.executor_free.wait(&mut state);
            }
        }
    }

    /// Runs jobs on this thread up to the one with `work_state`, for as long as the executor is free.
    /// That spares two thread switches where a call is awaited as soon as it is made.
    pub(super) fn help_until(
        &self,
        work_state: &WorkState,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        state.check_not_nested()?;
        while work_state.work.state() == State::Queued {
            match self.run_next(&mut state, interrupt) {
                Some(Err(Error::Interrupted)) => return Err(Error::Interrupted),
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }

    /// `None` if there is no job, or the executor is taken.
    fn run_next(
        &self,
        state: &mut MutexGuard<'_, QueueState>,
        interrupt: Interrupt<'_>,
    ) -> Option<Result<()>> {
        let mut executor =
            if state.jobs.is_empty() { return None } else { state.take_executor()? };
        let Job { calls, seq, timeout, work_state } = state.jobs.pop_front()?;
        work_state.work.start();
        Some(MutexGuard::unlocked(state, || {
            let outcome = calls.into_iter().zip(seq..).try_for_each(|(call, seq)| {
                self.state.lock().stats.begin(Record::of(&call, Some(seq)));
                let options = WaitOptions { timeout, interrupt };
                self.execute(&mut executor, &call, seq, Some(&work_state), options)
            });
            self.put_back(executor, outcome.is_ok());
            // Others may wait for this work, and it is not they who were interrupted.
            work_state
                .work
                .finish(outcome.clone().map_err(|error| self.group.check().err().unwrap_or(error)));
            outcome
        }))
    }

    #[inline]
    fn execute(
        &self,
        executor: &mut Executor,
        call: &Call,
        seq: u64,
        work_state: Option<&WorkState>,
        options: WaitOptions<'_>,
    ) -> Result<()> {
        let group = &*self.group;
        group.check()?;
        group.group_state.enter(call.op_type(), seq);
        let mut monitor = CallMonitor::new(
            group,
            call.op_type().name(),
            Some(seq),
            options.timeout,
            options.interrupt,
        );
        let outcome =
            catch_unwind(AssertUnwindSafe(|| executor.run(group, call, work_state, &mut monitor)));
        match outcome.unwrap_or_else(|_| Err(Error::bug())) {
            Ok(()) => {
                group.group_state.finish(seq);
                Ok(())
            }
            Err(error) => Err(group.fail(error)),
        }
    }

    fn put_back(&self, executor: Executor, succeeded: bool) {
        let mut state = self.state.lock();
        state.executor = Some(executor);
        state.stats.end(succeeded);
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

    /// A copy of the statistics, and the calls that wait for their turn.
    pub(super) fn snapshot(&self) -> (Stats, Vec<Record>) {
        let state = self.state.lock();
        let calls = state.jobs.iter().flat_map(|job| job.calls.iter().zip(job.seq..));
        (state.stats.clone(), calls.map(|(call, seq)| Record::of(call, Some(seq))).collect())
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

//! Runs a group's collectives in the order issued.
//!
//! Whoever holds the engine runs the next one. That is the caller, when it blocks and nothing is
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

use super::Patience;
use super::engine::Engine;
use super::ledger::{Ledger, Record};
use super::pending::Pending;
use crate::membership::Membership;
use crate::ticket::Ticket;
use crate::watcher::Watcher;

struct Job {
    calls: Vec<Arc<Call>>,
    /// The number of the first.
    seq: u64,
    timeout: Option<Duration>,
    ticket: Arc<Ticket>,
}

struct Line {
    /// Absent while a collective runs.
    engine: Option<Engine>,
    /// The thread that took the engine last.
    holder: usize,
    jobs: VecDeque<Job>,
    /// The number of the last collective issued.
    issued: u64,
    worker: Option<JoinHandle<()>>,
    stopping: bool,
    ledger: Ledger,
}

impl Line {
    fn take_engine(&mut self) -> Option<Engine> {
        self.engine.take().inspect(|_| self.holder = this_thread())
    }

    /// A signal handler runs inside the wait of a call, which cannot end before the handler does.
    fn check_not_nested(&self) -> Result<()> {
        if self.engine.is_some() || self.holder != this_thread() {
            return Ok(());
        }
        let complaint = "a signal handler cannot wait for a collective while it interrupts another \
                         of the same group; set a flag there, and make the call afterwards";
        Err(Error::System(complaint.into()))
    }
}

/// Cheaper than `ThreadId`, and unique among live threads.
fn this_thread() -> usize {
    thread_local!(static ANCHOR: u8 = const { 0 });
    ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
}

pub(crate) struct Queue {
    pub(super) group: Arc<Membership>,
    line: Mutex<Line>,
    /// Signalled when the engine is put back and someone may want it.
    engine_free: Condvar,
}

impl Queue {
    pub(super) fn new(group: Arc<Membership>) -> Arc<Self> {
        let (holder, jobs, issued, worker, stopping, ledger) = Default::default();
        let line = Line {
            engine: Some(Engine::default()),
            holder,
            jobs,
            issued,
            worker,
            stopping,
            ledger,
        };
        Arc::new(Self { group, line: Mutex::new(line), engine_free: Condvar::new() })
    }

    /// The group's first step, before anyone else can reach the queue.
    pub(super) fn convene(&self, interrupt: Interrupt<'_>) -> Result<()> {
        let mut line = self.line.lock();
        let mut watcher = Watcher::new(&self.group, "set-up", Some(0), None, interrupt);
        let outcome = line.engine.get_or_insert_default().convene(&self.group, &mut watcher);
        outcome.map_err(|error| self.group.fail(error))
    }

    /// Runs `call` here, unless another is ahead of it.
    #[inline]
    pub(super) fn run_now(&self, call: &Call, patience: Patience<'_>) -> Option<Result<()>> {
        let (mut engine, seq) = {
            let mut line = self.line.lock();
            if let nested @ Err(_) = line.check_not_nested() {
                return Some(nested);
            }
            let engine = if line.jobs.is_empty() { line.take_engine()? } else { return None };
            line.issued += 1;
            let seq = line.issued;
            line.ledger.begin(Record::of(call, Some(seq)));
            (engine, seq)
        };
        let outcome = self.execute(&mut engine, call, seq, None, patience);
        self.put_back(engine, outcome.is_ok());
        Some(outcome)
    }

    pub(super) fn start(
        self: &Arc<Self>,
        calls: Vec<Arc<Call>>,
        timeout: Option<Duration>,
    ) -> Result<Pending> {
        let ticket = Arc::new(Ticket::default());
        let mut line = self.line.lock();
        // Under the lock, so that no job slips in behind `stop`.
        self.group.check()?;
        if line.worker.is_none() {
            let (queue, thread) =
                (self.clone(), std::thread::Builder::new().name("ringlet-worker".into()));
            let worker = thread.spawn(move || queue.work());
            line.worker =
                Some(worker.map_err(|cause| Error::system("start a worker thread", cause))?);
        }
        let seq = line.issued + 1;
        line.issued += calls.len() as u64;
        let pending = Pending::of_collective(
            self.clone(),
            ticket.clone(),
            calls.first().map(|c| c.op_type()),
            seq,
        );
        line.jobs.push_back(Job { calls, seq, timeout, ticket });
        if line.engine.is_some() {
            self.engine_free.notify_all();
        }
        Ok(pending)
    }

    fn work(&self) {
        let mut line = self.line.lock();
        while !(line.stopping && line.jobs.is_empty()) {
            if self.run_next(&mut line, UNINTERRUPTED).is_none() {
                self.engine_free.wait(&mut line);
            }
        }
    }

    /// Runs jobs on this thread up to the one with `ticket`, for as long as the engine is free.
    /// That spares two thread switches where a call is awaited as soon as it is made.
    pub(super) fn help_until(&self, ticket: &Ticket, interrupt: Interrupt<'_>) -> Result<()> {
        let mut line = self.line.lock();
        line.check_not_nested()?;
        while ticket.work.state() == State::Queued {
            match self.run_next(&mut line, interrupt) {
                Some(Err(Error::Interrupted)) => return Err(Error::Interrupted),
                Some(_) => {}
                None => break,
            }
        }
        Ok(())
    }

    /// `None` if there is no job, or the engine is taken.
    fn run_next(
        &self,
        line: &mut MutexGuard<'_, Line>,
        interrupt: Interrupt<'_>,
    ) -> Option<Result<()>> {
        let mut engine = if line.jobs.is_empty() { return None } else { line.take_engine()? };
        let Job { calls, seq, timeout, ticket } = line.jobs.pop_front()?;
        ticket.work.start();
        Some(MutexGuard::unlocked(line, || {
            let outcome = calls.into_iter().zip(seq..).try_for_each(|(call, seq)| {
                self.line.lock().ledger.begin(Record::of(&call, Some(seq)));
                let patience = Patience { timeout, interrupt };
                self.execute(&mut engine, &call, seq, Some(&ticket), patience)
            });
            self.put_back(engine, outcome.is_ok());
            // Others may wait for this work, and it is not they who were interrupted.
            ticket
                .work
                .finish(outcome.clone().map_err(|error| self.group.check().err().unwrap_or(error)));
            outcome
        }))
    }

    #[inline]
    fn execute(
        &self,
        engine: &mut Engine,
        call: &Call,
        seq: u64,
        ticket: Option<&Ticket>,
        patience: Patience<'_>,
    ) -> Result<()> {
        let group = &*self.group;
        group.check()?;
        group.desk.enter(call.op_type(), seq);
        let mut watcher = Watcher::new(
            group,
            call.op_type().name(),
            Some(seq),
            patience.timeout,
            patience.interrupt,
        );
        let outcome =
            catch_unwind(AssertUnwindSafe(|| engine.run(group, call, ticket, &mut watcher)));
        match outcome.unwrap_or_else(|_| Err(Error::bug())) {
            Ok(()) => {
                group.desk.finish(seq);
                Ok(())
            }
            Err(error) => Err(group.fail(error)),
        }
    }

    fn put_back(&self, engine: Engine, succeeded: bool) {
        let mut line = self.line.lock();
        line.engine = Some(engine);
        line.ledger.end(succeeded);
        if !line.jobs.is_empty() || line.stopping {
            self.engine_free.notify_all();
        }
    }

    /// 0 once no collective is pending; until then, a number that changes as they make progress.
    pub(super) fn backlog(&self) -> usize {
        let line = self.line.lock();
        let is_idle =
            line.jobs.is_empty() && (line.engine.is_some() || line.check_not_nested().is_err());
        let steps = self.group.desk.finished() + self.group.resumptions.load(Relaxed);
        if is_idle { 0 } else { 1 + steps as usize }
    }

    /// A copy of the ledger, and the calls that wait for their turn.
    pub(super) fn books(&self) -> (Ledger, Vec<Record>) {
        let line = self.line.lock();
        let calls = line.jobs.iter().flat_map(|job| job.calls.iter().zip(job.seq..));
        (line.ledger.clone(), calls.map(|(call, seq)| Record::of(call, Some(seq))).collect())
    }

    /// Ends the worker and frees the transport. The group is shut, so every call ends within a tick.
    pub(super) fn stop(&self) {
        let mut line = self.line.lock();
        line.stopping = true;
        for job in std::mem::take(&mut line.jobs) {
            job.ticket.work.finish(self.group.check());
        }
        self.engine_free.notify_all();
        if let Some(worker) = line.worker.take() {
            let _ = MutexGuard::unlocked(&mut line, || worker.join());
        }
        if line.check_not_nested().is_ok() {
            let is_taken = |line: &mut Line| line.engine.is_none();
            self.engine_free.wait_while_for(&mut line, is_taken, Duration::from_secs(1));
        }
        line.engine = line.engine.take().map(|_| Engine::default());
    }
}

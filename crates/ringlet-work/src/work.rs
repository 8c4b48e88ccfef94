//! The life of one operation: queued, running, and then one final state, entered once.

use std::sync::PoisonError;
#[cfg(not(loom))]
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

#[cfg(loom)]
use loom::sync::{Condvar, Mutex, MutexGuard};

use crate::{Deadline, Error, Interrupt, Result, Stamp, Waiter};

/// Where an operation stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum State {
    /// Waiting for its turn.
    Queued,
    /// An engine has it.
    Running,
    /// Final: its outputs are complete.
    Succeeded,
    /// Final: it met a fault.
    Failed(Error),
    /// Final: its group was given up.
    Aborted(Error),
}

impl State {
    fn outcome(&self) -> Option<Result<()>> {
        match self {
            Self::Queued | Self::Running => None,
            Self::Succeeded => Some(Ok(())),
            Self::Failed(error) | Self::Aborted(error) => Some(Err(error.clone())),
        }
    }
}

type Callback = Box<dyn FnOnce() + Send>;

struct Inner {
    state: State,
    callbacks: Vec<Callback>,
    /// Counted, because waking nobody still costs a system call.
    sleepers: usize,
    started: Option<Stamp>,
    finished: Option<Stamp>,
}

/// One operation's state, shared by the engine that runs it and whoever waits for it.
pub struct Work {
    inner: Mutex<Inner>,
    finished: Condvar,
}

impl Default for Work {
    fn default() -> Self {
        let (callbacks, sleepers, started, finished) = Default::default();
        let inner = Inner { state: State::Queued, callbacks, sleepers, started, finished };
        Self { inner: Mutex::new(inner), finished: Condvar::new() }
    }
}

impl Work {
    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The state now.
    pub fn state(&self) -> State {
        self.lock().state.clone()
    }

    /// How the operation ended, if it has.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.lock().state.outcome()
    }

    /// When it was started, if it had to be, and when it ended and whether well.
    pub fn history(&self) -> (Option<Stamp>, Option<(Stamp, bool)>) {
        let inner = self.lock();
        (inner.started, inner.finished.map(|at| (at, inner.state == State::Succeeded)))
    }

    /// Moves from queued to running. Only the one caller that gets `true` may touch the buffers.
    pub fn start(&self) -> bool {
        let mut inner = self.lock();
        let queued = inner.state == State::Queued;
        if queued {
            (inner.state, inner.started) = (State::Running, Some(Stamp::now()));
        }
        queued
    }

    /// Enters a final state and runs the callbacks, unless one was entered already.
    pub fn finish(&self, outcome: Result<()>) -> bool {
        let mut inner = self.lock();
        if !matches!(inner.state, State::Queued | State::Running) {
            return false;
        }
        inner.state = match outcome {
            Ok(()) => State::Succeeded,
            Err(error @ Error::Aborted { .. }) => State::Aborted(error),
            Err(error) => State::Failed(error),
        };
        inner.finished = Some(Stamp::now());
        let callbacks = std::mem::take(&mut inner.callbacks);
        let sleepers = inner.sleepers;
        drop(inner);
        if sleepers > 0 {
            self.finished.notify_all();
        }
        callbacks.into_iter().for_each(|callback| callback());
        true
    }

    /// Runs `callback` once the operation has ended: now, or on the thread that ends it. It
    /// holds up an engine, so it must only hand the news on.
    pub fn on_finish(&self, callback: impl FnOnce() + Send + 'static) {
        let mut inner = self.lock();
        if matches!(inner.state, State::Queued | State::Running) {
            inner.callbacks.push(Box::new(callback));
        } else {
            drop(inner);
            callback();
        }
    }

    /// Sleeps until the operation ends, for at most `max_sleep`. It may return early.
    pub fn wait_for(&self, max_sleep: Duration) -> Option<Result<()>> {
        let mut inner = self.lock();
        if let Some(outcome) = inner.state.outcome() {
            return Some(outcome);
        }
        inner.sleepers += 1;
        let (mut inner, _) =
            self.finished.wait_timeout(inner, max_sleep).unwrap_or_else(PoisonError::into_inner);
        inner.sleepers -= 1;
        inner.state.outcome()
    }

    /// Waits for the end. `None` means that the deadline came first; then, and after an
    /// interrupt, the operation itself goes on.
    pub fn wait(&self, deadline: Deadline, interrupt: Interrupt<'_>) -> Option<Result<()>> {
        let wait = || Waiter::new(interrupt).block(deadline, |max_sleep| self.wait_for(max_sleep));
        self.outcome().or_else(wait)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::UNINTERRUPTED;

    #[test]
    fn an_expired_or_interrupted_wait_leaves_the_work_alone() {
        let work = Work::default();
        let soon = || Deadline::after(Duration::from_millis(1));
        assert_eq!(work.wait(soon(), UNINTERRUPTED), None);
        assert_eq!(work.wait(soon(), &|| true), Some(Err(Error::Interrupted)));
        assert!(work.start() && work.finish(Ok(())));
        assert_eq!(work.wait(soon(), &|| true), Some(Ok(())));
    }
}

//! Shares one client among threads, and across a fork.
//!
//! Steps: a call takes the turn, and with it the newest idle link. A call that has to wait for
//!   other clients gives up the turn but keeps its link, so the next call may open another.
//! Cost: one link, plus one for each further thread that waits at the same time.
//! Safe: calls take effect in the order of their turns. Only the newest idle link can hold
//!   unconfirmed writes, the next turn gets that link, and a call gives up the turn early only
//!   once its link's writes are confirmed.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};

use ringlet_work::fork;

use super::deadline::{CallDeadline, WaitEnd};
use super::link::Link;

#[derive(Debug, Default)]
struct State {
    /// The newest is at the back.
    idle: VecDeque<Link>,
    taken: bool,
    queued: usize,
}

#[derive(Debug)]
pub(super) struct Pool {
    generation: u64,
    state: Mutex<State>,
    freed: Condvar,
    /// A forked child's own pool. The parent's may have been locked by a thread that is gone.
    heir: OnceLock<Box<Pool>>,
}

impl Pool {
    pub fn new(link: Option<Link>) -> Self {
        Self {
            generation: fork::generation(),
            state: Mutex::new(State { idle: link.into_iter().collect(), ..State::default() }),
            freed: Condvar::new(),
            heir: OnceLock::new(),
        }
    }

    /// Waits for the turn. It comes with a link, unless the caller has to open one.
    pub fn take_turn(
        &self,
        call_deadline: &mut CallDeadline,
    ) -> Result<(Turn<'_>, Option<Link>), WaitEnd> {
        if self.generation != fork::generation() {
            return self.heir.get_or_init(|| Box::new(Self::new(None))).take_turn(call_deadline);
        }
        let mut state = self.lock();
        while state.taken {
            // The check for interrupts runs the caller's code, so not under the lock.
            drop(state);
            let slice = call_deadline.slice(call_deadline.answer_by)?;
            state = self.lock();
            state.queued += 1;
            let waited = self.freed.wait_timeout_while(state, slice, |state| state.taken);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.queued -= 1;
        }
        state.taken = true;
        Ok((Turn { pool: self, held: true }, state.idle.pop_back()))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The right to send next.
pub(super) struct Turn<'a> {
    pool: &'a Pool,
    held: bool,
}

impl Turn<'_> {
    /// Lets other calls go ahead.
    pub fn give_up(&mut self) {
        if std::mem::take(&mut self.held) {
            let mut state = self.pool.lock();
            state.taken = false;
            if state.queued > 0 {
                self.pool.freed.notify_one();
            }
        }
    }

    /// Hands back a link that is in step.
    pub fn finish(self, link: Link) {
        let mut state = self.pool.lock();
        if self.held { state.idle.push_back(link) } else { state.idle.push_front(link) }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.give_up();
    }
}

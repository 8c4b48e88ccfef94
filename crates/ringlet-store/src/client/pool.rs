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

use ringlet_sys::fork;

use super::deadline::CallDeadline;
use super::link::Connection;
use crate::error::Result;

#[derive(Debug, Default)]
struct State {
    /// The newest is at the back.
    idle: VecDeque<Connection>,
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
    pub fn new(link: Option<Connection>) -> Self {
        Self {
            generation: fork::generation(),
            state: Mutex::new(State { idle: link.into_iter().collect(), ..State::default() }),
            freed: Condvar::new(),
            heir: OnceLock::new(),
        }
    }

    /// Waits for the turn. It comes with a link, unless the caller has to open one.
    pub fn take_turn(&self, deadline: &mut CallDeadline) -> Result<(Turn<'_>, Option<Connection>)> {
        let pool = self.own();
        let turn = deadline.waiter.block(deadline.server, |max_sleep| {
            let mut state = pool.lock();
            state.queued += 1;
            let waited = pool.freed.wait_timeout_while(state, max_sleep, |state| state.taken);
            let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.queued -= 1;
            let was_free = !std::mem::replace(&mut state.taken, true);
            was_free.then(|| Ok((Turn { pool, held: true }, state.idle.pop_back())))
        });
        deadline.or_silent(turn)
    }

    /// Closes the idle links whose writes are confirmed. Returns whether none is left.
    pub fn close_confirmed(&self) -> bool {
        let mut state = self.own().lock();
        state.idle.retain(|link| link.unconfirmed);
        state.idle.is_empty()
    }

    fn own(&self) -> &Self {
        if self.generation == fork::generation() {
            return self;
        }
        self.heir.get_or_init(|| Box::new(Self::new(None))).own()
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
    pub fn finish(self, link: Connection) {
        let mut state = self.pool.lock();
        if self.held { state.idle.push_back(link) } else { state.idle.push_front(link) }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.give_up();
    }
}

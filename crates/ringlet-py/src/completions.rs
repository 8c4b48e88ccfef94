//! The queue through which Python hears that operations have ended, and whose turn it is to act.
//!
//! Callbacks may start collectives, so they must run in one order on all ranks. The thread that
//! takes a token has the turn, and no other gets a token until that turn ends.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;
use ringlet_work::{Deadline, TICK};

use crate::logging;
use crate::setting::duration;

#[derive(Default)]
struct State {
    tokens: VecDeque<u64>,
    /// The token whose taker has the turn, and until when.
    turn: Option<(u64, Deadline)>,
}

/// Tokens of operations that have ended, in that order. Engines fill it without the GIL.
#[pyclass(frozen, module = "ringlet._core")]
#[derive(Clone, Default)]
pub(crate) struct Completions(Arc<(Mutex<State>, Condvar)>);

thread_local!(static TURN: Cell<Option<(Completions, u64)>> = const { Cell::new(None) });

/// Ends this thread's turn, if it has one.
pub(crate) fn end_turn() {
    let Ok(Some((completions, token))) = TURN.try_with(Cell::take) else { return };
    let (state, changed) = &*completions.0;
    let mut state = state.lock();
    state.turn.take_if(|(holder, _)| *holder == token);
    if !state.tokens.is_empty() {
        changed.notify_one();
    }
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    pub(crate) fn put(&self, token: u64) {
        let (state, changed) = &*self.0;
        state.lock().tokens.push_back(token);
        changed.notify_one();
    }

    /// The next token and, for at most `longest_turn`, the turn. `None` after a while with neither.
    fn take(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = duration)] longest_turn: Duration,
    ) -> Option<u64> {
        logging::flush(py);
        py.detach(|| {
            let (state, changed) = &*self.0;
            let mut state = state.lock();
            let is_stuck = |state: &mut State| state.tokens.is_empty() || state.turn.is_some();
            changed.wait_while_for(&mut state, is_stuck, 2 * TICK);
            if state.turn.is_some_and(|(_, deadline)| !deadline.expired()) {
                return None;
            }
            let token = state.tokens.pop_front()?;
            if let Some((_, deadline)) = state.turn.replace((token, Deadline::after(longest_turn)))
            {
                log::warn!(
                    "a future's callback has run for {:.0?}, so the next now runs beside it. If \
                     both start collectives, the ranks may pair them wrongly; move slow work out \
                     of callbacks",
                    deadline.allowed()
                );
            }
            TURN.set(Some((self.clone(), token)));
            Some(token)
        })
    }

    /// Ends this thread's turn, if it has one.
    #[staticmethod]
    fn end_turn() {
        end_turn();
    }
}

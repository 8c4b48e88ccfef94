//! The handle on an operation, and the queue through which Python hears that some have ended.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringlet_cpu::{Pending, WaitOptions};
use ringlet_work::TICK;

use crate::front::{Front, duration};
use crate::logging;

/// An operation of the CPU engine. Dropping this does not stop it.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Work {
    pub(crate) pending: Pending,
    pub(crate) front: Py<Front>,
}

#[pymethods]
impl Work {
    /// Waits for the end, and raises if it failed. An expired `timeout` ends only this wait.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        if self.pending.work().outcome() == Some(Ok(())) {
            return Ok(());
        }
        let timeout = timeout.map(duration).transpose()?;
        self.front.get().wait(py, |interrupt| self.pending.wait(WaitOptions { timeout, interrupt }))
    }

    /// Whether it has ended, well or not.
    fn is_done(&self, py: Python<'_>) -> bool {
        logging::flush(py);
        self.pending.work().outcome().is_some()
    }

    /// What it failed with, if it has.
    fn error(&self, py: Python<'_>) -> Option<Py<PyBaseException>> {
        let error = self.pending.work().outcome()?.err()?;
        Some(self.front.get().exception(py, &error).into_value(py))
    }

    /// The rank whose message a receive has matched.
    #[getter]
    fn source(&self) -> Option<usize> {
        self.pending.source()
    }

    /// Every rank's bytes, after a call that collects them.
    fn collected<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyBytes>> {
        self.pending
            .collected()
            .unwrap_or_default()
            .iter()
            .map(|part| PyBytes::new(py, part))
            .collect()
    }

    /// Breaks the group as Ctrl-C in `wait` would, unless the operation has ended.
    fn interrupt(&self, py: Python<'_>) {
        py.detach(|| self.pending.interrupt());
    }

    /// Puts `token` on `completions` when it ends.
    fn notify(&self, completions: &Completions, token: u64) {
        completions.expect(self.pending.work(), token);
    }
}

#[derive(Default)]
struct Tokens {
    queue: Mutex<VecDeque<u64>>,
    arrived: Condvar,
}

impl Tokens {
    fn push(&self, token: u64) {
        self.queue.lock().push_back(token);
        self.arrived.notify_one();
    }
}

/// Tokens of operations that have ended, in that order. Engines fill it without the GIL.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Completions(Arc<Tokens>);

impl Completions {
    pub(crate) fn expect(&self, work: &ringlet_work::Work, token: u64) {
        let tokens = self.0.clone();
        work.on_finish(move || tokens.push(token));
    }
}

#[pymethods]
impl Completions {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn put(&self, token: u64) {
        self.0.push(token);
    }

    /// The next token, or `None` after a while with none.
    fn take(&self, py: Python<'_>) -> Option<u64> {
        logging::flush(py);
        py.detach(|| {
            let mut queue = self.0.queue.lock();
            self.0.arrived.wait_while_for(&mut queue, |queue| queue.is_empty(), 2 * TICK);
            queue.pop_front()
        })
    }
}

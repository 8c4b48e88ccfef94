//! The handle on an operation.

use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use ringlet_cpu::WaitOptions;
use ringlet_sys::fork;

use crate::collected::Collected;
use crate::completions::Completions;
use crate::frontend::Frontend;
use crate::setting::duration;
use crate::{cuda, logging, release};

/// A call that was started with `async_op=True`. Leave its arrays alone until it has ended.
#[pyclass(frozen, dict, weakref, module = "ringlet")]
pub(crate) struct Work {
    pub(crate) work: ringlet_comm::Work,
    pub(crate) frontend: Py<Frontend>,
    /// See `Frontend::streams_of`.
    pub(crate) wait_streams: Option<Py<PyAny>>,
    /// If it is [`release::LARGE`], the generation of the process that made it. In a forked child
    /// it will never end.
    pub(crate) large_in: Option<u64>,
}

impl Drop for Work {
    fn drop(&mut self) {
        if self.large_in.is_some_and(|generation| generation == fork::generation()) {
            release::when_ended(&self.work);
        }
    }
}

#[pymethods]
impl Work {
    /// One that has ended.
    #[staticmethod]
    fn _ended(frontend: Py<Frontend>) -> Self {
        Self { work: ringlet_comm::Work::default(), frontend, wait_streams: None, large_in: None }
    }

    /// Wait for the end, and raise if the call failed. `timeout` ends only this wait.
    ///
    /// For CUDA arrays it is their streams that wait, and the host only if there is a `timeout`.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let streams = match (&self.wait_streams, self.work.gpu()) {
            (Some(wait_streams), Some(gpu)) => {
                cuda::streams(&wait_streams.bind(py).call1((gpu,))?)?
            }
            _ if self.work.has_succeeded() => return Ok(()),
            _ => Vec::new(),
        };
        let timeout = timeout.map(duration).transpose()?;
        let frontend = self.frontend.get();
        frontend.wait(py, |interrupt| self.work.wait(WaitOptions { timeout, interrupt }, &streams))
    }

    /// Whether the call has ended, well or not.
    fn is_completed(&self, py: Python<'_>) -> PyResult<bool> {
        self.ask(py, ringlet_comm::Work::is_done)
    }

    /// Wait for a receive, and return the rank that sent the message.
    pub(crate) fn source_rank(&self, py: Python<'_>) -> PyResult<usize> {
        self.wait(py, None)?;
        self.work.source().ok_or_else(|| PyValueError::new_err("only a receive has a source rank"))
    }

    /// What it failed with, if it has.
    fn _error(&self, py: Python<'_>) -> PyResult<Option<Py<PyBaseException>>> {
        let error = self.ask(py, ringlet_comm::Work::error)?;
        Ok(error.map(|error| self.frontend.get().exception(py, &error).into_value(py)))
    }

    /// If it has failed, whether that was a timeout. Unlike `_error`, this tells the program nothing.
    fn _timed_out(&self, py: Python<'_>) -> PyResult<Option<bool>> {
        let error = self.ask(py, ringlet_comm::Work::error)?;
        Ok(error.map(|error| matches!(error, ringlet_work::Error::PeerTimeout { .. })))
    }

    /// The GPU whose streams must wait for it, if any must.
    fn _gpu(&self) -> Option<i32> {
        self.work.gpu()
    }

    /// If the host need not wait for it, the handle of the stream that the caller will wait for.
    fn _stream_to_await(&self) -> Option<usize> {
        self.work.stream_to_await().map(ringlet_nccl::Stream::handle)
    }

    /// Whether its batch on the GPU is still open.
    fn _is_deferred(&self) -> bool {
        self.work.is_deferred()
    }

    /// See `ringlet_cpu::Pending::take_collected`.
    fn _take_collected(&self) -> Option<Vec<Collected>> {
        Some(self.work.take_collected()?.into_iter().map(Collected::from).collect())
    }

    /// Breaks the group as Ctrl-C in `wait` would, unless the call has ended.
    fn _interrupt(&self, py: Python<'_>) {
        py.detach(|| self.work.interrupt());
    }

    /// Puts `token` on `completions` when it ends.
    fn _notify(&self, completions: &Completions, token: u64) {
        let completions = completions.clone();
        self.work.on_finish(move || completions.put(token));
    }
}

impl Work {
    /// Only the CUDA driver can take long to answer.
    fn ask<T: Send>(&self, py: Python<'_>, ask: fn(&ringlet_comm::Work) -> T) -> PyResult<T> {
        if self.wait_streams.is_some() {
            return self.frontend.get().wait(py, |_| Ok(ask(&self.work)));
        }
        logging::flush(py);
        Ok(ask(&self.work))
    }
}

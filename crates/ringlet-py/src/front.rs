//! What differs between front ends, and the one way in which Python waits for an engine.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::{PyKeyboardInterrupt, PyTypeError, PyValueError};
use pyo3::prelude::*;
use ringlet_work::{Error, Interrupt};

use crate::logging;

/// A front end's exception classes, its last word on arrays that no protocol describes, and the
/// streams that its arrays are used on.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Front {
    /// `(class_name, message, ranks) -> Exception`.
    make_error: Py<PyAny>,
    /// `(array) -> View | None`. It may raise a better error than the protocol's.
    pub(crate) view_of: Option<Py<PyAny>>,
    /// `(gpu, stream, output, input) -> (streams, homes)`. The call runs on the first of the
    /// streams, after all of them. `homes(gpu)` gives those that its `wait()` is to order.
    pub(crate) streams_of: Option<Py<PyAny>>,
    /// See `ringlet_nccl::Launch`.
    pub(crate) stream_ordered_memory: bool,
}

#[pymethods]
impl Front {
    #[new]
    #[pyo3(signature = (make_error, view_of = None, streams_of = None, stream_ordered_memory = false))]
    fn new(
        make_error: Py<PyAny>,
        view_of: Option<Py<PyAny>>,
        streams_of: Option<Py<PyAny>>,
        stream_ordered_memory: bool,
    ) -> Self {
        Self { make_error, view_of, streams_of, stream_ordered_memory }
    }
}

impl Front {
    pub(crate) fn exception(&self, py: Python<'_>, error: &Error) -> PyErr {
        let class = match error {
            Error::Value(message) => return PyValueError::new_err(message.clone()),
            Error::Type(message) => return PyTypeError::new_err(message.clone()),
            Error::Interrupted => return PyKeyboardInterrupt::new_err(()),
            Error::Mismatch { .. } => "MismatchError",
            Error::PeerLost { .. } => "PeerLostError",
            Error::PeerTimeout { .. } => "PeerTimeoutError",
            Error::Aborted { .. } => "AbortedError",
            Error::System(_) => "Error",
        };
        let made = self.make_error.bind(py).call1((class, error.to_string(), error.ranks()));
        made.map_or_else(|failure| failure, PyErr::from_value)
    }

    /// Runs `wait` without the GIL. At each of its ticks, signal handlers run and log lines go
    /// out; an exception from a handler ends the wait, and is the one that is raised.
    pub(crate) fn wait<T: Send>(
        &self,
        py: Python<'_>,
        wait: impl FnOnce(Interrupt<'_>) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let raised = Mutex::new(None);
        let outcome = py.detach(|| {
            let interrupted = Cell::new(false);
            let interrupt = || {
                if !interrupted.get() {
                    let signal = Python::try_attach(|py| {
                        logging::flush(py);
                        py.check_signals().err()
                    });
                    interrupted
                        .set(signal.flatten().map(|error| *raised.lock() = Some(error)).is_some());
                }
                interrupted.get()
            };
            catch_unwind(AssertUnwindSafe(|| wait(&interrupt)))
                .unwrap_or_else(|_| Err(Error::bug()))
        });
        logging::flush(py);
        match raised.into_inner() {
            Some(signal) => Err(signal),
            None => outcome.map_err(|error| self.exception(py, &error)),
        }
    }
}

/// A timeout, as a `timedelta` or in seconds. One too long to count is as good as none.
pub(crate) fn duration(timeout: &Bound<'_, PyAny>) -> PyResult<Duration> {
    let seconds: f64 = match timeout.getattr_opt("total_seconds")? {
        Some(total_seconds) => total_seconds.call0()?.extract()?,
        None => timeout.extract()?,
    };
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(PyValueError::new_err(format!("`timeout` is {seconds} s, but must not be negative")))
}

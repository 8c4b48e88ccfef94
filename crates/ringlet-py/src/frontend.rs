//! What differs between front ends, and the one way in which Python waits for an engine.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::exceptions::{PyKeyboardInterrupt, PyTypeError, PyValueError};
use pyo3::prelude::*;
use ringlet_work::{Error, Interrupt};

use crate::{completions, logging};

/// A front end's exception classes, its last word on arrays that no protocol describes, and the
/// streams that its arrays are used on.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Frontend {
    /// `(class_name, message, ranks) -> Exception`.
    make_error: Py<PyAny>,
    /// `(array) -> View | None`. It may raise a better error than the protocol's.
    pub(crate) view_of: Option<Py<PyAny>>,
    /// `(gpu, stream, output, input) -> (streams, wait_streams)`. The call runs on the first of
    /// `streams`, after all of them. `wait_streams(gpu)` gives those that its `wait()` is to order.
    pub(crate) streams_of: Option<Py<PyAny>>,
    /// `(gpu, nbytes) -> (address, owner)`. See `ringlet_nccl::Launch::allocator`.
    pub(crate) allocate: Option<Py<PyAny>>,
}

#[pymethods]
impl Frontend {
    #[new]
    #[pyo3(signature = (make_error, view_of = None, streams_of = None, allocate = None))]
    fn new(
        make_error: Py<PyAny>,
        view_of: Option<Py<PyAny>>,
        streams_of: Option<Py<PyAny>>,
        allocate: Option<Py<PyAny>>,
    ) -> Self {
        Self { make_error, view_of, streams_of, allocate }
    }
}

impl Frontend {
    pub(crate) fn exception(&self, py: Python<'_>, error: &Error) -> PyErr {
        ringlet_nccl::acknowledge(error);
        let class = match error {
            Error::Value(message) => return PyValueError::new_err(message.clone()),
            Error::Type(message) => return PyTypeError::new_err(message.clone()),
            Error::Interrupted => return PyKeyboardInterrupt::new_err(()),
            Error::Mismatch { .. } => "MismatchError",
            Error::PeerLost { .. } => "PeerLostError",
            Error::PeerTimeout { .. } => "PeerTimeoutError",
            Error::Aborted { .. } => "AbortedError",
            Error::System(_) | Error::Failed { .. } => "Error",
        };
        let made = self.make_error.bind(py).call1((class, error.to_string(), error.ranks()));
        made.map_or_else(|failure| failure, PyErr::from_value)
    }

    /// [`wait`], with an error as this front end's exception.
    pub(crate) fn wait<T: Send>(
        &self,
        py: Python<'_>,
        body: impl FnOnce(Interrupt<'_>) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let outcome = wait(py, |interrupt| without_panic(|| body(interrupt)));
        outcome?.map_err(|error| self.exception(py, &error))
    }
}

#[inline]
pub(crate) fn without_panic<T>(body: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Error::bug()))
}

/// Runs `body` without the GIL. At each of its ticks, signal handlers run, log lines go out and a
/// callback that is waiting lets the next one run. An exception from a handler ends the wait, and
/// is the one that is raised.
#[inline]
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    body: impl FnOnce(Interrupt<'_>) -> T + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| {
        let raised = OnceCell::new();
        let check = |py: Python<'_>| {
            completions::end_turn();
            logging::flush(py);
            py.check_signals().map_err(|signal| raised.set(signal)).is_err()
        };
        let outcome = body(&|| raised.get().is_some() || Python::try_attach(check) == Some(true));
        raised.into_inner().map_or(Ok(outcome), Err)
    });
    logging::flush(py);
    outcome
}

//! Keys, values, timeouts and errors, between Python and the store.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::exceptions::{
    PyConnectionError, PyIndexError, PyOSError, PyRuntimeError, PyTimeoutError, PyTypeError,
    PyValueError,
};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyFloat, PyInt, PyList, PyString, PyType};
use ringlet_store::Error;

/// A key or a value, which stays readable without the GIL.
pub enum Text {
    Str(PyBackedStr),
    Bytes(PyBackedBytes),
}

impl Text {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Str(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl FromPyObject<'_, '_> for Text {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyString>() {
            return object.extract().map(Self::Str);
        }
        object.extract().map(Self::Bytes).map_err(|_| wrong_type("str or bytes", &object))
    }
}

/// Any iterable of keys or values.
pub struct Texts(Vec<Text>);

impl Texts {
    pub fn slices(&self) -> Vec<&[u8]> {
        self.0.iter().map(Text::bytes).collect()
    }
}

impl FromPyObject<'_, '_> for Texts {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyString>() {
            return Err(wrong_type("a list of str or bytes", &object));
        }
        let mut texts = Vec::with_capacity(object.cast::<PyList>().map_or(0, |list| list.len()));
        for item in object.try_iter()? {
            texts.push(item?.extract()?);
        }
        Ok(Self(texts))
    }
}

fn wrong_type(expected: &str, object: &Bound<'_, PyAny>) -> PyErr {
    match object.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("expected {expected}, not {name}")),
        Err(error) => error,
    }
}

/// A `timedelta`, or a number of seconds.
#[derive(Clone, Copy)]
pub struct Timeout(pub Duration);

impl Timeout {
    /// The stable ABI reads a `timedelta` field by field, which would slow every call. Calls
    /// nearly always pass an equal one, so the last is remembered.
    fn of_timedelta(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        static LAST: Mutex<Option<(Py<PyAny>, Timeout)>> = Mutex::new(None);
        let Ok(mut last) = LAST.try_lock() else { return object.extract().map(Self) };
        if let Some((timedelta, timeout)) = &*last
            && object.eq(timedelta)?
        {
            return Ok(*timeout);
        }
        let timeout = Self(object.extract()?);
        *last = Some((object.clone().unbind(), timeout));
        Ok(timeout)
    }
}

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if !object.is_instance_of::<PyFloat>() && !object.is_instance_of::<PyInt>() {
            return Self::of_timedelta(&object);
        }
        match object.extract::<f64>()? {
            seconds if seconds >= 0.0 => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            seconds => Err(PyValueError::new_err(format!("a timeout cannot be {seconds} seconds"))),
        }
    }
}

/// The classes to raise, so that the torch adapter can have torch's without catching ours.
#[derive(FromPyObject)]
pub struct Exceptions {
    timeout: Py<PyType>,
    network: Py<PyType>,
    refused: Py<PyType>,
    queue_empty: Py<PyType>,
}

impl Exceptions {
    pub fn built_in(py: Python<'_>) -> Self {
        Self {
            timeout: py.get_type::<PyTimeoutError>().unbind(),
            network: py.get_type::<PyConnectionError>().unbind(),
            refused: py.get_type::<PyRuntimeError>().unbind(),
            queue_empty: py.get_type::<PyIndexError>().unbind(),
        }
    }

    pub fn convert(&self, py: Python<'_>, error: &Error) -> PyErr {
        let message = error.to_string();
        let class = match error {
            Error::Listen { source, .. } => {
                return PyOSError::new_err((source.raw_os_error().unwrap_or(0), message));
            }
            Error::Setting { .. } => return PyValueError::new_err(message),
            Error::Silent { .. } | Error::Missing { .. } | Error::TooFew { .. } => &self.timeout,
            Error::Unreachable { .. }
            | Error::Lost { .. }
            | Error::Restarted { .. }
            | Error::Malformed { .. } => &self.network,
            Error::Denied { .. }
            | Error::Refused { .. }
            | Error::TooLarge { .. }
            | Error::Unpaired { .. }
            | Error::Interrupted => &self.refused,
            Error::QueueEmpty { .. } => &self.queue_empty,
        };
        PyErr::from_type(class.bind(py).clone(), message)
    }
}

pub fn port(number: i64) -> PyResult<u16> {
    let refuse = |_| PyValueError::new_err(format!("a port is from 0 to 65535, not {number}"));
    number.try_into().map_err(refuse)
}

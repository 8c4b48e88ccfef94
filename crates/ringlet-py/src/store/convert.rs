//! Keys, values and errors, between Python and the store.

use std::ops::Deref;

use pyo3::PyTypeInfo;
use pyo3::exceptions::{
    PyConnectionError, PyConnectionRefusedError, PyIndexError, PyRuntimeError, PyTimeoutError,
    PyTypeError, PyValueError,
};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyDict, PyList, PyString};
use ringlet_store::Error;
use ringlet_sys::host::label;

/// A key or a value, which stays readable without the GIL.
pub enum Text {
    Str(PyBackedStr),
    Bytes(PyBackedBytes),
}

impl Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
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
        self.0.iter().map(Text::deref).collect()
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

/// The built-in exception for `error`, or the class that `classes` has in its place.
pub fn exception(classes: &Bound<'_, PyDict>, host: &str, port: u16, error: &Error) -> PyErr {
    use Error::*;
    let built_in = match error {
        Silent(_) | Missing { .. } | TooFew { .. } => PyTimeoutError::type_object,
        Unreachable { .. } | Lost(_) | LostByTorch(_) | Restarted | Malformed(_) => {
            PyConnectionError::type_object
        }
        NoServer => PyConnectionRefusedError::type_object,
        Denied(_) | Tls(_) | Refused(_) | TooLarge { .. } | Unpaired { .. } | Interrupted => {
            PyRuntimeError::type_object
        }
        QueueEmpty(_) => PyIndexError::type_object,
    }(classes.py());
    let class = classes.get_item(&built_in).ok().flatten().and_then(|class| class.cast_into().ok());
    let message = format!("the store at {}: {error}", label(host, port));
    PyErr::from_type(class.unwrap_or(built_in), message)
}

pub fn port(number: i64) -> PyResult<u16> {
    let refuse = |_| PyValueError::new_err(format!("a port is from 0 to 65535, not {number}"));
    number.try_into().map_err(refuse)
}

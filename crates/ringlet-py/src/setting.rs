//! Python's way to the parsers of [`ringlet_work::setting`].

use std::sync::Mutex;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDelta, PyString};
use ringlet_work::setting::{self, Parsed};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(parse_bool, module)?)?;
    module.add_function(wrap_pyfunction!(parse_choice, module)?)?;
    module.add_function(wrap_pyfunction!(parse_list, module)?)?;
    module.add_function(wrap_pyfunction!(parse_size, module)?)?;
    module.add_function(wrap_pyfunction!(seconds, module)?)
}

/// The setting `name`, typed as `text`.
pub(crate) fn parse<T>(name: &str, text: &str, by: impl FnOnce(&str) -> Parsed<T>) -> PyResult<T> {
    setting::parse(name, text, by).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pyfunction]
fn parse_bool(name: &str, text: &str) -> PyResult<bool> {
    parse(name, text, setting::boolean)
}

#[pyfunction]
fn parse_choice(name: &str, text: &str, names: Vec<String>) -> PyResult<String> {
    Ok(names[parse(name, text, |text| setting::choice(text, &names))?].clone())
}

#[pyfunction]
fn parse_list(text: &str) -> Vec<&str> {
    setting::list(text)
}

#[pyfunction]
fn parse_size(name: &str, text: &str) -> PyResult<usize> {
    parse(name, text, setting::size)
}

/// A timeout in seconds. One too long to count is infinite.
#[pyfunction]
fn seconds(timeout: Timeout) -> f64 {
    if timeout.0 == Duration::MAX { f64::INFINITY } else { timeout.0.as_secs_f64() }
}

/// A `timedelta`, a number of seconds, or text such as `30s`.
#[derive(Clone, Copy)]
pub(crate) struct Timeout(pub(crate) Duration);

impl Timeout {
    /// The stable ABI reads a `timedelta` slowly. Calls nearly always pass an equal one, so the
    /// last is remembered.
    fn of_timedelta(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        static LAST: Mutex<Option<(Py<PyAny>, Timeout)>> = Mutex::new(None);
        let read = || object.call_method0("total_seconds")?.extract();
        let Ok(mut last) = LAST.try_lock() else { return read() };
        if let Some((timedelta, timeout)) = &*last
            && object.eq(timedelta)?
        {
            return Ok(*timeout);
        }
        Ok(last.insert((object.clone().unbind(), read()?)).1)
    }
}

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyString>() {
            return parse("`timeout`", object.extract()?, setting::duration).map(Self);
        }
        if object.is_instance_of::<PyDelta>() {
            return Self::of_timedelta(&object);
        }
        crate::front::duration(object.extract()?).map(Self)
    }
}

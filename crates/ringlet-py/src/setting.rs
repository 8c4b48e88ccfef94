//! Python's way to the parsers of [`ringlet_work::setting`].

use std::sync::Mutex;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDelta, PyString};
use ringlet_work::setting::{self, Parsed};

/// The setting `name`, typed as `text`.
fn parse<T>(name: &str, text: &str, by: impl FnOnce(&str) -> Parsed<T>) -> PyResult<T> {
    setting::parse(name, text, by).map_err(|error| PyValueError::new_err(error.to_string()))
}

#[pyfunction]
pub(crate) fn parse_bool(name: &str, text: &str) -> PyResult<bool> {
    parse(name, text, setting::boolean)
}

#[pyfunction]
pub(crate) fn parse_choice(name: &str, text: &str, names: Vec<String>) -> PyResult<String> {
    Ok(names[parse(name, text, |text| setting::choice(text, &names))?].clone())
}

#[pyfunction]
pub(crate) fn parse_list(text: &str) -> Vec<&str> {
    setting::list(text)
}

#[pyfunction]
pub(crate) fn parse_size(name: &str, text: &str) -> PyResult<usize> {
    parse(name, text, setting::size)
}

/// In seconds, the clock that timeouts run on. It stands while the process is stopped.
#[pyfunction]
pub(crate) fn clock() -> f64 {
    ringlet_work::clock::now().as_secs_f64()
}

/// A timeout in seconds. One too long to count is infinite.
#[pyfunction]
pub(crate) fn seconds(#[pyo3(from_py_with = duration)] timeout: Duration) -> f64 {
    if timeout == Duration::MAX { f64::INFINITY } else { timeout.as_secs_f64() }
}

/// A `timedelta`, a number of seconds, or text such as `30s`.
pub(crate) fn duration(timeout: &Bound<'_, PyAny>) -> PyResult<Duration> {
    if timeout.is_instance_of::<PyString>() {
        return parse("`timeout`", timeout.extract()?, setting::duration);
    }
    if timeout.is_instance_of::<PyDelta>() {
        return of_timedelta(timeout);
    }
    match timeout.extract::<f64>()? {
        seconds if seconds >= 0.0 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        seconds => Err(PyValueError::new_err(format!(
            "`timeout` is {seconds} s, but must not be negative"
        ))),
    }
}

/// The stable ABI reads a `timedelta` slowly. Calls nearly always pass an equal one, so the last
/// is remembered.
fn of_timedelta(timeout: &Bound<'_, PyAny>) -> PyResult<Duration> {
    static LAST: Mutex<Option<(Py<PyAny>, Duration)>> = Mutex::new(None);
    let read = || duration(&timeout.call_method0("total_seconds")?);
    let Ok(mut last) = LAST.try_lock() else { return read() };
    match &*last {
        Some((timedelta, duration)) if timeout.eq(timedelta)? => Ok(*duration),
        _ => Ok(last.insert((timeout.clone().unbind(), read()?)).1),
    }
}

//! Lets ranks meet through a Python object: any torch Store, or ringlet's own client.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringlet_cpu::KeyValueStore;
use ringlet_work::{Error, Result};

pub(crate) struct PyStore {
    store: Py<PyAny>,
    host: Option<String>,
    /// What the store raised last, to be the cause of the error that set-up ends with.
    raised: Mutex<Option<PyErr>>,
}

impl PyStore {
    pub(crate) fn new(store: Py<PyAny>, host: Option<String>) -> Self {
        Self { store, host, raised: Mutex::new(None) }
    }

    pub(crate) fn into_exception(self) -> Option<PyErr> {
        self.raised.into_inner()
    }

    fn with<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        Python::attach(|py| {
            call(self.store.bind(py)).map_err(|raised| {
                let cause = raised.value(py).to_string();
                *self.raised.lock() = Some(raised);
                let cause = cause.lines().next().unwrap_or_default();
                Error::system("meet the other ranks, since the store failed", cause)
            })
        })
    }
}

impl KeyValueStore for PyStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.with(|store| {
            store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop)
        })
    }

    fn try_get(&self, keys: &[String]) -> Result<Option<Vec<Vec<u8>>>> {
        self.with(|store| {
            if !store.call_method1("check", (keys,))?.is_truthy()? {
                return Ok(None);
            }
            store.call_method1("multi_get", (keys,))?.extract().map(Some)
        })
    }

    fn add(&self, key: &str, amount: i64) -> Result<i64> {
        self.with(|store| store.call_method1("add", (key, amount))?.extract())
    }

    fn delete(&self, key: &str) {
        // Not every store can delete, and a key that is left does no harm.
        Python::attach(|py| drop(self.store.call_method1(py, "delete_key", (key,))));
    }

    fn host(&self) -> Option<String> {
        self.host.clone()
    }
}

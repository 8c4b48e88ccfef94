//! `StoreClient`.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use ringlet_store::{CallDeadline, Client, Result, Token};

use super::convert::{self, Exceptions, Text, Texts, Timeout};

const DEFAULT_TIMEOUT: Timeout = Timeout(Duration::from_secs(300));

/// A client of ringlet's store or of torch's. The methods mean what `TCPStore`'s do, and each
/// takes a timeout that replaces the client's for that call.
///
/// It raises `TimeoutError`, `ConnectionError`, `RuntimeError` for a refusal and `IndexError`
/// for an empty queue, or else the classes that `exceptions` has as its attributes `timeout`,
/// `network`, `refused` and `queue_empty`.
#[pyclass(frozen, module = "ringlet._core")]
pub struct StoreClient {
    client: Client,
    exceptions: Arc<Exceptions>,
    timeout: Timeout,
    #[pyo3(get)]
    host: String,
    #[pyo3(get)]
    port: u16,
}

/// Runs `call` without the GIL. What a signal handler raises meanwhile ends it.
fn with_deadline<T: Send>(
    py: Python<'_>,
    Timeout(timeout): Timeout,
    exceptions: &Exceptions,
    call: impl FnOnce(&mut CallDeadline) -> Result<T> + Send,
) -> PyResult<T> {
    let mut raised = None;
    let outcome = py.detach(|| {
        let mut interrupted = || {
            raised = Python::try_attach(|py| py.check_signals().err()).flatten();
            raised.is_some()
        };
        call(&mut CallDeadline::new(timeout, &mut interrupted))
    });
    crate::logging::flush(py);
    outcome.map_err(|error| raised.unwrap_or_else(|| exceptions.convert(py, &error)))
}

impl StoreClient {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Timeout>,
        call: impl FnOnce(&Client, &mut CallDeadline) -> Result<T> + Send,
    ) -> PyResult<T> {
        let timeout = timeout.unwrap_or(self.timeout);
        with_deadline(py, timeout, &self.exceptions, |call_deadline| {
            call(&self.client, call_deadline)
        })
    }
}

#[pymethods]
impl StoreClient {
    #[new]
    #[pyo3(signature = (host, port, timeout=None, *, exceptions=None))]
    fn new(
        py: Python<'_>,
        host: String,
        port: i64,
        timeout: Option<Timeout>,
        exceptions: Option<Exceptions>,
    ) -> PyResult<Self> {
        let (port, timeout) = (convert::port(port)?, timeout.unwrap_or(DEFAULT_TIMEOUT));
        let exceptions = Arc::new(exceptions.unwrap_or_else(|| Exceptions::built_in(py)));
        let token = Token::from_env();
        let connect =
            |call_deadline: &mut CallDeadline| Client::connect(&host, port, token, call_deadline);
        let client = with_deadline(py, timeout, &exceptions, connect)?;
        Ok(Self { client, exceptions, timeout, host, port })
    }

    /// A client with its own connection, and `prefix` in front of its keys.
    #[pyo3(signature = (prefix="", timeout=None))]
    fn clone(&self, py: Python<'_>, prefix: &str, timeout: Option<Timeout>) -> PyResult<Self> {
        Ok(Self {
            client: self.call(py, timeout, |client, call_deadline| {
                client.duplicate(prefix.as_bytes(), call_deadline)
            })?,
            exceptions: self.exceptions.clone(),
            host: self.host.clone(),
            ..*self
        })
    }

    #[pyo3(signature = (keys, values, timeout=None))]
    fn multi_set(
        &self,
        py: Python<'_>,
        keys: Texts,
        values: Texts,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        let (keys, values) = (keys.slices(), values.slices());
        self.call(py, timeout, |client, call_deadline| {
            client.multi_set(&keys, &values, call_deadline)
        })
    }

    #[pyo3(signature = (timeout=None))]
    fn list_keys(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Vec<String>> {
        let keys = self.call(py, timeout, Client::list_keys)?;
        Ok(keys.iter().map(|key| String::from_utf8_lossy(key).into()).collect())
    }

    #[pyo3(signature = (key, value, timeout=None))]
    fn set(
        &self,
        py: Python<'_>,
        key: Text,
        value: Text,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.call(py, timeout, |client, call_deadline| {
            client.set(key.bytes(), value.bytes(), call_deadline)
        })
    }

    #[pyo3(signature = (key, value, timeout=None))]
    fn append(
        &self,
        py: Python<'_>,
        key: Text,
        value: Text,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.call(py, timeout, |client, call_deadline| {
            client.append(key.bytes(), value.bytes(), call_deadline)
        })
    }

    #[pyo3(signature = (key, timeout=None))]
    fn get(&self, py: Python<'_>, key: Text, timeout: Option<Timeout>) -> PyResult<Vec<u8>> {
        self.call(py, timeout, |client, call_deadline| client.get(key.bytes(), call_deadline))
    }

    #[pyo3(signature = (keys, timeout=None))]
    fn multi_get(
        &self,
        py: Python<'_>,
        keys: Texts,
        timeout: Option<Timeout>,
    ) -> PyResult<Vec<Vec<u8>>> {
        self.call(py, timeout, |client, call_deadline| {
            client.multi_get(&keys.slices(), call_deadline)
        })
    }

    #[pyo3(signature = (keys, timeout=None))]
    fn wait(&self, py: Python<'_>, keys: Texts, timeout: Option<Timeout>) -> PyResult<()> {
        self.call(py, timeout, |client, call_deadline| client.wait(&keys.slices(), call_deadline))
    }

    #[pyo3(signature = (keys, timeout=None))]
    fn check(&self, py: Python<'_>, keys: Texts, timeout: Option<Timeout>) -> PyResult<bool> {
        self.call(py, timeout, |client, call_deadline| client.check(&keys.slices(), call_deadline))
    }

    #[pyo3(signature = (key, amount, timeout=None))]
    fn add(
        &self,
        py: Python<'_>,
        key: Text,
        amount: i64,
        timeout: Option<Timeout>,
    ) -> PyResult<i64> {
        self.call(py, timeout, |client, call_deadline| {
            client.add(key.bytes(), amount, call_deadline)
        })
    }

    #[pyo3(signature = (key, expected, desired, timeout=None))]
    fn compare_set(
        &self,
        py: Python<'_>,
        key: Text,
        expected: Text,
        desired: Text,
        timeout: Option<Timeout>,
    ) -> PyResult<Vec<u8>> {
        self.call(py, timeout, |client, call_deadline| {
            client.compare_set(key.bytes(), expected.bytes(), desired.bytes(), call_deadline)
        })
    }

    #[pyo3(signature = (key, timeout=None))]
    fn delete_key(&self, py: Python<'_>, key: Text, timeout: Option<Timeout>) -> PyResult<bool> {
        self.call(py, timeout, |client, call_deadline| client.delete(key.bytes(), call_deadline))
    }

    #[pyo3(signature = (timeout=None))]
    fn num_keys(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<usize> {
        self.call(py, timeout, Client::num_keys)
    }

    #[pyo3(signature = (key, value, timeout=None))]
    fn queue_push(
        &self,
        py: Python<'_>,
        key: Text,
        value: Text,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.call(py, timeout, |client, call_deadline| {
            client.queue_push(key.bytes(), value.bytes(), call_deadline)
        })
    }

    #[pyo3(signature = (key, block=true, timeout=None))]
    fn queue_pop(
        &self,
        py: Python<'_>,
        key: Text,
        block: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<Vec<u8>> {
        self.call(py, timeout, |client, call_deadline| {
            client.queue_pop(key.bytes(), block, call_deadline)
        })
    }

    #[pyo3(signature = (key, timeout=None))]
    fn queue_len(&self, py: Python<'_>, key: Text, timeout: Option<Timeout>) -> PyResult<usize> {
        self.call(py, timeout, |client, call_deadline| client.queue_len(key.bytes(), call_deadline))
    }

    #[pyo3(signature = (key, world_size, timeout=None))]
    fn barrier(
        &self,
        py: Python<'_>,
        key: Text,
        world_size: i64,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.call(py, timeout, |client, call_deadline| {
            client.barrier(key.bytes(), world_size, call_deadline)
        })
    }

    /// Counts this rank as started.
    #[pyo3(signature = (timeout=None))]
    fn report_in(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<()> {
        self.call(py, timeout, Client::report_in)
    }

    /// Counts this rank as started, and waits for the others.
    #[pyo3(signature = (world_size, timeout=None))]
    fn await_ranks(
        &self,
        py: Python<'_>,
        world_size: i64,
        timeout: Option<Timeout>,
    ) -> PyResult<()> {
        self.call(py, timeout, |client, call_deadline| {
            client.await_ranks(world_size, call_deadline)
        })
    }
}

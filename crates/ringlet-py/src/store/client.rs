//! `StoreClient`.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringlet_store::{
    Call, CallDeadline, Client, Credentials, Error, Result, token_from_env, token_of,
};
use ringlet_work::UNINTERRUPTED;

use super::convert::{self, Text, Texts, exception};
use super::tls::{self, StoreTls};
use crate::frontend::wait;
use crate::setting::duration;

type Timeout<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A client of ringlet's store or of torch's. The methods mean what `TCPStore`'s do, and each
/// takes a timeout that replaces the client's for that call.
///
/// It raises `TimeoutError`, `ConnectionError`, `RuntimeError` for a refusal and `IndexError`
/// for an empty queue, or else the classes to which `exceptions` maps these. Without `retry`, a
/// server that is not there is a `ConnectionRefusedError` at once. Without `tls` or a `token`,
/// torch's TLS variables apply.
#[pyclass(frozen, module = "ringlet._core")]
pub struct StoreClient {
    client: Client,
    exceptions: Py<PyDict>,
    timeout: Duration,
    #[pyo3(get)]
    host: String,
    #[pyo3(get)]
    port: u16,
}

impl StoreClient {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Timeout,
        call: impl FnOnce(Call) -> Result<T> + Send,
    ) -> PyResult<T> {
        let timeout = timeout.map_or(Ok(self.timeout), duration)?;
        wait(py, |interrupt| call(self.client.call(CallDeadline::new(timeout, interrupt))))?
            .map_err(|error| exception(self.exceptions.bind(py), &self.host, self.port, &error))
    }
}

/// Adds to the methods that are written out one for each row: the [`Call`] method of that name,
/// with the arguments as they are after the `=`, and a last, optional timeout.
macro_rules! methods {
    ({ $($own:tt)* } $($name:ident($($arg:ident: $type:ty = $passed:expr),*) -> $result:ty;)*) => {
        #[pymethods]
        impl StoreClient {
            $($own)*
            $(#[pyo3(signature = ($($arg,)* timeout=None))]
            fn $name(&self, py: Python<'_>, $($arg: $type,)* timeout: Timeout) -> PyResult<$result> {
                self.call(py, timeout, |call| call.$name($($passed),*))
            })*
        }
    };
}

methods! {
    {
        #[new]
        #[pyo3(signature = (host, port, timeout, *, exceptions=None, token=None, tls=None, retry=true))]
        #[allow(clippy::too_many_arguments, reason = "Python passes them by name")]
        fn new(
            py: Python<'_>,
            host: String,
            port: i64,
            #[pyo3(from_py_with = duration)] timeout: Duration,
            exceptions: Option<Py<PyDict>>,
            token: Option<&[u8]>,
            tls: Option<&StoreTls>,
            retry: bool,
        ) -> PyResult<Self> {
            let (port, tls) = (convert::port(port)?, tls::choose(tls, token)?);
            let credentials = Credentials { token: token.map(token_of).or_else(token_from_env), tls };
            let exceptions = exceptions.unwrap_or_else(|| PyDict::new(py).unbind());
            let connect = if retry { Client::connect } else { Client::connect_once };
            let connect = |deadline: CallDeadline| connect(&host, port, credentials, deadline);
            let client = wait(py, |interrupt| connect(CallDeadline::new(timeout, interrupt)))?
                .map_err(|error| exception(exceptions.bind(py), &host, port, &error))?;
            Ok(Self { client, exceptions, timeout, host, port })
        }

        /// A client with its own connection, and `prefix` in front of its keys.
        #[pyo3(signature = (prefix, timeout=None))]
        fn clone(&self, py: Python<'_>, prefix: &str, timeout: Timeout) -> PyResult<Self> {
            let client = self.call(py, timeout, |call| call.duplicate(prefix.as_bytes()))?;
            let (exceptions, host) = (self.exceptions.clone_ref(py), self.host.clone());
            Ok(Self { client, exceptions, host, ..*self })
        }

        /// Closes the idle connections. It is for finalizers, so it neither raises nor waits long.
        fn disconnect(&self, py: Python<'_>) {
            let deadline = || CallDeadline::new(Duration::ZERO, UNINTERRUPTED);
            let outcome = py.detach(|| self.client.call(deadline()).disconnect());
            if let Err(refusal @ Error::Refused(_)) = outcome {
                log::warn!("the store on port {}: {refusal}", self.port);
            }
        }
    }
    set(key: Text = &key, value: Text = &value) -> ();
    multi_set(keys: Texts = &keys.slices(), values: Texts = &values.slices()) -> ();
    append(key: Text = &key, value: Text = &value) -> ();
    get(key: Text = &key) -> Vec<u8>;
    multi_get(keys: Texts = &keys.slices()) -> Vec<Vec<u8>>;
    wait(keys: Texts = &keys.slices()) -> ();
    check(keys: Texts = &keys.slices()) -> bool;
    add(key: Text = &key, amount: i64 = amount) -> i64;
    compare_set(key: Text = &key, expected: Text = &expected, desired: Text = &desired) -> Vec<u8>;
    delete_key(key: Text = &key) -> bool;
    num_keys() -> usize;
    list_keys() -> Vec<String>;
    queue_push(key: Text = &key, value: Text = &value) -> ();
    queue_pop(key: Text = &key, block: bool = block) -> Vec<u8>;
    queue_len(key: Text = &key) -> usize;
    barrier(key: Text = &key, world_size: i64 = world_size) -> ();
    report_in() -> ();
    await_ranks(world_size: i64 = world_size) -> ();
}

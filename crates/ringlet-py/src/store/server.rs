//! `StoreServer`.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use ringlet_store::{Listeners, Server, ServerOptions, token_of};
use ringlet_sys::host::label;

use super::convert;
use super::tls::{self, StoreTls};
use crate::facts::local_error;

/// Serves a store from a thread of its own, until it is closed or collected.
///
/// `listener` is a bound `socket.socket` to take over. With a `token`, or `require_token` false,
/// `RINGLET_STORE_TOKEN` is ignored. Without `tls` or a `token`, torch's TLS variables apply.
/// A failure to listen is an `OSError` with its `errno`.
#[pyclass(frozen, weakref, module = "ringlet._core")]
pub struct StoreServer {
    /// Locked only under the GIL, so never across a fork.
    server: Mutex<Option<Server>>,
    #[pyo3(get)]
    host: String,
    #[pyo3(get)]
    port: u16,
    #[pyo3(get)]
    requires_token: bool,
    #[pyo3(get)]
    tls: Py<StoreTls>,
}

#[pymethods]
impl StoreServer {
    #[new]
    #[pyo3(signature = (
        host, port, *, listener=None, max_bytes=None, require_token=true, token=None, tls=None
    ))]
    #[allow(clippy::too_many_arguments, reason = "Python passes them by name")]
    fn new(
        py: Python<'_>,
        host: String,
        port: i64,
        listener: Option<Bound<'_, PyAny>>,
        max_bytes: Option<&str>,
        require_token: bool,
        token: Option<&[u8]>,
        tls: Option<&StoreTls>,
    ) -> PyResult<Self> {
        let (port, tls) = (convert::port(port)?, tls::choose(tls, token)?);
        let mut options = ServerOptions::from_env(max_bytes, tls.clone()).map_err(local_error)?;
        let tls = Py::new(py, StoreTls(tls))?;
        options.token.take_if(|_| !require_token);
        options.token = token.map(token_of).or(options.token);
        let listeners = match listener {
            Some(socket) => Listeners::adopt(&host, detach(&socket)?),
            None => py.detach(|| Listeners::bind(&host, port)),
        };
        let requires_token = options.token.is_some();
        let server = listeners
            .and_then(|it| Server::start(it, options))
            .map_err(|error| cannot_serve(&label(&host, port), &error))?;
        crate::logging::flush(py);
        Ok(Self {
            host,
            port: server.port(),
            requires_token,
            tls,
            server: Mutex::new(Some(server)),
        })
    }

    /// False once it is closed or has failed, and in a forked child.
    #[getter]
    fn running(&self, py: Python<'_>) -> bool {
        // In a process that only serves, nothing else passes on the server's log.
        crate::logging::flush(py);
        self.server().as_ref().is_some_and(Server::is_running)
    }

    /// Closes every connection and frees the port.
    fn close(&self, py: Python<'_>) {
        let server = self.server().take();
        py.detach(|| drop(server));
        crate::logging::flush(py);
    }
}

impl StoreServer {
    fn server(&self) -> MutexGuard<'_, Option<Server>> {
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn cannot_serve(address: &str, error: &io::Error) -> PyErr {
    let remedy = match error.kind() {
        ErrorKind::AddrInUse => "choose another port, or 0 for any free one",
        ErrorKind::PermissionDenied => "choose a port above 1023",
        _ => "give an address of this host, or 0.0.0.0 for all of them",
    };
    let message = format!("cannot serve a store on {address}: {error}; {remedy}");
    PyOSError::new_err((error.raw_os_error().unwrap_or(0), message))
}

fn detach(socket: &Bound<'_, PyAny>) -> PyResult<OwnedFd> {
    let class = socket.py().import("socket")?.getattr("socket")?;
    // This raises for anything but an open socket.
    class.call_method1("getsockname", (socket,))?;
    let descriptor = class.call_method1("detach", (socket,))?.extract()?;
    // SAFETY: the descriptor is open, and `detach` has given up the socket object's ownership.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

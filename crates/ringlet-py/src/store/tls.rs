//! `StoreTls`.

use std::path::PathBuf;

use pyo3::prelude::*;
use ringlet_store::{Tls, TlsArguments};

use crate::facts::local_error;

/// What `TCPStore`'s `tls_*` arguments ask for, or its variables if none is given. It reads the
/// files once, raises `ValueError` for what cannot be used, and is false if TLS is off.
#[pyclass(frozen, eq, module = "ringlet._core")]
#[derive(PartialEq)]
pub struct StoreTls(pub Option<Tls>);

#[pymethods]
impl StoreTls {
    #[new]
    #[pyo3(signature = (tls_cert=None, tls_key=None, tls_ca=None, tls_psk=None, tls_psk_file=None))]
    fn new(
        tls_cert: Option<PathBuf>,
        tls_key: Option<PathBuf>,
        tls_ca: Option<PathBuf>,
        tls_psk: Option<PathBuf>,
        tls_psk_file: Option<PathBuf>,
    ) -> PyResult<Self> {
        let arguments = TlsArguments([tls_cert, tls_key, tls_ca, tls_psk, tls_psk_file]);
        Tls::load(arguments).map(Self).map_err(local_error)
    }

    fn __bool__(&self) -> bool {
        self.0.is_some()
    }
}

/// The TLS of a client or a server. The variables describe the job's store, so they say nothing
/// of a private one, which has a `token` of its own.
pub fn choose(given: Option<&StoreTls>, token: Option<&[u8]>) -> PyResult<Option<Tls>> {
    match (given, token) {
        (Some(StoreTls(tls)), _) => Ok(tls.clone()),
        (None, Some(_)) => Ok(None),
        (None, None) => Tls::load(TlsArguments::default()).map_err(local_error),
    }
}

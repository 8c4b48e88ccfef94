//! Bytes that the engine has allocated and received, lent to Python where they lie.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::shared::export;

/// One rank's bytes, writable by the buffer protocol.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct Collected {
    /// Reached only through `start`.
    bytes: Vec<u8>,
    start: AtomicPtr<u8>,
}

impl From<Vec<u8>> for Collected {
    fn from(mut bytes: Vec<u8>) -> Self {
        Self { start: bytes.as_mut_ptr().into(), bytes }
    }
}

#[pymethods]
impl Collected {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { bytes, start } = this.get();
        // SAFETY: Python passes the view. The vector is never resized or read, so its memory is
        // the views' for as long as this object lives.
        unsafe { export(this.as_any(), start.load(Relaxed), bytes.len(), view, flags) }
    }
}

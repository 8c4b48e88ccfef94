//! The memory behind `ringlet.empty`.
#![allow(unsafe_code)]

use std::ffi::c_int;

use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;
use ringlet_sys::heap::Block;

/// Bytes that the host's other ranks can map, offered by the buffer protocol.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct SharedBlock {
    block: Block,
    len: usize,
}

#[pymethods]
impl SharedBlock {
    #[new]
    fn new(len: usize) -> PyResult<Self> {
        let refusal = |cause| {
            PyMemoryError::new_err(format!(
                "ringlet.empty cannot allocate {len} bytes: {cause}; ask for less, or check \
                 `ulimit -v` and `ulimit -f`"
            ))
        };
        Ok(Self { block: Block::new(len).map_err(refusal)?, len })
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { block, len } = this.get();
        // SAFETY: Python passes the view, and this object holds the block.
        unsafe { export(this.as_any(), block.base(), *len, view, flags) }
    }
}

/// Offers `len` writable bytes by the buffer protocol.
///
/// # Safety
/// `view` is one that Python wants filled in, and the bytes at `start` last as long as `owner`.
pub(crate) unsafe fn export(
    owner: &Bound<'_, PyAny>,
    start: *mut u8,
    len: usize,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: the caller's promise. The view then holds `owner`.
    let status = unsafe {
        ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start.cast(), len as isize, 0, flags)
    };
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(owner.py())) }
}

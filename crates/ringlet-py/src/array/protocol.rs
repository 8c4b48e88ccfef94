//! Arrays by Python's buffer protocol.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::mem::MaybeUninit;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use ringlet_call::{Buffer, DType, Device, Geometry, Lazy};

use super::{Description, dimensions, opaque, records};

pub(super) fn is_offered_by(array: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive and the GIL is held.
    unsafe { ffi::PyObject_CheckBuffer(array.as_ptr()) != 0 }
}

/// The owner is a memoryview, which holds the export. A `Py_buffer` of our own would have to be
/// released under the GIL, which an engine's thread never takes.
pub(super) fn buffer(array: &Bound<'_, PyAny>) -> PyResult<Buffer> {
    let owner = PyMemoryView::from(array)?.into_any();
    let mut view = MaybeUninit::uninit();
    // SAFETY: the object is alive and the GIL is held. On success the view is filled in, with a
    // format, shape and strides as asked, and is read before it is released.
    unsafe {
        if ffi::PyObject_GetBuffer(owner.as_ptr(), view.as_mut_ptr(), ffi::PyBUF_RECORDS_RO) != 0 {
            return Err(PyErr::fetch(array.py()));
        }
        let found = describe(view.assume_init_ref(), &owner);
        let buffer = found.and_then(|found| found.into_buffer(&owner));
        ffi::PyBuffer_Release(view.as_mut_ptr());
        buffer
    }
}

/// # Safety
/// `view` is a live export of the memoryview `owner`.
unsafe fn describe<'a>(
    view: &'a ffi::Py_buffer,
    owner: &Bound<'_, PyAny>,
) -> PyResult<Description<'a>> {
    // SAFETY: in a live export the format is null or a C string, and the shape and the strides are
    // each null or `ndim` values.
    let (format, shape, strides) = unsafe {
        let format = if view.format.is_null() { c"B" } else { CStr::from_ptr(view.format) };
        (format, dimensions(view.shape.cast(), view.ndim), dimensions(view.strides, view.ndim))
    };
    let address = view.buf.expose_provenance();
    let is_record = format.to_bytes().starts_with(b"T{");
    Ok(Description {
        geometry: Geometry { address, shape, strides, unit: 1, lazy: Lazy::default() },
        dtype: dtype_of(format.to_bytes(), view.itemsize as usize)?,
        device: Device::Cpu,
        writable: view.readonly == 0
            && !(is_record && records::hide_fields(&owner.getattr("obj")?)?),
    })
}

fn dtype_of(format: &[u8], size: usize) -> PyResult<DType> {
    use DType::*;
    let code = match format {
        [b'@' | b'=' | b'<', code @ ..] => code,
        code => code,
    };
    Ok(match (code, size) {
        (b"f", 4) => F32,
        (b"d", 8) => F64,
        (b"e", 2) => F16,
        (b"Zf" | b"F", 8) => Complex64,
        (b"Zd" | b"D", 16) => Complex128,
        (b"?", 1) => Bool,
        ([b'b' | b'h' | b'i' | b'l' | b'q' | b'n'], 1 | 2 | 4 | 8) => {
            [I8, I16, I32, I64][size.ilog2() as usize]
        }
        ([b'B' | b'H' | b'I' | b'L' | b'Q' | b'N'], 1 | 2 | 4 | 8) => {
            [U8, U16, U32, U64][size.ilog2() as usize]
        }
        _ => {
            // A record's field names stand between colons, and are not codes.
            let parts = format.split(|&byte| byte == b':');
            let mut codes = parts.clone().step_by(2).flatten();
            if codes.clone().any(|&code| code == b'O') {
                let message = "it has an object dtype, whose pointers mean nothing to another \
                                 rank; convert it to numbers or pickle it";
                return Err(PyTypeError::new_err(message));
            }
            if codes.any(|code| matches!(code, b'>' | b'!')) {
                let message = "it has a foreign byte order; convert it with \
                                 `astype(dtype.newbyteorder('='))`";
                return Err(PyTypeError::new_err(message));
            }
            let codes = Vec::from_iter(parts.clone().step_by(2).map(plain));
            opaque((codes, Vec::from_iter(parts.skip(1).step_by(2))), size)
        }
    })
}

/// NumPy spells one type in several ways, by how the array at hand is aligned.
fn plain(codes: &[u8]) -> Vec<u8> {
    let spelled = |&code| match code {
        b'@' | b'=' | b'<' | b'^' => None,
        b'l' => Some(b'q'),
        b'L' => Some(b'Q'),
        code => Some(code),
    };
    codes.iter().filter_map(spelled).collect()
}

//! NumPy's arrays of numbers, read from the array object. Its buffer protocol spells out a format
//! at every export, which would be a fifth of a small call.
//!
//! The fields here are part of the ABI of NumPy 1 and 2, on which every extension of it relies.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyType;
use ringlet_call::{DType, Device, Geometry, Lazy};

use super::{Description, dimensions};

#[repr(C)]
struct Array {
    head: ffi::PyObject,
    data: *mut c_void,
    ndim: c_int,
    shape: *const usize,
    strides: *const isize,
    base: *mut ffi::PyObject,
    descriptor: *const Descriptor,
    flags: c_int,
}

#[repr(C)]
struct Descriptor {
    head: ffi::PyObject,
    scalar_type: *mut ffi::PyObject,
    kind: u8,
    code: u8,
    byte_order: u8,
    unused: u8,
    number: c_int,
}

const WRITEABLE: c_int = 0x400;

/// Whether `kind` is exactly `numpy.ndarray`, of a release whose layout is known.
pub(super) fn is_known(kind: &Bound<'_, PyType>) -> PyResult<bool> {
    if kind.fully_qualified_name()? != "numpy.ndarray" {
        return Ok(false);
    }
    let numpy = kind.py().import("numpy")?;
    let version: String = numpy.getattr("__version__")?.extract()?;
    Ok(numpy.getattr("ndarray")?.is(kind) && matches!(version.split('.').next(), Some("1" | "2")))
}

/// `None` for elements that are not plain numbers in this machine's byte order.
///
/// # Safety
/// The array's type [`is_known`], and the result is used before Python code runs again.
#[inline]
pub(super) unsafe fn describe<'a>(array: &'a Bound<'_, PyAny>) -> Option<Description<'a>> {
    // SAFETY: the caller's promise. An array always has a descriptor, and `ndim` extents and
    // strides.
    unsafe {
        let array = &*array.as_ptr().cast::<Array>();
        let geometry = Geometry {
            address: array.data.expose_provenance(),
            shape: dimensions(array.shape, array.ndim),
            strides: dimensions(array.strides, array.ndim),
            unit: 1,
            lazy: Lazy::default(),
        };
        let (dtype, writable) = (dtype_of(&*array.descriptor)?, array.flags & WRITEABLE != 0);
        Some(Description { geometry, dtype, device: Device::Cpu, writable })
    }
}

fn dtype_of(descriptor: &Descriptor) -> Option<DType> {
    use DType::*;
    if !matches!(descriptor.byte_order, b'=' | b'|') {
        return None;
    }
    Some(match descriptor.number {
        0 => Bool,
        1 => I8,
        2 => U8,
        3 => I16,
        4 => U16,
        5 => I32,
        6 => U32,
        7 | 9 => I64,
        8 | 10 => U64,
        11 => F32,
        12 => F64,
        14 => Complex64,
        15 => Complex128,
        23 => F16,
        _ => return None,
    })
}

//! Arrays by DLPack: through its C exchange table, which costs no Python call, or a capsule.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyTuple, PyType};
use pyo3::{ffi, intern};
use ringlet_call::{Buffer, DType, Device, Geometry, Lazy};

use super::{Description, Hold, dimensions, opaque};

const MAJOR_VERSION: u32 = 1;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const usize,
    /// In elements. Null means contiguous.
    strides: *const isize,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

const CUDA: i32 = 2;
const COMPLEX: u8 = 5;
const READ_ONLY: u64 = 1;
const COPIED: u64 = 2;

type Export = unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Versioned) -> c_int;
type CurrentStream = unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int;
type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Table {
    version: [u32; 2],
    previous: usize,
    allocate: usize,
    export: Option<Export>,
    import: usize,
    describe: Option<Describe>,
    current_stream: Option<CurrentStream>,
}

/// The address of a [`Versioned`] that was exported to us.
struct Exported(usize);

impl Drop for Exported {
    fn drop(&mut self) {
        let tensor = ptr::with_exposed_provenance_mut::<Versioned>(self.0);
        // SAFETY: we own the tensor, and every version has its deleter here.
        unsafe { (*tensor).deleter.map_or((), |delete| delete(tensor)) }
    }
}

impl Table {
    pub(super) fn of(kind: &Bound<'_, PyType>) -> PyResult<Option<Self>> {
        let capsule = kind.getattr_opt("__dlpack_c_exchange_api__")?;
        let Some(capsule) = capsule.and_then(|c| c.cast_into::<PyCapsule>().ok()) else {
            return Ok(None);
        };
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Self>().as_ptr();
        // SAFETY: a capsule of this name points to a table that lives as long as the process.
        // It begins with its version, and the rest is read only if that is ours.
        Ok(unsafe { ((*table).version[0] == MAJOR_VERSION).then(|| *table) })
    }

    /// Unlike an [`Exchange`], this allocates, and tells whether the array is read-only.
    pub(super) fn buffer(&self, array: &Bound<'_, PyAny>) -> PyResult<Buffer> {
        let (py, mut tensor) = (array.py(), ptr::null_mut());
        let export = self.export.ok_or_else(|| PyTypeError::new_err("it cannot be exported"))?;
        // SAFETY: `array` has the type that the table is for, and the GIL is held. On success the
        // tensor is ours, and has the table's version. The owner deletes it, under the GIL.
        unsafe {
            if export(array.as_ptr(), &mut tensor) != 0 || tensor.is_null() {
                return Err(PyErr::fetch(py));
            }
            let exported = Exported(tensor.expose_provenance());
            let owner = PyCapsule::new_with_value(py, exported, c"ringlet.exported")?;
            (*tensor).describe()?.into_buffer(&owner)
        }
    }

    /// The handle of the stream that the library works on now.
    pub(super) fn current_stream(&self, py: Python<'_>, gpu: i32) -> PyResult<Option<usize>> {
        let (Some(ask), mut stream) = (self.current_stream, ptr::null_mut()) else {
            return Ok(None);
        };
        // SAFETY: the GIL is held, and `stream` is a handle to write.
        match unsafe { ask(CUDA, gpu, &mut stream) } {
            0 => Ok(Some(stream.expose_provenance())),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

impl Versioned {
    /// # Safety
    /// See [`Tensor::describe`].
    unsafe fn describe(&self) -> PyResult<Description<'_>> {
        // SAFETY: the caller's promise.
        let description = unsafe { self.tensor.describe()? };
        Ok(Description { writable: self.flags & (READ_ONLY | COPIED) == 0, ..description })
    }
}

/// The table's quickest way, for torch's tensors. It has no flags, and none of them is read-only.
#[derive(Clone, Copy)]
pub(super) struct Exchange {
    describe: Describe,
}

impl Exchange {
    pub(super) fn of(kind: &Bound<'_, PyType>, table: &Table) -> PyResult<Option<Self>> {
        let is_tensor = kind.hasattr("is_neg")? && kind.hasattr("untyped_storage")?;
        Ok(table.describe.filter(|_| is_tensor).map(|describe| Self { describe }))
    }

    #[inline(always)]
    pub(super) fn buffer(self, array: &Bound<'_, PyAny>, hold: Hold) -> PyResult<Buffer> {
        let py = array.py();
        // DLPack tells what is stored, and a lazy view must be asked what that means.
        let is = |question| array.call_method0(question)?.is_truthy();
        let mut lazy = Lazy { negated: is(intern!(py, "is_neg"))?, conjugated: false };
        // The memory belongs to a storage, for which the tensor can be given another.
        let storage = || array.call_method0(intern!(py, "untyped_storage"));
        let mut owner = (hold == Hold::PastTheReturn).then(storage).transpose()?;
        let mut tensor = self.export(array)?;
        let is_enqueued = !matches!(tensor.device(), Ok(Device::Cpu));
        if is_enqueued {
            // A batch on a GPU finds its outputs only while they live.
            owner = Some(PyTuple::new(py, [array, &owner.map_or_else(storage, Ok)?])?.into_any());
        }
        if is_enqueued || tensor.code == COMPLEX {
            lazy.conjugated = tensor.code == COMPLEX && is(intern!(py, "is_conj"))?;
            tensor = self.export(array)?;
        }
        // SAFETY: no Python code has run since the export, and the owner keeps the memory alive.
        unsafe {
            let mut description = tensor.describe()?;
            description.geometry.lazy = lazy;
            description.into_buffer(owner.as_ref().unwrap_or(array))
        }
    }

    /// The tensor's shape and strides stay valid until Python code runs again.
    #[inline(always)]
    fn export(self, array: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: `array` has the type that the table is for, and the GIL is held. On success the
        // tensor is filled in.
        unsafe {
            match (self.describe)(array.as_ptr(), tensor.as_mut_ptr()) {
                0 => Ok(tensor.assume_init()),
                _ => Err(PyErr::fetch(array.py())),
            }
        }
    }
}

/// The capsule is the owner. It is never consumed, so it frees the tensor when it goes.
pub(super) fn import(array: &Bound<'_, PyAny>, unordered: bool) -> PyResult<Buffer> {
    let py = array.py();
    let keywords = [("max_version", (MAJOR_VERSION, 0))].into_py_dict(py)?;
    if unordered {
        keywords.set_item("stream", -1)?;
    }
    let capsule = match array.call_method("__dlpack__", (), Some(&keywords)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            keywords.del_item("max_version")?;
            array.call_method("__dlpack__", (), Some(&keywords))
        }
        capsule => capsule,
    };
    let capsule = capsule?.cast_into::<PyCapsule>()?;
    // SAFETY: a capsule's name says what it points to, which lives as long as the capsule. A
    // legacy one begins with its tensor; a versioned one is read on only if the version is ours.
    let description = unsafe {
        match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) if pointer.cast::<u32>().read() == MAJOR_VERSION => {
                pointer.cast::<Versioned>().as_ref().describe()?
            }
            _ => {
                capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref().describe()?
            }
        }
    };
    // SAFETY: the capsule keeps the memory alive until it is consumed, which it never is.
    unsafe { description.into_buffer(&capsule) }
}

impl Tensor {
    /// # Safety
    /// `shape`, and `strides` unless null, point to `ndim` values.
    #[inline(always)]
    unsafe fn describe(&self) -> PyResult<Description<'_>> {
        let dtype = self.dtype()?;
        // SAFETY: the caller's promise.
        let (shape, strides) =
            unsafe { (dimensions(self.shape, self.ndim), dimensions(self.strides, self.ndim)) };
        let address = self.data.expose_provenance().wrapping_add(self.byte_offset as usize);
        let geometry =
            Geometry { address, shape, strides, unit: dtype.size(), lazy: Lazy::default() };
        Ok(Description { geometry, dtype, device: self.device()?, writable: true })
    }

    fn device(&self) -> PyResult<Device> {
        match self.device_type {
            // Plain and pinned host memory.
            1 | 3 => Ok(Device::Cpu),
            // Device and managed memory.
            CUDA | 13 => Ok(Device::Cuda(self.device_id)),
            other => Err(PyValueError::new_err(format!(
                "its device (DLPack type {other}) has no backend; move it to the CPU or to CUDA"
            ))),
        }
    }

    fn dtype(&self) -> PyResult<DType> {
        use DType::*;
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        Ok(match (self.code, self.bits, self.lanes) {
            (0, 8, 1) => I8,
            (0, 16, 1) => I16,
            (0, 32, 1) => I32,
            (0, 64, 1) => I64,
            (1, 8, 1) => U8,
            (1, 16, 1) => U16,
            (1, 32, 1) => U32,
            (1, 64, 1) => U64,
            (2, 16, 1) => F16,
            (2, 32, 1) => F32,
            (2, 64, 1) => F64,
            (4, 16, 1) => BF16,
            (COMPLEX, 32, 1) => Complex32,
            (COMPLEX, 64, 1) => Complex64,
            (COMPLEX, 128, 1) => Complex128,
            (6, 8, 1) => Bool,
            (10, 8, 1) => F8E4M3,
            (11, 8, 1) => F8E4M3Fnuz,
            (12, 8, 1) => F8E5M2,
            (13, 8, 1) => F8E5M2Fnuz,
            (14, 8, 1) => F8E8M0,
            other if bits.is_multiple_of(8) => opaque(other, bits / 8),
            _ => return Err(PyTypeError::new_err("its elements are not whole bytes")),
        })
    }
}

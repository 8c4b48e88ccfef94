//! Turns a Python array into a [`Buffer`], without copying it.
#![allow(unsafe_code)]

mod dlpack;
mod ndarray;
mod protocol;
mod records;

use std::slice;
use std::sync::OnceLock;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyType;
use ringlet_call::{Buffer, DType, Device, Geometry, Lazy, Owner, stable_hash};

/// No memory is mapped this low. It is where a view of a freed storage points.
const LOWEST_ADDRESS: usize = 1 << 15;

/// How long a call needs its arrays.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hold {
    /// The caller waits for it, unless it is on a GPU.
    UntilTheReturn,
    /// The caller may go on, and assign to a tensor's `data`, which would free its memory.
    PastTheReturn,
}

/// What an exporter says of its array.
struct Description<'a> {
    geometry: Geometry<'a>,
    dtype: DType,
    device: Device,
    writable: bool,
}

impl Description<'_> {
    /// # Safety
    /// `owner` keeps the memory that is described alive.
    #[inline(always)]
    unsafe fn into_buffer(self, owner: &Bound<'_, PyAny>) -> PyResult<Buffer> {
        let Self { geometry, dtype, device, writable } = self;
        let Geometry { address, shape, strides, .. } = geometry;
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent));
        let is_whole = strides.is_empty() || strides.len() == shape.len();
        if !is_whole || bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
            return Err(PyValueError::new_err("its shape and strides describe no array"));
        }
        if address < LOWEST_ADDRESS && bytes != Some(0) {
            return Err(PyValueError::new_err("it has no memory behind it; allocate its storage"));
        }
        // Dropping this needs no GIL: PyO3 defers it until a thread has one.
        let owner = Owner::new(owner.clone().unbind());
        // SAFETY: the caller's promise. As with any backend, it is the user's part to leave the
        // array alone until the call has ended.
        Ok(unsafe { Buffer::new(geometry, dtype, device, writable, owner) })
    }
}

/// An exporter's extents or strides; none if it has left them out.
///
/// # Safety
/// `values` is null, or points to `ndim` values that last for `'a`.
#[inline]
unsafe fn dimensions<'a, T>(values: *const T, ndim: i32) -> &'a [T] {
    match usize::try_from(ndim) {
        // SAFETY: the caller's promise.
        Ok(ndim) if ndim > 0 && !values.is_null() => unsafe { slice::from_raw_parts(values, ndim) },
        _ => &[],
    }
}

/// A type with no kernels, told from others of its size by its name.
fn opaque(name: impl std::hash::Hash, size: usize) -> DType {
    DType::Opaque { size: size as u32, tag: stable_hash(name) as u16 }
}

/// An array that a front end describes itself, since no protocol does.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct View {
    owner: Py<PyAny>,
    address: usize,
    shape: Vec<usize>,
    /// In bytes. With none, the array is contiguous.
    strides: Vec<isize>,
    dtype: DType,
    device: Device,
    writable: bool,
}

#[pymethods]
impl View {
    #[new]
    #[pyo3(signature = (owner, *, address, dtype, itemsize, shape, strides, gpu = None, writable = true))]
    #[allow(clippy::too_many_arguments, reason = "they are keywords in Python")]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        dtype: &str,
        itemsize: usize,
        shape: Vec<usize>,
        strides: Vec<isize>,
        gpu: Option<i32>,
        writable: bool,
    ) -> Self {
        let dtype = DType::from_name(dtype).unwrap_or_else(|| opaque(dtype, itemsize));
        let device = gpu.map_or(Device::Cpu, Device::Cuda);
        Self { owner, address, shape, strides, dtype, device, writable }
    }
}

impl View {
    fn buffer(&self, py: Python<'_>) -> PyResult<Buffer> {
        let Self { address, ref shape, ref strides, dtype, device, writable, .. } = *self;
        let geometry = Geometry { address, shape, strides, unit: 1, lazy: Lazy::default() };
        // SAFETY: the front end that made the view vouches for its owner.
        unsafe {
            Description { geometry, dtype, device, writable }.into_buffer(self.owner.bind(py))
        }
    }
}

/// The quickest way to ask an array of some type about itself.
#[derive(Clone, Copy)]
enum Route {
    View,
    NumPy,
    Exchange(dlpack::Exchange),
    /// DLPack's table, for any other library that has one.
    Table,
    Protocol,
    /// `on_own_stream`: the front end knows the stream that the array is used on, so the export
    /// need not make the default stream wait for it.
    Capsule {
        on_own_stream: bool,
    },
}

/// The first types that were met. Reading it takes no lock.
static ROUTES: [OnceLock<(Py<PyType>, Route)>; 64] = [const { OnceLock::new() }; 64];

#[inline]
fn known_route(array: &Bound<'_, PyAny>) -> Option<Route> {
    let (kind, mut known) = (array.get_type_ptr().cast(), ROUTES.iter().map_while(OnceLock::get));
    known.find(|(known, _)| known.as_ptr() == kind).map(|&(_, route)| route)
}

#[cold]
fn find_route(array: &Bound<'_, PyAny>) -> PyResult<Route> {
    let kind = array.get_type();
    let route = if array.is_instance_of::<View>() {
        Route::View
    } else if ndarray::is_known(&kind)? {
        Route::NumPy
    } else if let Some(table) = dlpack::Table::of(&kind)? {
        dlpack::Exchange::of(&kind, &table)?.map_or(Route::Table, Route::Exchange)
    } else if protocol::is_offered_by(array) && !kind.hasattr("__cuda_array_interface__")? {
        Route::Protocol
    } else if kind.hasattr("__dlpack__")? {
        let is_cupy = |base: Bound<'_, PyAny>| base.getattr("__module__")?.eq("cupy");
        Route::Capsule {
            on_own_stream: kind.mro().iter().any(|base| is_cupy(base).unwrap_or(false)),
        }
    } else {
        let message = format!("a {} offers neither the buffer protocol nor DLPack", kind.name()?);
        return Err(PyTypeError::new_err(message));
    };
    if let Some(free) = ROUTES.iter().find(|entry| entry.get().is_none()) {
        let _ = free.set((kind.unbind(), route));
    }
    Ok(route)
}

/// The short way for a tensor or a NumPy array. `false` leaves it to [`buffer_of`].
#[inline(always)]
pub(crate) fn read_known_type(
    array: &Bound<'_, PyAny>,
    hold: Hold,
    keep: impl FnOnce(Buffer),
) -> bool {
    match known_route(array) {
        Some(Route::NumPy) => numpy_buffer(array).map(keep).is_some(),
        Some(Route::Exchange(exchange)) => exchange.buffer(array, hold).map(keep).is_ok(),
        _ => false,
    }
}

#[inline(always)]
fn numpy_buffer(array: &Bound<'_, PyAny>) -> Option<Buffer> {
    // SAFETY: the route shows the type, no Python code runs here, and an array keeps its memory in
    // place while there is a reference to it.
    unsafe { ndarray::describe(array)?.into_buffer(array).ok() }
}

/// The error says what is wrong with the array, for the caller to name it.
pub(crate) fn buffer_of(array: &Bound<'_, PyAny>, hold: Hold) -> PyResult<Buffer> {
    match known_route(array).map_or_else(|| find_route(array), Ok)? {
        Route::View => array.cast::<View>()?.get().buffer(array.py()),
        Route::NumPy => numpy_buffer(array).map_or_else(|| protocol::buffer(array), Ok),
        Route::Exchange(exchange) => exchange.buffer(array, hold),
        Route::Table => match dlpack::Table::of(&array.get_type())? {
            Some(table) => table.buffer(array),
            None => dlpack::import(array, false),
        },
        Route::Protocol => protocol::buffer(array),
        Route::Capsule { on_own_stream } => dlpack::import(array, on_own_stream),
    }
}

/// The handle of the stream that the array's library works on now, if DLPack's table tells.
#[pyfunction]
pub(crate) fn current_work_stream(array: &Bound<'_, PyAny>, gpu: i32) -> PyResult<Option<usize>> {
    dlpack::Table::of(&array.get_type())?.map_or(Ok(None), |it| it.current_stream(array.py(), gpu))
}

//! Turns a Python array into a [`Buffer`], without copying it.
#![allow(unsafe_code)]

mod dlpack;
mod protocol;

use parking_lot::Mutex;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyType;
use ringlet_call::{Buffer, DType, Device, Geometry, Lazy, Owner, fingerprint_of};
use smallvec::SmallVec;

/// No memory is mapped this low. It is where a view of a freed storage points.
const LOWEST_ADDRESS: usize = 1 << 15;

/// What an exporter says of its array.
#[derive(Clone)]
struct Description {
    address: usize,
    shape: SmallVec<[usize; 6]>,
    /// In bytes.
    strides: SmallVec<[isize; 6]>,
    dtype: DType,
    device: Device,
    writable: bool,
    lazy: Lazy,
}

impl Description {
    fn fill_in_contiguous_strides(&mut self) {
        let mut step = self.dtype.size() as isize;
        self.strides.resize(self.shape.len(), 0);
        for (stride, &extent) in self.strides.iter_mut().zip(&self.shape).rev() {
            *stride = step;
            step = step.wrapping_mul(extent as isize);
        }
    }

    /// # Safety
    /// `owner` keeps the memory that is described alive.
    unsafe fn into_buffer(self, owner: Owner) -> PyResult<Buffer> {
        let Self { address, shape, strides, dtype, device, writable, lazy } = self;
        let bytes = shape.iter().try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent));
        if shape.len() != strides.len() || bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
            return Err(PyValueError::new_err("its shape and strides describe no array"));
        }
        if address < LOWEST_ADDRESS && bytes != Some(0) {
            return Err(PyValueError::new_err("it has no memory behind it; allocate its storage"));
        }
        let geometry = Geometry { address, shape: &shape, strides: &strides, lazy };
        // SAFETY: the caller's promise. As with any backend, it is the user's part to leave the
        // array alone until the call has ended.
        Ok(unsafe { Buffer::new(geometry, dtype, device, writable, owner) })
    }
}

/// A type with no kernels, told from others of its size by its name.
fn opaque(name: impl std::hash::Hash, size: usize) -> DType {
    DType::Opaque { size: size as u32, tag: fingerprint_of(name) as u16 }
}

/// An array that a front end describes itself, since no protocol does.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct View {
    owner: Py<PyAny>,
    description: Description,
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
        let description = Description {
            address,
            shape: shape.into(),
            strides: strides.into(),
            dtype: DType::from_name(dtype).unwrap_or_else(|| opaque(dtype, itemsize)),
            device: gpu.map_or(Device::Cpu, Device::Cuda),
            writable,
            lazy: Lazy::default(),
        };
        Self { owner, description }
    }
}

/// The quickest way to ask an array of some type about itself.
#[derive(Clone, Copy)]
enum Route {
    View,
    Exchange(dlpack::Exchange),
    /// `pinned`: a reference to the array is enough to keep its memory in place.
    Protocol {
        pinned: bool,
    },
    /// `on_own_stream`: the front end knows the stream that the array is used on, so the export
    /// need not make the default stream wait for it.
    Capsule {
        on_own_stream: bool,
    },
}

fn route_for(array: &Bound<'_, PyAny>) -> PyResult<Route> {
    const MOST_TYPES: usize = 64;
    static ROUTES: Mutex<Vec<(Py<PyType>, Route)>> = Mutex::new(Vec::new());

    let kind = array.get_type();
    if let Some((_, route)) = ROUTES.lock().iter().find(|(known, _)| known.is(&kind)) {
        return Ok(*route);
    }
    let route = if array.is_instance_of::<View>() {
        Route::View
    } else if let Some(exchange) = dlpack::Exchange::of(&kind)? {
        Route::Exchange(exchange)
    } else if protocol::is_offered_by(array) && !kind.hasattr("__cuda_array_interface__")? {
        Route::Protocol { pinned: kind.fully_qualified_name()? == "numpy.ndarray" }
    } else if kind.hasattr("__dlpack__")? {
        let is_cupy = |base: Bound<'_, PyAny>| base.getattr("__module__")?.eq("cupy");
        Route::Capsule {
            on_own_stream: kind.mro().iter().any(|base| is_cupy(base).unwrap_or(false)),
        }
    } else {
        let complaint = format!("a {} offers neither the buffer protocol nor DLPack", kind.name()?);
        return Err(PyTypeError::new_err(complaint));
    };
    let mut routes = ROUTES.lock();
    if routes.len() < MOST_TYPES {
        routes.push((kind.unbind(), route));
    }
    Ok(route)
}

/// The error says what is wrong with the array, for the caller to name it.
pub(crate) fn buffer_of(array: &Bound<'_, PyAny>) -> PyResult<Buffer> {
    let (description, owner) = match route_for(array)? {
        Route::View => {
            let view = array.cast::<View>()?.get();
            (view.description.clone(), view.owner.clone_ref(array.py()))
        }
        Route::Exchange(exchange) => (exchange.describe(array)?, array.clone().unbind()),
        Route::Protocol { pinned } => protocol::describe(array, pinned)?,
        Route::Capsule { on_own_stream } => dlpack::import(array, on_own_stream)?,
    };
    // SAFETY: each route returns the object that keeps its memory alive. Dropping that needs no
    // GIL: PyO3 defers it until a thread has one.
    unsafe { description.into_buffer(Box::new(owner)) }
}

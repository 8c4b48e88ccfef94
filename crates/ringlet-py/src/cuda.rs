//! CUDA's libraries and streams, as the front ends name them.
#![allow(unsafe_code)]

use std::path::PathBuf;

use pyo3::prelude::*;
use ringlet_nccl::{Libraries, Stream};

use crate::frontend::Frontend;

/// The CUDA driver and NCCL.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct CudaLibraries(pub(crate) &'static Libraries);

#[pymethods]
impl CudaLibraries {
    #[new]
    pub(crate) fn new(py: Python<'_>, frontend: &Frontend) -> PyResult<Self> {
        let candidates = py.import("ringlet._cuda")?.call_method0("candidates")?;
        let [driver, nccl]: [Vec<PathBuf>; 2] = candidates.extract()?;
        // SAFETY: the package gives the names that NVIDIA gives these libraries.
        frontend.wait(py, |_| unsafe { Libraries::load(&driver, &nccl) }).map(Self)
    }

    /// The ordinal of this thread's GPU.
    fn current_gpu(&self) -> i32 {
        self.0.current_device()
    }

    /// The ordinal of the GPU whose memory holds `address`, if any does.
    fn gpu_of(&self, address: usize) -> Option<i32> {
        self.0.device_of(address)
    }
}

pub(crate) fn streams(handles: &Bound<'_, PyAny>) -> PyResult<Vec<Stream>> {
    // SAFETY: front ends give the handles of stream objects that they hold during the call.
    let stream = |handle| unsafe { Stream::from_handle(handle) };
    handles.try_iter()?.map(|handle| handle?.extract().map(stream)).collect()
}

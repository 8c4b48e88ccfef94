//! CUDA's libraries, streams and memory, as the front ends name them.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::path::PathBuf;

use pyo3::prelude::*;
use ringlet_call::Owner;
use ringlet_nccl::{Allocator, Config, Libraries, Stream};
use ringlet_work::Error;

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

/// `allocate` is a [`Frontend`]'s. It is called on the thread that makes the call.
pub(crate) fn allocator(allocate: Py<PyAny>, gpu: i32) -> Allocator {
    Box::new(move |len| {
        Python::attach(|py| {
            let allocated = allocate.bind(py).call1((gpu, len)).and_then(|it| it.extract());
            let (address, owner): (usize, Py<PyAny>) =
                allocated.map_err(|error| Error::System(error.value(py).to_string()))?;
            Ok((address, Owner::new(owner)))
        })
    })
}

/// The items of a dictionary, by torch's names for the fields of NCCL's config.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct NcclConfig {
    blocking: Option<i32>,
    cga_cluster_size: Option<i32>,
    min_ctas: Option<i32>,
    max_ctas: Option<i32>,
    net_name: Option<CString>,
    traffic_class: Option<i32>,
    comm_name: Option<CString>,
    collnet_enable: Option<i32>,
    cta_policy: Option<i32>,
    nvls_ctas: Option<i32>,
}

impl From<NcclConfig> for Config {
    fn from(given: NcclConfig) -> Self {
        Self {
            blocking: given.blocking == Some(1),
            cga_cluster_size: given.cga_cluster_size,
            min_ctas: given.min_ctas,
            max_ctas: given.max_ctas,
            net_name: given.net_name,
            traffic_class: given.traffic_class,
            comm_name: given.comm_name,
            collnet_enable: given.collnet_enable,
            cta_policy: given.cta_policy,
            nvls_ctas: given.nvls_ctas,
        }
    }
}

/// For the exit, once every group is closed.
#[pyfunction]
pub(crate) fn leave_nccl(py: Python<'_>) {
    py.detach(ringlet_nccl::wait_at_exit);
}

/// For a process that will end without C's exit hooks.
#[pyfunction]
pub(crate) fn fail_if_unseen() {
    ringlet_nccl::fail_if_unseen();
}

//! The CUDA engine of a group, with the CPU engine as its way to the peers.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use ringlet_call::{Device, RankInfo};
use ringlet_cpu::Status;
use ringlet_nccl::{Completion, Engine, Gpu, Launch, Libraries, Peers, Pending, Search, Stream};
use ringlet_work::{Error, Rank, Result};

use crate::call::Call;
use crate::front::{Front, duration};
use crate::group::Group;
use crate::logging;
use crate::work::Completions;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CudaEngine>()?;
    module.add_class::<CudaLibraries>()?;
    module.add_class::<CudaWork>()
}

/// The user's group, whose faults the engine shares, and two duplicates for its traffic.
#[derive(Clone)]
struct CpuSide {
    group: Arc<ringlet_cpu::Group>,
    /// Compares the GPU's collectives and does nothing else, so its numbers and status are theirs.
    metadata: Arc<ringlet_cpu::Group>,
    out_of_band: Arc<ringlet_cpu::Group>,
    config: ringlet_cpu::GroupConfig,
}

/// Adds to a group's status that of the duplicate that compares its collectives on the GPU.
pub(crate) fn add_gpu_calls(status: &mut Status, gpu: Status) {
    status.pending.extend(gpu.pending);
    status.recent.extend(gpu.recent);
    status.waits.extend(gpu.waits);
    status.peers.iter_mut().zip(gpu.peers).for_each(|((_, waited), (_, more))| *waited += more);
    for (op_type, calls, bytes) in gpu.totals {
        match status.totals.iter_mut().find(|total| total.0 == op_type) {
            Some(total) => *total = (op_type, total.1 + calls, total.2 + bytes),
            None => status.totals.push((op_type, calls, bytes)),
        }
    }
}

impl Peers for CpuSide {
    fn name(&self) -> &str {
        &self.config.name
    }

    fn rank_info(&self) -> RankInfo {
        self.group.rank_info()
    }

    fn global_rank(&self, rank: Rank) -> Rank {
        self.config.global_ranks[rank]
    }

    fn timeout(&self) -> Duration {
        self.group.timeout()
    }

    fn start(&self, call: ringlet_call::Call, timeout: Duration) -> Result<Completion> {
        let dup = if call.is_metadata() { &self.metadata } else { &self.out_of_band };
        let pending = dup.start(vec![Arc::new(call)], Some(timeout))?;
        Ok(Box::new(move || pending.work().outcome()))
    }

    fn lost_among(&self, ranks: &[Rank]) -> Option<Error> {
        self.metadata.lost_among(ranks)
    }

    fn fault(&self) -> Option<Error> {
        [&self.group, &self.metadata, &self.out_of_band].into_iter().find_map(|group| group.fault())
    }

    fn fail(&self, error: Error) {
        [&self.group, &self.metadata, &self.out_of_band]
            .into_iter()
            .fold(error, |cause, group| group.fail(cause));
    }
}

/// The CUDA driver and NCCL.
#[pyclass(frozen, module = "ringlet._core")]
struct CudaLibraries(&'static Libraries);

#[pymethods]
impl CudaLibraries {
    /// Each list has the file names or paths to try, best first.
    #[new]
    fn new(
        py: Python<'_>,
        front: &Front,
        driver: Vec<PathBuf>,
        nccl: Vec<PathBuf>,
    ) -> PyResult<Self> {
        // SAFETY: the package passes the names that NVIDIA gives these libraries.
        front.wait(py, |_| unsafe { Libraries::load(&Search { driver, nccl }) }).map(Self)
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

fn stream(handle: usize) -> Stream {
    // SAFETY: front ends pass the handle of a stream object that they hold during the call.
    unsafe { Stream::from_handle(handle) }
}

/// Runs a group's calls on one GPU.
#[pyclass(frozen, module = "ringlet._core")]
struct CudaEngine {
    engine: Engine,
    peers: CpuSide,
    front: Py<Front>,
    stream_ordered_memory: bool,
}

#[pymethods]
impl CudaEngine {
    /// See `Launch` for `stream_ordered_memory`. It does not wait for the peers.
    #[new]
    fn new(
        py: Python<'_>,
        group: &Group,
        libraries: &CudaLibraries,
        gpu: i32,
        stream_ordered_memory: bool,
    ) -> PyResult<Self> {
        let (front, cpu) = (group.front.clone_ref(py), &group.engine);
        let (engine, peers) = front.get().wait(py, |_| {
            // First, as a duplicate that is made and dropped tells the peers that this rank has left.
            let gpu = Gpu::get(libraries.0, gpu)?;
            let (metadata, out_of_band) =
                (cpu.dup("metadata")?.into(), cpu.dup("out of band")?.into());
            let peers = CpuSide { group: cpu.clone(), metadata, out_of_band, config: cpu.config() };
            Ok((Engine::new(gpu, Box::new(peers.clone()))?, peers))
        })?;
        group.gpu_calls.get_or_init(|| peers.metadata.clone());
        Ok(Self { engine, peers, front, stream_ordered_memory })
    }

    #[getter]
    fn gpu(&self) -> i32 {
        self.engine.device()
    }

    /// Refuses any GPU but its own, in the name of the function `what`.
    fn check_gpu(&self, py: Python<'_>, what: &str, gpu: i32) -> PyResult<()> {
        let checked = self.engine.check_device(what, Device::Cuda(gpu));
        checked.map_err(|error| self.front.get().exception(py, &error))
    }

    /// Makes the communicator now, with all other ranks.
    fn connect(&self, py: Python<'_>) -> PyResult<()> {
        self.front.get().wait(py, |interrupt| self.engine.connect(interrupt))
    }

    /// Enqueues a call on `stream`, or a list of them as one operation.
    #[pyo3(signature = (calls, stream, timeout = None))]
    fn run(&self, calls: &Bound<'_, PyAny>, stream: usize, timeout: Option<f64>) -> PyResult<()> {
        self.enqueue(calls, stream, false, timeout).map(drop)
    }

    /// As `run`, but beside `stream`, after all that is on it now.
    #[pyo3(signature = (calls, stream, timeout = None))]
    fn start(
        &self,
        calls: &Bound<'_, PyAny>,
        stream: usize,
        timeout: Option<f64>,
    ) -> PyResult<CudaWork> {
        let pending = self.enqueue(calls, stream, true, timeout)?;
        Ok(CudaWork { pending, front: self.front.clone_ref(calls.py()) })
    }

    /// Makes later work on the stream `then` wait for all that is on `first` now.
    fn chain(&self, py: Python<'_>, first: usize, then: usize) -> PyResult<()> {
        self.front.get().wait(py, |_| self.engine.chain(stream(first), stream(then)))
    }

    /// Must come before the group's own `close`.
    fn close(&self, py: Python<'_>, results_matter: bool) -> PyResult<()> {
        self.front.get().wait(py, |interrupt| {
            self.engine.close(results_matter, interrupt);
            self.peers.metadata.close(interrupt);
            self.peers.out_of_band.close(interrupt);
            Ok(())
        })
    }
}

impl CudaEngine {
    fn enqueue(
        &self,
        calls: &Bound<'_, PyAny>,
        handle: usize,
        asynchronous: bool,
        timeout: Option<f64>,
    ) -> PyResult<Pending> {
        let (py, front) = (calls.py(), self.front.get());
        let launch = Launch {
            stream: stream(handle),
            asynchronous,
            stream_ordered_memory: self.stream_ordered_memory,
            timeout: timeout.map(duration).transpose()?,
        };
        if let Ok(call) = calls.cast::<Call>() {
            let call = call.get().0.clone();
            return front.wait(py, |interrupt| self.engine.run(call, &launch, interrupt));
        }
        let calls = Call::unwrap_all(&calls.extract::<Vec<_>>()?);
        front.wait(py, |interrupt| self.engine.run_batch(calls, &launch, interrupt))
    }
}

/// An operation on a GPU. Dropping this does not stop it.
#[pyclass(frozen, module = "ringlet._core")]
struct CudaWork {
    pending: Pending,
    front: Py<Front>,
}

#[pymethods]
impl CudaWork {
    #[getter]
    fn gpu(&self) -> i32 {
        self.pending.device()
    }

    /// The handle of the stream that it runs on.
    #[getter]
    fn stream(&self) -> usize {
        self.pending.stream().handle()
    }

    /// Makes later work on `stream` wait for it, and raises if it has failed.
    fn order_before(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        self.front.get().wait(py, |_| self.pending.order_before(self::stream(stream)))
    }

    /// Waits on the host until the GPU is done and the ranks are known to have agreed. An expired
    /// `timeout` ends only this wait.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let timeout = timeout.map(duration).transpose()?;
        self.front.get().wait(py, |interrupt| self.pending.wait(timeout, interrupt))
    }

    /// Whether the GPU is done with it, or it has failed.
    fn is_done(&self, py: Python<'_>) -> PyResult<bool> {
        self.front.get().wait(py, |_| Ok(self.pending.is_done()))
    }

    /// What it failed with, if it has.
    fn error(&self, py: Python<'_>) -> Option<Py<PyBaseException>> {
        let error = py.detach(|| self.pending.error())?;
        logging::flush(py);
        Some(self.front.get().exception(py, &error).into_value(py))
    }

    /// Puts `token` on `completions` when it ends.
    fn notify(&self, completions: &Completions, token: u64) {
        completions.expect(self.pending.work(), token);
    }
}

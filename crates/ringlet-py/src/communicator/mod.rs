//! The communicator, as both front ends hold it.

mod submit;

use parking_lot::Mutex;
use pyo3::exceptions::{PyBaseException, PyException};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringlet_comm::{Devices, Record};
use ringlet_cpu::{Group, ShrinkOptions, WaitOptions};
use ringlet_work::{Error, Interrupt};

pub(crate) use self::submit::Mode;
use crate::call::{Argument, Arguments, OpSpec};
use crate::cuda::NcclConfig;
use crate::frontend::Frontend;
use crate::group_config::GroupConfig;
use crate::rendezvous::PyStore;
use crate::setting::duration;
use crate::work::Work;

/// One rank's handle on a group.
#[pyclass(frozen, weakref, module = "ringlet._core")]
pub(crate) struct Communicator {
    pub(crate) comm: ringlet_comm::Communicator,
    frontend: Py<Frontend>,
    /// See `watch_outputs`.
    on_outputs: Mutex<Option<Py<PyAny>>>,
}

/// Both kinds, unless some are named.
fn devices(names: Option<Vec<String>>) -> Devices {
    let serves = |kind| names.as_ref().is_none_or(|names| names.iter().any(|name| name == kind));
    Devices { cpu: serves("cpu"), cuda: serves("cuda") }
}

impl Communicator {
    fn new(py: Python<'_>, frontend: &Py<Frontend>, group: Group, devices: Devices) -> Self {
        Self {
            comm: ringlet_comm::Communicator::new(group, devices),
            frontend: frontend.clone_ref(py),
            on_outputs: Mutex::default(),
        }
    }

    pub(crate) fn tell_batch(&self, outputs: &Bound<'_, PyAny>) -> PyResult<()> {
        let on_outputs =
            self.on_outputs.lock().as_ref().map(|tell| tell.bind(outputs.py()).clone());
        on_outputs.map_or(Ok(()), |tell| tell.call1((outputs,)).map(drop))
    }

    pub(crate) fn wait<T: Send>(
        &self,
        py: Python<'_>,
        wait: impl FnOnce(Interrupt<'_>) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        self.frontend.get().wait(py, wait)
    }

    /// A program that leaves a broken group behind need not be told that it is broken.
    fn give_up(&self) {
        self.comm.group().fault().inspect(ringlet_nccl::acknowledge);
    }
}

#[pymethods]
impl Communicator {
    /// Meets the other ranks through `store`, which is served from `store_host`, and none of
    /// another `job`.
    #[staticmethod]
    #[pyo3(signature = (frontend, store, store_host, rank, config, devices = None, job = None))]
    #[allow(clippy::too_many_arguments, reason = "they are the arguments in Python")]
    fn join(
        py: Python<'_>,
        frontend: Py<Frontend>,
        store: Py<PyAny>,
        store_host: Option<String>,
        rank: usize,
        config: &GroupConfig,
        devices: Option<Vec<String>>,
        job: Option<&str>,
    ) -> PyResult<Self> {
        let store = PyStore::new(store, store_host);
        let join =
            |interrupt: Interrupt<'_>| Group::join(&store, job, rank, config.0.clone(), interrupt);
        match (frontend.get().wait(py, join), store.into_exception()) {
            (Ok(group), _) => {
                group.set_thread(crate::stacks::thread_id(py)?);
                Ok(Self::new(py, &frontend, group, self::devices(devices)))
            }
            (Err(_), Some(signal)) if !signal.is_instance_of::<PyException>(py) => Err(signal),
            (Err(error), cause) => {
                error.set_cause(py, cause);
                Err(error)
            }
        }
    }

    /// A handle for each rank, for threads of this process to take.
    #[staticmethod]
    fn for_threads(
        py: Python<'_>,
        frontend: Py<Frontend>,
        config: &GroupConfig,
    ) -> PyResult<Vec<Self>> {
        let groups = frontend.get().wait(py, |_| Group::for_threads(&config.0))?;
        Ok(groups.into_iter().map(|group| Self::new(py, &frontend, group, devices(None))).collect())
    }

    /// A group that has no peers yet, and in which every call fails with `why`.
    #[staticmethod]
    fn unconnected(
        py: Python<'_>,
        frontend: Py<Frontend>,
        rank: usize,
        config: &GroupConfig,
        why: &str,
    ) -> PyResult<Self> {
        let group = frontend.get().wait(py, |_| Group::unconnected(rank, config.0.clone(), why))?;
        Ok(Self::new(py, &frontend, group, devices(None)))
    }

    /// Whether a group with `config` can be a child of this one, as it reaches its peers alike.
    fn can_split(&self, config: &GroupConfig) -> bool {
        self.comm.group().can_split(&config.0)
    }

    /// A group of `ranks` of this one. Only they call it, and it needs no store.
    #[pyo3(signature = (frontend, ranks, config, devices = None))]
    fn split(
        &self,
        py: Python<'_>,
        frontend: Py<Frontend>,
        ranks: Vec<usize>,
        config: &GroupConfig,
        devices: Option<Vec<String>>,
    ) -> PyResult<Self> {
        let parent = self.comm.group();
        let group = frontend
            .get()
            .wait(py, |interrupt| parent.split(&ranks, config.0.clone(), interrupt))?;
        Ok(Self::new(py, &frontend, group, self::devices(devices)))
    }

    /// A group of the ranks that are left. See `ringlet_cpu::ShrinkOptions`.
    #[pyo3(signature = (need_majority, timeout, exclude = Vec::new(), *, exclude_late = false))]
    fn shrink(
        &self,
        py: Python<'_>,
        need_majority: bool,
        timeout: Argument<'_, '_>,
        exclude: Vec<usize>,
        exclude_late: bool,
    ) -> PyResult<Self> {
        let timeout = timeout.map(duration).transpose()?;
        self.give_up();
        let options = ShrinkOptions { need_majority, exclude, exclude_late };
        let group = self.wait(py, |interrupt| {
            self.comm.group().shrink(options, WaitOptions { timeout, interrupt })
        });
        // To exclude a rank breaks a group that was whole.
        self.give_up();
        Ok(Self::new(py, &self.frontend, group?, self.comm.devices()))
    }

    #[getter]
    pub(crate) fn rank(&self) -> usize {
        self.comm.group().rank_info().rank
    }

    #[getter]
    fn size(&self) -> usize {
        self.comm.group().rank_info().size
    }

    #[getter]
    fn name(&self) -> String {
        self.comm.group().config().name
    }

    #[getter]
    fn global_ranks(&self) -> Vec<usize> {
        self.comm.group().config().global_ranks
    }

    /// In seconds.
    #[getter]
    fn timeout(&self) -> f64 {
        self.comm.group().timeout().as_secs_f64()
    }

    fn set_timeout(&self, timeout: &Bound<'_, PyAny>) -> PyResult<()> {
        duration(timeout).map(|timeout| self.comm.group().set_timeout(timeout))
    }

    /// The ordinal of the GPU that it drives, once it has one.
    #[getter]
    pub(crate) fn gpu(&self) -> Option<i32> {
        self.comm.gpu()
    }

    /// See `ringlet_comm::CudaOptions`. It must come before the first use of a GPU.
    fn configure_cuda(&self, is_staged: bool, high_priority: bool, config: NcclConfig) {
        self.comm.change_cuda_options(|options| {
            (options.is_staged, options.nccl.high_priority) = (is_staged, high_priority);
            options.nccl.config = config.into();
        });
    }

    /// Whether all CUDA arrays go through the host.
    #[getter]
    fn is_staged(&self) -> bool {
        self.comm.change_cuda_options(|options| options.is_staged)
    }

    /// Takes `gpu` for its own and connects it now, with all other ranks. They may be `ranks` of a
    /// `parent`, whose other ranks then do likewise or call its `skip_split`.
    #[pyo3(signature = (gpu, parent = None, ranks = Vec::new()))]
    fn connect_gpu(
        &self,
        py: Python<'_>,
        gpu: i32,
        parent: Option<&Self>,
        ranks: Vec<usize>,
    ) -> PyResult<()> {
        self.open_gpu(py, gpu)?;
        let parent = parent.map(|parent| (&parent.comm, &ranks[..]));
        self.wait(py, |interrupt| self.comm.connect_gpu(gpu, parent, interrupt))
    }

    fn skip_split(&self, py: Python<'_>) -> PyResult<()> {
        self.wait(py, |interrupt| self.comm.skip_split(interrupt))
    }

    /// Adds `time` to the timeout of calls on a GPU, until the next one has ended.
    fn extend_timeout(&self, py: Python<'_>, time: &Bound<'_, PyAny>) -> PyResult<()> {
        let time = duration(time)?;
        self.wait(py, |_| self.comm.extend_timeout(time))
    }

    /// Makes a call that has at most one array and no op. `gpu` is where a barrier runs.
    #[pyo3(signature = (
        spec, array = None, peer = None, tag = 0, async_op = false, stream = None, *, timeout = None, gpu = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "they are the arguments in Python")]
    fn submit<'py>(
        &self,
        spec: &Bound<'py, OpSpec>,
        array: Argument<'_, 'py>,
        peer: Option<i64>,
        tag: i64,
        async_op: bool,
        stream: Argument<'_, 'py>,
        timeout: Argument<'_, 'py>,
        gpu: Option<i32>,
    ) -> PyResult<Option<Work>> {
        let (output, input) =
            if spec.get().0.output.is_empty() { (None, array) } else { (array, None) };
        let arguments = Arguments { output, input, peer, tag, ..Arguments::default() };
        let timeout = timeout.map(duration).transpose()?;
        self.call(spec.py(), &spec.get().0, &arguments, Mode { async_op, timeout, stream, gpu })
    }

    /// Opens a batch of the calls on the GPU, or of those on the CPU, in place of one that is open there.
    fn start_batch(&self, py: Python<'_>, cuda: bool) -> PyResult<()> {
        self.wait(py, |_| self.comm.start_batch(cuda))
    }

    /// One Work for all the batch's calls. With no batch, one that has ended.
    fn end_batch(&self, py: Python<'_>, cuda: bool) -> PyResult<Work> {
        let gpu = self.wait(py, |_| self.comm.batch_gpu())?.filter(|_| cuda);
        self.with_streams(py, gpu, &Arguments::default(), None, |streams, interrupt| {
            self.comm.end_batch(cuda, streams, WaitOptions { timeout: None, interrupt })
        })
    }

    /// Has the outputs of each of torch's calls that has a Work given to `on_outputs`.
    fn watch_outputs(&self, on_outputs: Option<Py<PyAny>>) {
        let _earlier = std::mem::replace(&mut *self.on_outputs.lock(), on_outputs);
    }

    /// Ends every call, pending or later, on all members.
    fn abort(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.comm.group().abort(why));
        self.give_up();
    }

    /// What has broken this group, and any that was made from it.
    fn faults(&self, py: Python<'_>) -> Vec<Py<PyBaseException>> {
        let faults = py.detach(|| self.comm.group().faults());
        faults.iter().map(|it| self.frontend.get().exception(py, it).into_value(py)).collect()
    }

    /// See `ringlet_cpu::Group::fail_all`.
    #[pyo3(signature = (why = None))]
    fn fail_all(&self, py: Python<'_>, why: Option<&str>) {
        py.detach(|| self.comm.group().fail_all(why));
    }

    /// Among threads, aborts every group of every rank, those made later too.
    fn abort_world(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.comm.group().abort_world(why));
    }

    /// See `ringlet_comm::Communicator::close`.
    #[pyo3(signature = (results_matter = true))]
    fn close(&self, py: Python<'_>, results_matter: bool) -> PyResult<()> {
        self.wait(py, |interrupt| {
            self.comm.close(results_matter, interrupt);
            Ok(())
        })
    }

    /// Has this thread's stack stand for the rank, which is a thread.
    fn adopt_thread(&self, py: Python<'_>) -> PyResult<()> {
        crate::stacks::thread_id(py).map(|id| self.comm.group().set_thread(id))
    }

    /// How many calls have been made, messages too.
    fn issued(&self, py: Python<'_>) -> PyResult<u64> {
        self.wait(py, |_| self.comm.issued())
    }

    /// The first cause, if the group is broken or closed.
    fn error(&self, py: Python<'_>) -> Option<Py<PyBaseException>> {
        let error = py.detach(|| self.comm.group().fault())?;
        Some(self.frontend.get().exception(py, &error).into_value(py))
    }

    /// The fields of `ringlet_comm::Status`, as tuples.
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let status = self.wait(py, |_| self.comm.status())?;
        let record = |r: &Record| (r.op_type.name(), r.seq, r.dtype.to_string(), r.bytes(), r.peer);
        let totals =
            status.totals.iter().map(|(op_type, calls, bytes)| (op_type.name(), calls, bytes));
        let fields = PyDict::new(py);
        fields.set_item("peers", status.peers)?;
        fields.set_item("pending", Vec::from_iter(status.pending.iter().map(record)))?;
        fields.set_item("recent", Vec::from_iter(status.recent.iter().map(record)))?;
        fields.set_item("totals", Vec::from_iter(totals))?;
        fields.set_item("waits", status.waits)?;
        Ok(fields)
    }
}

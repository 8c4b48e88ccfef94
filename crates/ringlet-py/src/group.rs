//! A group of the CPU engine.

use std::sync::{Arc, OnceLock};

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringlet_call::{Device, ReduceOp};
use ringlet_cpu::{Settings, WaitOptions};
use ringlet_work::Interrupt;

use crate::array::Hold;
use crate::call::{Arguments, Call, OpSpec, Reader};
use crate::front::{Front, duration};
use crate::rendezvous::PyStore;
use crate::work::Work;

/// What a group is made with. Making one reads and checks the settings.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct GroupConfig(ringlet_cpu::GroupConfig);

#[pymethods]
impl GroupConfig {
    #[new]
    fn new(
        name: String,
        global_ranks: Vec<usize>,
        timeout: f64,
        options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let settings = Settings::resolve(&options)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self(ringlet_cpu::GroupConfig {
            name,
            global_ranks,
            timeout: duration(timeout)?,
            settings,
        }))
    }

    /// Each setting's name and the value in force.
    fn settings(&self) -> Vec<(&'static str, String)> {
        Settings::NAMES.into_iter().zip(self.0.settings.values()).collect()
    }
}

/// One rank's handle on a group.
#[pyclass(frozen, weakref, module = "ringlet._core")]
pub(crate) struct Group {
    pub(crate) engine: Arc<ringlet_cpu::Group>,
    pub(crate) front: Py<Front>,
    /// The duplicate that compares its collectives on the GPU, once it has a CUDA engine.
    pub(crate) gpu_calls: OnceLock<Arc<ringlet_cpu::Group>>,
}

impl Group {
    fn new(py: Python<'_>, front: &Py<Front>, engine: ringlet_cpu::Group) -> Self {
        Self { engine: Arc::new(engine), front: front.clone_ref(py), gpu_calls: OnceLock::new() }
    }

    /// Checks a call and runs it. One that is `deferred`, or is not on the CPU, is returned instead.
    pub(crate) fn run_unless(
        &self,
        deferred: bool,
        py: Python<'_>,
        spec: &ringlet_call::OpSpec,
        arguments: &Arguments<'_, '_>,
    ) -> PyResult<Option<Call>> {
        let front = self.front.get();
        let hold = if deferred { Hold::PastTheReturn } else { Hold::UntilTheReturn };
        let checked =
            Reader { spec, front, hold }.request(arguments)?.check(spec, self.engine.rank_info());
        if let Ok(call) = &checked
            && !deferred
            && call.device() == Device::Cpu
        {
            let run = |interrupt: Interrupt<'_>| {
                self.engine.run_now(call, WaitOptions { timeout: None, interrupt }).transpose()
            };
            if front.wait(py, run)?.is_some() {
                return Ok(None);
            }
        }
        let call = Call(Arc::new(checked.map_err(|error| front.exception(py, &error))?));
        if deferred || call.0.device() != Device::Cpu {
            return Ok(Some(call));
        }
        self.run(py, &call, None).map(|()| None)
    }
}

#[pymethods]
impl Group {
    /// Meets the other ranks through `store`, which is served from `store_host`.
    #[staticmethod]
    fn join(
        py: Python<'_>,
        front: Py<Front>,
        store: Py<PyAny>,
        store_host: Option<String>,
        rank: usize,
        config: &GroupConfig,
    ) -> PyResult<Self> {
        let store = PyStore::new(store, store_host);
        let joined = front.get().wait(py, |interrupt| {
            ringlet_cpu::Group::join(&store, rank, config.0.clone(), interrupt)
        });
        match (joined, store.into_exception()) {
            (Ok(engine), _) => Ok(Self::new(py, &front, engine)),
            (Err(_), Some(signal)) if !signal.is_instance_of::<PyException>(py) => Err(signal),
            (Err(error), cause) => {
                error.set_cause(py, cause);
                Err(error)
            }
        }
    }

    /// A handle for each rank, for threads of this process to take.
    #[staticmethod]
    fn for_threads(py: Python<'_>, front: Py<Front>, config: &GroupConfig) -> PyResult<Vec<Self>> {
        let engines = front.get().wait(py, |_| ringlet_cpu::Group::for_threads(&config.0))?;
        Ok(engines.into_iter().map(|engine| Self::new(py, &front, engine)).collect())
    }

    /// The same group, for another front end.
    fn with_front(&self, front: Py<Front>) -> Self {
        Self { engine: self.engine.clone(), front, gpu_calls: self.gpu_calls.clone() }
    }

    /// Whether a group with `config` can be a child of this one, as it reaches its peers alike.
    fn can_split(&self, config: &GroupConfig) -> bool {
        self.engine.can_split(&config.0)
    }

    /// A group of `ranks` of this one. Only they call it, and it needs no store.
    fn split(&self, py: Python<'_>, ranks: Vec<usize>, config: &GroupConfig) -> PyResult<Self> {
        let engine = self
            .front
            .get()
            .wait(py, |interrupt| self.engine.split(&ranks, config.0.clone(), interrupt))?;
        Ok(Self::new(py, &self.front, engine))
    }

    /// A group of the ranks that are left.
    fn shrink(
        &self,
        py: Python<'_>,
        require_majority: bool,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let timeout = timeout.map(duration).transpose()?;
        let engine = self.front.get().wait(py, |interrupt| {
            self.engine.shrink(require_majority, WaitOptions { timeout, interrupt })
        })?;
        Ok(Self::new(py, &self.front, engine))
    }

    #[getter]
    fn rank(&self) -> usize {
        self.engine.rank_info().rank
    }

    #[getter]
    fn size(&self) -> usize {
        self.engine.rank_info().size
    }

    #[getter]
    fn name(&self) -> String {
        self.engine.config().name
    }

    #[getter]
    fn global_ranks(&self) -> Vec<usize> {
        self.engine.config().global_ranks
    }

    /// In seconds.
    #[getter]
    fn timeout(&self) -> f64 {
        self.engine.timeout().as_secs_f64()
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.engine.set_timeout(duration(seconds)?);
        Ok(())
    }

    /// Checks a call. An operand is an array, a list with one for each rank, or a pair of an
    /// array and the rows that each rank has of it. `op` is an index into `OPS`.
    #[pyo3(signature = (spec, output = None, input = None, op = 0, factor = None, peer = None, tag = 0))]
    #[allow(clippy::too_many_arguments, reason = "one for each thing that a call can have")]
    fn describe(
        &self,
        py: Python<'_>,
        spec: &OpSpec,
        output: Option<&Bound<'_, PyAny>>,
        input: Option<&Bound<'_, PyAny>>,
        op: usize,
        factor: Option<&Bound<'_, PyAny>>,
        peer: Option<i64>,
        tag: i64,
    ) -> PyResult<Call> {
        let (spec, front, op) = (&spec.0, self.front.get(), ReduceOp::ALL.get(op).copied());
        let arguments = Arguments { output, input, op, factor, peer, tag };
        let reader = Reader { spec, front, hold: Hold::PastTheReturn };
        let call = reader.request(&arguments)?.check(spec, self.engine.rank_info());
        Ok(Call(Arc::new(call.map_err(|error| front.exception(py, &error))?)))
    }

    /// `describe` and `run` in one step. Tells whether the call ran, which it does only on the CPU.
    #[pyo3(signature = (spec, output, input, op, root, /))]
    fn perform(
        &self,
        spec: &OpSpec,
        output: &Bound<'_, PyAny>,
        input: &Bound<'_, PyAny>,
        op: usize,
        root: Option<i64>,
    ) -> PyResult<bool> {
        let (py, op) = (output.py(), ReduceOp::ALL.get(op).copied());
        let (output, input) = (Some(output), Some(input));
        let arguments = Arguments { output, input, op, peer: root, ..Arguments::default() };
        Ok(self.run_unless(false, py, &spec.0, &arguments)?.is_none())
    }

    /// Runs a call to its end. `timeout` replaces the group's.
    #[pyo3(signature = (call, timeout = None))]
    fn run(&self, py: Python<'_>, call: &Call, timeout: Option<f64>) -> PyResult<()> {
        let timeout = timeout.map(duration).transpose()?;
        self.front
            .get()
            .wait(py, |interrupt| self.engine.run(&call.0, WaitOptions { timeout, interrupt }))
    }

    /// Starts one message, or collectives that end together.
    #[pyo3(signature = (calls, timeout = None))]
    fn start(
        &self,
        py: Python<'_>,
        calls: Vec<PyRef<'_, Call>>,
        timeout: Option<f64>,
    ) -> PyResult<Work> {
        let (calls, timeout) = (Call::unwrap_all(&calls), timeout.map(duration).transpose()?);
        let pending = self.front.get().wait(py, |_| self.engine.start(calls, timeout))?;
        Ok(Work { pending, front: self.front.clone_ref(py) })
    }

    /// Ends every call, pending or later, on all members.
    fn abort(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.engine.abort(why));
    }

    /// Among threads, aborts every group of every rank, those made later too.
    fn abort_world(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.engine.abort_world(why));
    }

    /// Lets pending calls and sends end, for a bounded time, and leaves the group.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.front.get().wait(py, |interrupt| {
            self.engine.close(interrupt);
            Ok(())
        })
    }

    /// The fields of `ringlet_cpu::Status`, as tuples.
    fn status<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let front = self.front.get();
        let mut status = front.wait(py, |_| self.engine.status())?;
        if let Some(gpu_calls) = self.gpu_calls.get() {
            crate::cuda::add_gpu_calls(&mut status, front.wait(py, |_| gpu_calls.status())?);
        }
        let records = |records: Vec<ringlet_cpu::Record>| -> Vec<_> {
            let tuple = |r: ringlet_cpu::Record| {
                (r.op_type.name(), r.seq, r.dtype.to_string(), r.bytes, r.peer)
            };
            records.into_iter().map(tuple).collect()
        };
        let peers =
            status.peers.iter().map(|(transport, waited)| (*transport, waited.as_secs_f64()));
        let totals =
            status.totals.iter().map(|(op_type, calls, bytes)| (op_type.name(), *calls, *bytes));
        let waits = status.waits.into_iter().map(|w| (w.ranks, w.duration.as_secs_f64()));
        let fields = PyDict::new(py);
        fields.set_item("peers", peers.collect::<Vec<_>>())?;
        fields.set_item("pending", records(status.pending))?;
        fields.set_item("recent", records(status.recent))?;
        fields.set_item("totals", totals.collect::<Vec<_>>())?;
        fields.set_item("waits", waits.collect::<Vec<_>>())?;
        fields.set_item(
            "error",
            status.error.map(|error| front.exception(py, &error).into_value(py)),
        )?;
        Ok(fields)
    }
}

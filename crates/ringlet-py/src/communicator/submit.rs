//! The path of a call from either front end: its arguments are checked, and it runs or is queued.

use std::time::Duration;

use pyo3::prelude::*;
use ringlet_call::{Call, CallArgs, Device};
use ringlet_comm::{CallOptions, Streams};
use ringlet_cpu::WaitOptions;
use ringlet_sys::fork;
use ringlet_work::{Error, Interrupt, UNINTERRUPTED};

use super::Communicator;
use crate::array::Hold;
use crate::call::{Argument, Arguments, Reader};
use crate::cuda::{self, CudaLibraries};
use crate::frontend::{Frontend, without_panic};
use crate::release;
use crate::work::Work;

/// How a front end wants a call made.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mode<'a, 'py> {
    pub(crate) async_op: bool,
    /// In place of the group's.
    pub(crate) timeout: Option<Duration>,
    /// The stream that the user named.
    pub(crate) stream: Argument<'a, 'py>,
    /// Where a barrier runs, if not on the CPU.
    pub(crate) gpu: Option<i32>,
}

impl Communicator {
    /// Checks a call that will outlast the function that makes it.
    pub(crate) fn describe(
        &self,
        py: Python<'_>,
        spec: &ringlet_call::OpSpec,
        arguments: &Arguments<'_, '_>,
    ) -> PyResult<Call> {
        let frontend = self.frontend.get();
        let mut args = CallArgs::default();
        Reader { spec, frontend, hold: Hold::PastTheReturn }.read(arguments, &mut args)?;
        args.check(spec, self.comm.group().rank_info())
            .map_err(|error| frontend.exception(py, &error))
    }

    /// Checks a call and makes it. Only an asynchronous one has a Work.
    pub(crate) fn call(
        &self,
        py: Python<'_>,
        spec: &ringlet_call::OpSpec,
        arguments: &Arguments<'_, '_>,
        mode: Mode<'_, '_>,
    ) -> PyResult<Option<Work>> {
        let (frontend, Mode { async_op, timeout, .. }) = (self.frontend.get(), mode);
        let hold = if async_op { Hold::PastTheReturn } else { Hold::UntilTheReturn };
        // They stay where they are if they can: moving a call costs as much as checking it.
        let (mut args, mut checked) = (CallArgs::default(), None);
        Reader { spec, frontend, hold }.read(arguments, &mut args)?;
        args.check_into(spec, self.comm.group().rank_info(), &mut checked)
            .map_err(|error| frontend.exception(py, &error))?;
        if let Some(call) = &mut checked
            && call.device() == Device::Cpu
            && !(async_op || mode.gpu.is_some())
        {
            let run = |interrupt: Interrupt<'_>| {
                self.comm.try_run(call, WaitOptions { timeout, interrupt }).transpose()
            };
            if frontend.wait(py, run)?.is_some() {
                return Ok(None);
            }
        }
        self.submit_calls(py, Vec::from_iter(checked), arguments, mode)
            .map(|work| async_op.then_some(work))
    }

    pub(crate) fn submit_calls(
        &self,
        py: Python<'_>,
        calls: Vec<Call>,
        arguments: &Arguments<'_, '_>,
        mode: Mode<'_, '_>,
    ) -> PyResult<Work> {
        let gpu = match calls.first().map(Call::device) {
            Some(Device::Cuda(gpu)) => Some(gpu),
            _ => mode.gpu,
        };
        let Mode { async_op, timeout, .. } = mode;
        let is_large = async_op && calls.iter().map(Call::bytes).sum::<usize>() >= release::LARGE;
        let large_in = is_large.then(fork::generation);
        let only_queues = async_op
            && gpu.or(self.comm.gpu()).is_none()
            && calls.iter().all(|call| !call.op_type().is_message());
        let submit = |streams: Option<&Streams>, interrupt: Interrupt<'_>| {
            let wait = WaitOptions { timeout, interrupt };
            self.comm.submit(calls, CallOptions { async_op, wait, streams })
        };
        if !only_queues {
            let mut work = self.with_streams(py, gpu, arguments, mode.stream, submit)?;
            work.large_in = large_in;
            return Ok(work);
        }
        // That takes less time than letting go of the GIL.
        let work = without_panic(|| submit(None, UNINTERRUPTED));
        let work = work.map_err(|error| self.frontend.get().exception(py, &error))?;
        Ok(Work { work, frontend: self.frontend.clone_ref(py), wait_streams: None, large_in })
    }

    /// Runs `make` with the streams that the front end uses on `gpu`, if there is one.
    pub(super) fn with_streams(
        &self,
        py: Python<'_>,
        gpu: Option<i32>,
        arguments: &Arguments<'_, '_>,
        stream: Argument<'_, '_>,
        make: impl FnOnce(Option<&Streams>, Interrupt<'_>) -> Result<ringlet_comm::Work, Error> + Send,
    ) -> PyResult<Work> {
        let Frontend { streams_of, allocate, .. } = self.frontend.get();
        let (mut streams, mut wait_streams) = (None, None);
        if let (Some(gpu), Some(streams_of), true) = (gpu, streams_of, self.comm.devices().cuda) {
            self.open_gpu(py, gpu)?;
            let found =
                streams_of.bind(py).call1((gpu, stream, arguments.output, arguments.input))?;
            let mut others = cuda::streams(&found.get_item(0)?)?;
            let allocator = allocate.as_ref().map(|it| cuda::allocator(it.clone_ref(py), gpu));
            streams = Some(Streams { gpu, first: others.remove(0), others, allocator });
            wait_streams = Some(found.get_item(1)?.unbind());
        }
        let work = self.wait(py, |interrupt| make(streams.as_ref(), interrupt))?;
        Ok(Work { work, frontend: self.frontend.clone_ref(py), wait_streams, large_in: None })
    }

    pub(super) fn open_gpu(&self, py: Python<'_>, gpu: i32) -> PyResult<()> {
        if self.comm.gpu().is_some() {
            return Ok(());
        }
        let CudaLibraries(libraries) = CudaLibraries::new(py, self.frontend.get())?;
        self.wait(py, |_| self.comm.open_gpu(libraries, gpu))
    }
}

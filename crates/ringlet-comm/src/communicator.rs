//! A rank's handle on a group, whatever the device of a call.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::{Call, Device, OpType, coalesce};
use ringlet_cpu::{Group, WaitOptions};
use ringlet_nccl::{Libraries, Route};
use ringlet_work::{Error, Interrupt, Rank, Result, Stamp};

use crate::batch::{CpuBatch, CudaBatch};
use crate::cuda::{Cuda, CudaOptions, Streams};
use crate::extension::Extensions;
use crate::record::{Record, SharedLog, Status};
use crate::staging;
use crate::work::{Part, Parts, Work};

/// The kinds of memory that a communicator takes calls on.
#[derive(Clone, Copy, Debug)]
pub struct Devices {
    /// Host memory.
    pub cpu: bool,
    /// The memory of one GPU.
    pub cuda: bool,
}

/// How calls are to be made.
#[derive(Clone, Copy, Default)]
pub struct CallOptions<'a> {
    /// Whether the caller goes on at once, and waits later.
    pub async_op: bool,
    /// The calls' timeout, and what ends the caller's wait.
    pub wait: WaitOptions<'a>,
    /// For calls on a GPU. They put a barrier there too.
    pub streams: Option<&'a Streams>,
}

/// A group's engines. Dropping it closes them.
pub struct Communicator {
    group: Arc<Group>,
    devices: Devices,
    cuda: OnceLock<Cuda>,
    /// Locked while `cuda` is made with them.
    cuda_options: Mutex<CudaOptions>,
    extensions: Mutex<Extensions>,
    cpu_batch: Mutex<Option<CpuBatch>>,
    cuda_batch: Mutex<Option<CudaBatch>>,
    log: Arc<SharedLog>,
}

impl Communicator {
    /// A communicator for the members of `group`.
    pub fn new(group: Group, devices: Devices) -> Self {
        let (cuda, cuda_options, extensions, cpu_batch, cuda_batch) = Default::default();
        let log = Arc::<SharedLog>::default();
        group.report_calls_from(Arc::downgrade(&log) as _);
        Self {
            group: group.into(),
            devices,
            cuda,
            cuda_options,
            extensions,
            cpu_batch,
            cuda_batch,
            log,
        }
    }

    /// Its members, timeout and fault, which both engines share.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// What it takes calls on.
    pub fn devices(&self) -> Devices {
        self.devices
    }

    /// The ordinal of the GPU that it drives, once it has one.
    pub fn gpu(&self) -> Option<i32> {
        self.cuda.get().map(|cuda| cuda.gpu.ordinal)
    }

    /// Changes them. That has no effect once it has a GPU.
    pub fn change_cuda_options<T>(&self, change: impl FnOnce(&mut CudaOptions) -> T) -> T {
        change(&mut self.cuda_options.lock())
    }

    /// Takes `gpu` for its own, unless it has one. It does not wait for the peers.
    pub fn open_gpu(&self, libraries: &'static Libraries, gpu: i32) -> Result<()> {
        self.group.check_process()?;
        let options = self.cuda_options.lock();
        if self.cuda.get().is_none() {
            let _ = self.cuda.set(Cuda::open(&self.group, libraries, gpu, options.clone())?);
        }
        Ok(())
    }

    /// Connects its GPU, which must be `gpu`, to the peers' now and not at the first call. With a
    /// `parent` and the members' ranks in it, its other ranks do likewise or [`Self::skip_split`].
    pub fn connect_gpu(
        &self,
        gpu: i32,
        parent: Option<(&Self, &[Rank])>,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let parent = parent.and_then(|(parent, ranks)| Some((parent.cuda.get()?, ranks)));
        self.cuda()?.connect(gpu, parent, interrupt)
    }

    /// Takes part as other ranks connect a subgroup's GPUs.
    pub fn skip_split(&self, interrupt: Interrupt<'_>) -> Result<()> {
        self.group.check_process()?;
        self.cuda.get().and_then(Cuda::engine).map_or(Ok(()), |it| it.skip_split(interrupt))
    }

    /// Adds `time` to the timeout of calls on a GPU, until the next one has ended.
    pub fn extend_timeout(&self, time: Duration) -> Result<()> {
        self.group.check_process().map(|()| self.extensions.lock().add(time))
    }

    fn cuda(&self) -> Result<&Cuda> {
        self.cuda.get().ok_or_else(|| no_backend("cuda"))
    }

    /// What [`submit`](Self::submit) does with one blocking call on the CPU, but with no
    /// allocation. It does nothing with any other call, or if one is ahead of it.
    #[inline]
    pub fn try_run(&self, call: &mut Call, wait: WaitOptions<'_>) -> Option<Result<()>> {
        if call.device() != Device::Cpu || !self.devices.cpu {
            return None;
        }
        let (began, mut place) = (Stamp::now(), None);
        let start = |call: &Call, seq| place = Some(self.log.lock().start(call, Some(seq), began));
        let outcome = self.group.run_now(call, wait, start)?;
        // One that was refused is no call, and may be a forked child's.
        if place.is_some() || outcome.is_ok() {
            let (now, mut log) = (Stamp::now(), self.log.lock());
            let place = place.unwrap_or_else(|| log.start(call, None, began));
            log.finish(call, place, (now, outcome.is_ok()));
            self.group.add_busy(now.since(began));
        }
        Some(outcome)
    }

    /// Makes one message, or collectives on one device that end together.
    pub fn submit(&self, calls: Vec<Call>, options: CallOptions<'_>) -> Result<Work> {
        self.group.check_process()?;
        let Some(first) = calls.first() else { return Ok(Work::default()) };
        if calls.iter().any(|call| call.device() != first.device()) {
            let message = "the tensors of one call are on several devices; move them to one";
            return Err(Error::Value(message.into()));
        }
        let is_barrier = first.op_type() == OpType::Barrier;
        let mut to_order = Vec::new();
        let work = match (options.streams, first.device()) {
            (Some(streams), device) if is_barrier || device != Device::Cpu => {
                if let Some(batch) = self.cuda_batch.lock().as_mut().filter(|_| !is_barrier) {
                    if batch.gpu().is_some_and(|gpu| gpu != streams.gpu) {
                        let message =
                            "the tensors of one batch are on several GPUs; move them to one";
                        return Err(Error::Value(message.into()));
                    }
                    batch.calls.push(calls);
                    return Ok(Work::deferred(batch.launched.clone()));
                }
                let parts = self.launch(vec![calls], false, streams, options)?;
                if let Part::Cuda { blocks_host: false, .. } = *parts[0] {
                    return Ok(parts.into_iter().collect());
                }
                to_order.extend([streams.first].iter().chain(&streams.others));
                parts.into_iter().collect()
            }
            (_, Device::Cuda(_)) => return Err(no_backend("cuda")),
            (_, Device::Cpu) if self.devices.cpu || is_barrier => self.start(calls, options)?,
            (_, Device::Cpu) => return Err(no_backend("cpu")),
        };
        if !options.async_op {
            // The call has the timeout.
            work.wait(WaitOptions { timeout: None, ..options.wait }, &to_order)?;
        }
        Ok(work)
    }

    fn start(&self, calls: Vec<Call>, options: CallOptions<'_>) -> Result<Work> {
        let calls = coalesce(calls)?;
        let records = Record::of_all(&calls);
        let part = Arc::new(Part::Cpu(self.group.start(calls, options.wait.timeout)?));
        self.log.lock().add(records, &part);
        if let Some(batch) = self.cpu_batch.lock().as_mut().filter(|_| options.async_op) {
            batch.add(&part);
        }
        Ok(Work::from_iter([part]))
    }

    /// Makes the calls of one or more submissions on CUDA memory, none of which is empty.
    fn launch(
        &self,
        submitted: Vec<Vec<Call>>,
        is_batch: bool,
        streams: &Streams,
        mut options: CallOptions<'_>,
    ) -> Result<Parts> {
        let (cuda, extension) = (self.cuda()?, self.extensions.lock().total());
        let extended =
            |time| options.wait.timeout.unwrap_or(self.group.timeout()).saturating_add(time);
        options.wait.timeout = extension.map(extended).or(options.wait.timeout);
        let (first, mut parts) = (Record::of(&submitted[0][0], Stamp::now()), Parts::new());
        let mut add = |records, part| {
            let part = Arc::new(part);
            self.log.lock().add(records, &part);
            self.extensions.lock().note_call(&part);
            parts.push(part);
        };
        let launch = || match cuda.route(&submitted[0], is_batch, streams, options.wait)? {
            Route::Nccl(carrier) => {
                let calls: Vec<_> = submitted.into_iter().flatten().collect();
                let records = Record::of_all(&calls);
                cuda.launch(&carrier, calls, streams, options).map(|part| add(records, part))
            }
            Route::Host => submitted.into_iter().try_for_each(|calls| {
                let (calls, stager) = (coalesce(calls)?, cuda.stager(streams.gpu)?);
                let records = Record::of_all(&calls);
                staging::start(&self.group, &stager, calls, streams, options.wait)
                    .map(|part| add(records, part))
            }),
        };
        self.log.lock().set_launching(Some(&first));
        let launched = launch();
        self.log.lock().set_launching(None);
        launched.map(|()| parts)
    }

    /// Opens a batch of the calls on the GPU, or of those on the CPU, in place of one that is open there.
    pub fn start_batch(&self, cuda: bool) -> Result<()> {
        self.group.check_process()?;
        if !cuda {
            *self.cpu_batch.lock() = Some(CpuBatch::default());
        } else if let Some(CudaBatch { calls, .. }) =
            self.cuda_batch.lock().replace(CudaBatch::default())
            && !calls.is_empty()
        {
            log::warn!(
                "group {:?}: a batch on the GPU was not ended, so its calls ({}) will never run. \
                 Do not nest batches, and catch exceptions inside them",
                self.group.config().name,
                calls.iter().map(Vec::len).sum::<usize>()
            );
        }
        Ok(())
    }

    /// The GPU of the calls that the open batch holds back, if there are any.
    pub fn batch_gpu(&self) -> Result<Option<i32>> {
        self.group.check_process()?;
        Ok(self.cuda_batch.lock().as_ref().and_then(CudaBatch::gpu))
    }

    /// Ends a batch, and gives one Work for all its calls. Those on a GPU need `streams`.
    pub fn end_batch(
        &self,
        cuda: bool,
        streams: Option<&Streams>,
        wait: WaitOptions<'_>,
    ) -> Result<Work> {
        self.group.check_process()?;
        if !cuda {
            return Ok(self.cpu_batch.lock().take().unwrap_or_default().0.into_iter().collect());
        }
        let CudaBatch { calls, launched } = self.cuda_batch.lock().take().unwrap_or_default();
        let Some(streams) = streams.filter(|_| !calls.is_empty()) else {
            return Ok(Work::default());
        };
        let options = CallOptions { async_op: true, wait, streams: Some(streams) };
        let parts = self.launch(calls, true, streams, options)?;
        Ok(launched.get_or_init(|| parts).iter().cloned().collect())
    }

    /// How many calls have been made, messages too.
    pub fn issued(&self) -> Result<u64> {
        self.group.check_process().map(|()| self.log.lock().issued())
    }

    /// What it is doing and has done. It does not communicate.
    pub fn status(&self) -> Result<Status> {
        self.group.check_process()?;
        let groups = || [&*self.group].into_iter().chain(self.cuda.get().and_then(Cuda::metadata));
        let waited = |rank| groups().map(|group| group.waited_for(rank)).sum();
        let peer = |rank| (self.group.shares_host_with(rank), waited(rank));
        let peers = (0..self.group.rank_info().size).map(peer).collect();
        let waits = groups().flat_map(Group::waits).collect();
        Ok(Status { peers, waits, ..self.log.lock().snapshot() })
    }

    /// Lets pending calls and sends end, for a bounded time, and leaves the group. If
    /// `results_matter`, a call on the GPU that a stream waits for gets its whole timeout.
    pub fn close(&self, results_matter: bool, interrupt: Interrupt<'_>) {
        if let Some(cuda) = self.cuda.get() {
            cuda.close(results_matter, interrupt);
        }
        self.group.close(interrupt);
        if self.group.check_process().is_ok() {
            self.log.lock().sweep();
        }
    }
}

fn no_backend(device: &str) -> Error {
    Error::Value(format!("this group has no backend for {device}; move the tensor"))
}

//! A communicator with a stream of its own, and how a plan gets onto a stream.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::{CallMetadata, OpType};
use ringlet_work::{Deadline, Interrupt, Rank, Result, Work};

use crate::batch::Batch;
use crate::engine::Launch;
use crate::ffi::{Comm, Config, OwnedStream, Patience, Scratch};
use crate::plan::{Plan, Planner};
use crate::replays::Replays;
use crate::wait::poll;
use crate::watchdog::Watchdog;
use crate::work::{GpuWork, Held};
use crate::work_queue::{Tracked, WorkQueue};

/// How many calls the host may be ahead of the GPU. After an abort each kernel that is queued
/// still spins for milliseconds, so this bounds how long a stream takes to come free. It also
/// keeps these calls from filling the driver's queue of about 1,000, and so waiting inside NCCL.
const MAX_UNFINISHED: usize = 256;

pub(crate) struct Communicator {
    pub(crate) comm: Comm,
    /// The other rank, on a pair's communicator.
    pub(crate) partner: Option<Rank>,
    pub(crate) replays: Replays,
    pub(crate) work_queue: WorkQueue,
    /// Held for the whole of a launch or a split.
    state: Mutex<LaunchState>,
    side: Arc<OwnedStream>,
}

#[derive(Default)]
struct LaunchState {
    /// The number of the last collective.
    issued: u64,
    /// The latest work on the side stream, until a call on another stream has waited for it.
    on_side: Option<Arc<GpuWork>>,
    /// Works of the capture under way. No event tells when their memory may go.
    in_capture: Vec<Arc<GpuWork>>,
}

impl Communicator {
    pub(crate) fn new(watchdog: &Watchdog, comm: Comm, partner: Option<Rank>) -> Result<Self> {
        Ok(Self {
            comm,
            partner,
            replays: Replays::default(),
            work_queue: WorkQueue::default(),
            state: Mutex::default(),
            side: Arc::new(watchdog.gpu.new_stream(watchdog.options.high_priority)?),
        })
    }

    /// Enqueues `batch`. An error from before the peers could have noticed leaves the group whole.
    pub(crate) fn launch(
        &self,
        watchdog: &Watchdog,
        batch: Batch,
        launch: &Launch<'_>,
        interrupt: Interrupt<'_>,
    ) -> Result<Arc<GpuWork>> {
        let (gpu, origin, op_type) = (watchdog.gpu, launch.stream, batch.calls[0].op_type());
        self.await_room(watchdog, op_type, interrupt)?;
        let captured = gpu.is_capturing(origin)?;
        // NCCL launches from a thread of its own, to which a per-thread stream means nothing.
        let side = (launch.asynchronous || origin.is_per_thread()).then(|| self.side.clone());
        let stream = side.as_ref().map_or(origin, |side| side.get());
        // First, since what an allocator gives is free only from this point of `origin` on.
        let mut scratch = Scratch::new(gpu, stream, launch.allocator, captured);
        let plan = match self.plan(&batch, &mut scratch) {
            Ok(plan) => plan,
            Err(error) => return scratch.free().and(Err(error)),
        };

        let mut state = self.state.lock();
        if side.is_some() {
            gpu.record(origin)?.block(stream)?;
        } else if let Some(earlier) =
            state.on_side.take().filter(|earlier| !earlier.captured && !captured)
        {
            earlier.order_before(origin)?;
        }
        let seq = (!op_type.is_message()).then_some(state.issued + 1);
        state.issued +=
            batch.metadata.iter().filter(|call| !call.op_type.is_message()).count() as u64;
        let owners = std::mem::take(&mut scratch.owners);
        let gpu_work = Arc::new(GpuWork {
            work: Work::default(),
            op_type,
            seq,
            origin,
            side,
            captured,
            stream_ordered_memory: launch.allocator.is_some(),
            awaited: AtomicBool::new(false),
            end: OnceLock::new(),
            held: Mutex::new(Held { _calls: batch.calls, _scratch: owners }),
        });
        gpu_work.work.start();
        // Tracked first, since NCCL may wait for a peer that never comes.
        let mut metadata = batch.metadata;
        metadata.iter_mut().filter(|_| captured).for_each(CallMetadata::mark_captured);
        let timeout = launch.timeout.unwrap_or_else(|| watchdog.peers.timeout());
        watchdog.track(self, Tracked::new(gpu_work.clone(), metadata, timeout))?;
        let check = &|| watchdog.check_fault();
        let mut enqueued = self.enqueue(&plan, scratch, Patience { check, interrupt });
        if captured {
            enqueued = enqueued.and(gpu.record_in_replays(stream).map(|end| self.replays.add(end)));
        }
        let ended = gpu.record(stream).map(|end| drop(gpu_work.end.set(end)));
        enqueued.and(ended).map_err(|error| {
            watchdog.fail_call(error, gpu_work.site(watchdog.peers.name()), self.partner)
        })?;

        self.remember(&mut state, &gpu_work);
        if !launch.asynchronous {
            gpu_work.order_before(origin)?;
        }
        Ok(gpu_work)
    }

    /// See [`Comm::split`].
    pub(crate) fn split(
        &self,
        color_and_key: (usize, usize),
        config: Config,
        patience: Patience<'_>,
    ) -> Result<Comm> {
        let _no_launch = self.state.lock();
        self.comm.split(color_and_key, config, patience)
    }

    /// Waits for a launch that is under way, after which every work has its end event or never
    /// gets one. Call it once the communicator is gone, which ends such a launch.
    pub(crate) fn await_launch(&self) {
        drop(self.state.lock());
    }

    /// It needs no deadline of its own: the oldest work has one.
    fn await_room(
        &self,
        watchdog: &Watchdog,
        op_type: OpType,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let has_room = || self.work_queue.unfinished() < MAX_UNFINISHED;
        if has_room() {
            return Ok(());
        }
        let ready = || {
            watchdog.sweep();
            watchdog.fault().map(Err).or_else(|| has_room().then_some(Ok(())))
        };
        poll(Deadline::after(Duration::MAX), interrupt, ready).unwrap_or(Ok(())).map_err(|error| {
            watchdog.fail_call(error, watchdog.peers.site(op_type.to_string()), self.partner)
        })
    }

    fn plan(&self, batch: &Batch, scratch: &mut Scratch<'_>) -> Result<Plan> {
        let mut plan = Plan::default();
        for (call, &arithmetic) in batch.calls.iter().zip(&batch.arithmetic) {
            Planner { plan: &mut plan, scratch, call, arithmetic, overlap: batch.overlap }.run()?;
        }
        if let Some(partner) = self.partner {
            let rank_in_pair = usize::from(partner > batch.calls[0].rank_info().rank);
            plan.steps.iter_mut().for_each(|step| step.peer = rank_in_pair);
        }
        Ok(plan)
    }

    fn enqueue(&self, plan: &Plan, scratch: Scratch<'_>, patience: Patience<'_>) -> Result<()> {
        let Scratch { gpu, stream, .. } = scratch;
        // SAFETY: the plan's memory is what the work holds until the GPU is done with it, and the
        // pool's, which is freed on this stream after the last copy.
        unsafe {
            plan.packs.iter().try_for_each(|copy| copy.enqueue(gpu, stream))?;
            self.comm.enqueue(&plan.steps, stream, patience)?;
            let mut after = plan.own_parts.iter().chain(&plan.unpacks);
            after.try_for_each(|copy| copy.enqueue(gpu, stream))?;
        }
        scratch.free()
    }

    fn remember(&self, state: &mut LaunchState, gpu_work: &Arc<GpuWork>) {
        if gpu_work.side.is_some() {
            state.on_side = Some(gpu_work.clone());
        }
        if gpu_work.captured {
            state.in_capture.push(gpu_work.clone());
        } else {
            state.in_capture.clear();
        }
    }
}

//! A communicator with a stream of its own, and how a plan gets onto a stream.
//!
//! A group has one communicator for its collectives and batches, and one for each pair of ranks
//! that passes unbatched messages, so that those need no other rank.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::OpType;
use ringlet_work::{Deadline, Interrupt, Rank, Result, Work};

use crate::batch::Batch;
use crate::engine::Launch;
use crate::ffi::{Comm, Gpu, OwnedStream, Scratch, Step};
use crate::plan::{Plan, Planner};
use crate::wait::{poll, run_on_thread};
use crate::watchdog::Watchdog;
use crate::work::GpuWork;
use crate::work_queue::{Tracked, WorkQueue};

/// How many calls the host may be ahead of the GPU. After an abort each kernel that is queued
/// still spins for milliseconds, so this bounds how long a stream takes to come free. It also
/// keeps these calls from filling the driver's queue of about 1,000, and so waiting inside NCCL.
const MAX_UNFINISHED: usize = 256;

pub(crate) struct Communicator {
    pub(crate) comm: Comm,
    /// The other rank, on a pair's communicator.
    pub(crate) partner: Option<Rank>,
    /// A graph may replay its calls at any time, unseen.
    pub(crate) in_a_graph: AtomicBool,
    pub(crate) work_queue: WorkQueue,
    /// Held for the whole of a launch.
    state: Mutex<LaunchState>,
    side: Arc<OwnedStream>,
}

#[derive(Default)]
struct LaunchState {
    /// The number of the last collective.
    issued: u64,
    /// The sorts of step that NCCL has connected for.
    connected: HashSet<(OpType, usize)>,
    /// The latest work on the side stream, until a call on another stream has waited for it.
    on_side: Option<Arc<GpuWork>>,
    /// Works of the capture under way. No event tells when their memory may go.
    in_capture: Vec<Arc<GpuWork>>,
}

impl Communicator {
    pub(crate) fn new(gpu: &'static Gpu, comm: Comm, partner: Option<Rank>) -> Result<Self> {
        Ok(Self {
            comm,
            partner,
            in_a_graph: AtomicBool::new(false),
            work_queue: WorkQueue::default(),
            state: Mutex::default(),
            side: Arc::new(gpu.new_stream()?),
        })
    }

    /// Enqueues `batch`. An error from before the peers could have noticed leaves the group whole.
    pub(crate) fn launch(
        self: &Arc<Self>,
        watchdog: &Watchdog,
        batch: Batch,
        launch: &Launch,
        interrupt: Interrupt<'_>,
    ) -> Result<Arc<GpuWork>> {
        let (gpu, origin, op_type) = (watchdog.gpu, launch.stream, batch.calls[0].op_type());
        self.await_room(watchdog, op_type, interrupt)?;
        let mut state = self.state.lock();
        let captured = gpu.is_capturing(origin)?;
        // NCCL may be called from another thread, to which a per-thread stream means nothing.
        let side = (launch.asynchronous || origin.is_per_thread()).then(|| self.side.clone());
        let stream = side.as_ref().map_or(origin, |side| side.get());
        if side.is_some() {
            gpu.record(origin)?.block(stream)?;
        } else if let Some(earlier) =
            state.on_side.take().filter(|earlier| !earlier.captured && !captured)
        {
            earlier.order_before(origin)?;
        }

        let mut scratch = Scratch::new(gpu, stream);
        let plan = match self.plan(&batch, &mut scratch) {
            Ok(plan) => plan,
            Err(error) => return scratch.free().and(Err(error)),
        };
        let seq = (!op_type.is_message()).then_some(state.issued + 1);
        state.issued +=
            batch.metadata.iter().filter(|call| !call.op_type.is_message()).count() as u64;
        let gpu_work = Arc::new(GpuWork {
            work: Work::default(),
            op_type,
            seq,
            origin,
            side,
            captured,
            stream_ordered_memory: launch.stream_ordered_memory,
            awaited: AtomicBool::new(false),
            end: OnceLock::new(),
            calls: Mutex::new(batch.calls),
        });
        gpu_work.work.start();
        // Tracked first, since NCCL may wait for a peer that never comes.
        let timeout = launch.timeout.unwrap_or_else(|| watchdog.peers.timeout());
        watchdog.track(self, Tracked::new(gpu_work.clone(), batch.metadata, timeout))?;
        let enqueued = self.enqueue(watchdog, &mut state, plan, scratch, interrupt);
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

    fn plan(&self, batch: &Batch, scratch: &mut Scratch) -> Result<Plan> {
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

    fn enqueue(
        self: &Arc<Self>,
        watchdog: &Watchdog,
        state: &mut LaunchState,
        plan: Plan,
        scratch: Scratch,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let Scratch { gpu, stream, .. } = scratch;
        // SAFETY: the plan's memory is the calls', which the work holds until the GPU is done
        // with it, and the scratch memory, which is freed on this stream after the last copy.
        unsafe {
            plan.packs.iter().try_for_each(|copy| copy.enqueue(gpu, stream))?;
            if state.needs_connect(&plan.steps) {
                let (communicator, steps) = (self.clone(), plan.steps);
                let job = move || {
                    let _context = gpu.enter()?.relax_capture_mode()?;
                    communicator.comm.enqueue(&steps, stream)
                };
                run_on_thread(job, || watchdog.check_abort(interrupt))?;
            } else {
                self.comm.enqueue(&plan.steps, stream)?;
            }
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
            self.in_a_graph.store(true, Ordering::Relaxed);
            state.in_capture.push(gpu_work.clone());
        } else {
            state.in_capture.clear();
        }
    }
}

impl LaunchState {
    /// Whether NCCL may have to connect for `steps`, and so wait for the peers. It connects for
    /// each peer of a message, and for each algorithm, which it picks by size.
    ///
    /// Such a call is made from another thread, so that Ctrl-C ends the wait. A wrong guess costs
    /// only that: the watchdog gets a thread out of NCCL at any fault or timeout.
    fn needs_connect(&mut self, steps: &[Step]) -> bool {
        let sort = |step: &Step| match step.op_type {
            OpType::Send | OpType::Recv => (step.op_type, step.peer),
            _ => (step.op_type, step.count.ilog2() as usize * 16 + step.dtype as usize),
        };
        steps.iter().filter(|step| self.connected.insert(sort(step))).count() > 0
    }
}

//! A communicator with a stream of its own, and how a plan gets onto a stream.
//!
//! A group has one lane for its collectives and batches, and one for each pair of ranks that
//! passes lone messages, so that those need no other rank.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::OpType;
use ringlet_work::{CallSite, Deadline, Interrupt, Rank, Result, Work};

use crate::airspace::{Airspace, Tracked};
use crate::batch::Batch;
use crate::engine::Launch;
use crate::ffi::{Comm, Gpu, OwnedStream, Step, Stream, Verb};
use crate::flight::Flight;
use crate::loans::Loans;
use crate::meeting;
use crate::patience::{errand, poll};
use crate::plan::{Move, Plan, Planner};
use crate::watchdog::Watchdog;

/// How many calls the host may be ahead of the GPU. After an abort each kernel that is queued
/// still spins for milliseconds, so this bounds how long a stream takes to come free. It also
/// keeps these calls from filling the driver's queue of about 1,000, and so waiting inside NCCL.
const MOST_ALOFT: usize = 256;

pub(crate) struct Lane {
    pub(crate) comm: Comm,
    /// The other rank, on a pair's lane.
    pub(crate) partner: Option<Rank>,
    /// A graph may replay its calls at any time, unseen.
    pub(crate) in_a_graph: AtomicBool,
    pub(crate) airspace: Airspace,
    /// Held for the whole of a launch.
    turn: Mutex<Turn>,
    side: Arc<OwnedStream>,
}

#[derive(Default)]
struct Turn {
    collectives: u64,
    /// The sorts of step that NCCL has connected for.
    warm: HashSet<(Verb, usize)>,
    /// The latest flight on the side stream, until a call on another stream has waited for it.
    on_side: Option<Arc<Flight>>,
    /// Flights of the capture under way. No event tells when their memory may go.
    in_capture: Vec<Arc<Flight>>,
}

impl Lane {
    /// The lane of the whole group, or of this rank and `partner`. It waits for the peers.
    pub(crate) fn open(
        dog: &Watchdog,
        partner: Option<Rank>,
        site: &CallSite,
        interrupt: Interrupt<'_>,
    ) -> Result<Self> {
        Ok(Self {
            comm: meeting::join(dog, partner, site, interrupt)?,
            partner,
            in_a_graph: AtomicBool::new(false),
            airspace: Airspace::default(),
            turn: Mutex::default(),
            side: Arc::new(dog.gpu.new_stream()?),
        })
    }

    /// Enqueues `batch`. An error from before the peers could have noticed leaves the group whole.
    pub(crate) fn launch(
        self: &Arc<Self>,
        dog: &Watchdog,
        batch: Batch,
        launch: &Launch,
        interrupt: Interrupt<'_>,
    ) -> Result<Arc<Flight>> {
        let (gpu, origin, op_type) = (dog.gpu, launch.stream, batch.calls[0].op_type());
        self.await_room(dog, op_type, interrupt)?;
        let mut turn = self.turn.lock();
        let captured = gpu.is_capturing(origin)?;
        // NCCL may be called from another thread, to which a per-thread stream means nothing.
        let side = (launch.asynchronous || origin.is_per_thread()).then(|| self.side.clone());
        let stream = side.as_ref().map_or(origin, |side| side.get());
        if side.is_some() {
            gpu.record(origin)?.hold_back(stream)?;
        } else if let Some(earlier) =
            turn.on_side.take().filter(|earlier| !earlier.captured && !captured)
        {
            earlier.order_before(origin)?;
        }

        let mut loans = Loans::new(gpu, stream);
        let plan = match self.plan(&batch, &mut loans) {
            Ok(plan) => plan,
            Err(error) => return loans.repay().and(Err(error)),
        };
        let seq = (!op_type.is_message()).then_some(turn.collectives + 1);
        turn.collectives +=
            batch.metadata_list.iter().filter(|call| !call.op_type().is_message()).count() as u64;
        let flight = Arc::new(Flight {
            work: Work::default(),
            op_type,
            seq,
            origin,
            side,
            captured,
            stream_ordered_memory: launch.stream_ordered_memory,
            awaited: AtomicBool::new(false),
            end: OnceLock::new(),
            hold: Mutex::new(batch.calls),
        });
        flight.work.start();
        // Tracked first, since NCCL may wait for a peer that never comes.
        let timeout = launch.timeout.unwrap_or_else(|| dog.peers.timeout());
        dog.track(self, Tracked::new(flight.clone(), batch.metadata_list, timeout))?;
        let enqueued = self.enqueue(dog, &mut turn, plan, loans, interrupt);
        let ended = gpu.record(stream).map(|end| drop(flight.end.set(end)));
        enqueued
            .and(ended)
            .map_err(|error| dog.give_up(error, flight.site(dog.peers.name()), self.partner))?;

        self.remember(&mut turn, &flight);
        if !launch.asynchronous {
            flight.order_before(origin)?;
        }
        Ok(flight)
    }

    /// Waits for a launch that is under way, after which every flight has its end event or never
    /// gets one. Call it once the communicator is gone, which ends such a launch.
    pub(crate) fn await_launch(&self) {
        drop(self.turn.lock());
    }

    /// It needs no deadline of its own: the oldest flight has one.
    fn await_room(&self, dog: &Watchdog, op_type: OpType, interrupt: Interrupt<'_>) -> Result<()> {
        let has_room = || self.airspace.aloft() < MOST_ALOFT;
        if has_room() {
            return Ok(());
        }
        let ready = || {
            dog.sweep();
            dog.fault().map(Err).or_else(|| has_room().then_some(Ok(())))
        };
        poll(Deadline::after(Duration::MAX), interrupt, ready)
            .unwrap_or(Ok(()))
            .map_err(|error| dog.give_up(error, dog.peers.site(op_type.to_string()), self.partner))
    }

    fn plan(&self, batch: &Batch, loans: &mut Loans) -> Result<Plan> {
        let mut plan = Plan::default();
        for (call, &arithmetic) in batch.calls.iter().zip(&batch.arithmetic) {
            let stage_input = batch.stage_inputs;
            Planner { plan: &mut plan, loans, call, arithmetic, stage_input }.run()?;
        }
        if let Some(partner) = self.partner {
            let rank_in_pair = usize::from(partner > batch.calls[0].rank_info().rank);
            plan.steps.iter_mut().for_each(|step| step.peer = rank_in_pair);
        }
        Ok(plan)
    }

    fn enqueue(
        self: &Arc<Self>,
        dog: &Watchdog,
        turn: &mut Turn,
        plan: Plan,
        loans: Loans,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let Loans { gpu, stream, .. } = loans;
        // SAFETY: the plan's memory is the calls', which the flight holds until the GPU is done
        // with it, and the scratch memory, which is freed on this stream after the last copy.
        unsafe {
            plan.packs.iter().try_for_each(|copy| enqueue_copy(gpu, copy, stream))?;
            if turn.warm_up(&plan.steps) {
                let (lane, steps) = (self.clone(), plan.steps);
                let job = move || {
                    let _inside = gpu.enter()?.beside_captures()?;
                    lane.comm.enqueue(&steps, stream)
                };
                errand(job, || dog.go_on(interrupt))?;
            } else {
                self.comm.enqueue(&plan.steps, stream)?;
            }
            let mut after = plan.own_parts.iter().chain(&plan.unpacks);
            after.try_for_each(|copy| enqueue_copy(gpu, copy, stream))?;
        }
        loans.repay()
    }

    fn remember(&self, turn: &mut Turn, flight: &Arc<Flight>) {
        if flight.side.is_some() {
            turn.on_side = Some(flight.clone());
        }
        if flight.captured {
            self.in_a_graph.store(true, Ordering::Relaxed);
            turn.in_capture.push(flight.clone());
        } else {
            turn.in_capture.clear();
        }
    }
}

impl Turn {
    /// Whether NCCL may have to connect for `steps`, and so wait for the peers. It connects for
    /// each peer of a message, and for each algorithm, which it picks by size.
    ///
    /// Such a call is made from another thread, so that Ctrl-C ends the wait. A wrong guess costs
    /// only that: the watchdog gets a thread out of NCCL at any fault or timeout.
    fn warm_up(&mut self, steps: &[Step]) -> bool {
        let sort = |step: &Step| match step.verb {
            Verb::Send | Verb::Recv => (step.verb, step.peer),
            _ => (step.verb, step.count.ilog2() as usize * 16 + step.dtype as usize),
        };
        steps.iter().filter(|step| self.warm.insert(sort(step))).count() > 0
    }
}

/// # Safety
/// Both sides of the copy are memory of `gpu` until it has run.
unsafe fn enqueue_copy(gpu: &Gpu, copy: &Move, stream: Stream) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match *copy {
            Move::Flat { to, from, len } => gpu.copy(to, from, len, stream),
            Move::Strided(ref copy) => copy.enqueue(gpu, stream),
        }
    }
}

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
use ringlet_call::{Call, Kind, Seat};
use ringlet_work::{Deadline, Error, Interrupt, Rank, Result, Site, Work};
use smallvec::SmallVec;

use crate::arithmetic::Arithmetic;
use crate::engine::Launch;
use crate::ffi::{Comm, Gpu, OwnedStream, Scratch, Step, Stream, UniqueId, Verb};
use crate::flight::{Flight, Hold};
use crate::patience::{errand, poll};
use crate::peers::{Note, Topic, placed_at};
use crate::plan::{Memory, Move, Plan, Planner};
use crate::watchdog::{Airspace, Tracked, Watchdog};

/// How many calls the host may be ahead of the GPU. After an abort each kernel that is queued
/// still spins for milliseconds, so this bounds how long a stream takes to come free. It also
/// keeps these calls from filling the driver's queue of about 1,000, and so waiting inside NCCL.
const MOST_ALOFT: usize = 256;

const NO_PARTNER: &str = "it has not made its side of this first message between the two. On CUDA \
                          a lone send matches only a lone receive, and a batched one a batched one";
const STUCK_IN_INIT: &str = "every rank came, but NCCL could not connect them; NCCL_DEBUG=INFO \
                             shows how far it got";

/// Calls that passed their checks, to be enqueued as one operation.
pub(crate) struct Batch {
    pub(crate) calls: Hold,
    pub(crate) arithmetic: SmallVec<[Arithmetic; 1]>,
    /// What the ranks compare.
    pub(crate) shadows: SmallVec<[Call; 1]>,
    pub(crate) stage_inputs: bool,
}

pub(crate) struct Lane {
    pub(crate) comm: Comm,
    /// The other rank, on a pair's lane.
    pub(crate) partner: Option<Rank>,
    /// A graph may replay its calls at any time, unseen.
    pub(crate) in_a_graph: AtomicBool,
    pub(crate) airspace: Airspace,
    /// Held for the whole of a launch.
    pub(crate) turn: Mutex<Turn>,
    side: Arc<OwnedStream>,
}

#[derive(Default)]
pub(crate) struct Turn {
    collectives: u64,
    /// The sorts of step that NCCL has connected for.
    warm: HashSet<(Verb, usize)>,
    /// The latest flight on the side stream, until a call on another stream has waited for it.
    on_side: Option<Arc<Flight>>,
    /// Flights of the capture under way. No event tells when their memory may go.
    in_capture: Vec<Arc<Flight>>,
}

impl Lane {
    /// Makes the communicator, of the whole group or of this rank and `partner`. The ranks meet
    /// on the CPU side first, where one that is missing can be named.
    pub(crate) fn open(
        dog: &Watchdog,
        partner: Option<Rank>,
        site: &Site,
        interrupt: Interrupt<'_>,
    ) -> Result<Self> {
        let (gpu, Seat { rank, size }) = (dog.gpu, dog.peers.seat());
        let seat = partner.map_or(Seat { rank, size }, |partner| Seat {
            rank: usize::from(rank > partner),
            size: 2,
        });
        let others = dog.others(partner);
        let id = Self::agree_on_id(dog, partner, seat.rank == 0, site, interrupt)?;
        let deadline = Deadline::after(dog.peers.timeout());
        let go_on = || {
            dog.go_on(interrupt)?;
            match dog.peers.lost_among(&others) {
                Some(lost) => Err(placed_at(site.clone(), lost)),
                None if deadline.expired() => {
                    Err(dog.timed_out(site.clone(), &others, deadline, STUCK_IN_INIT))
                }
                None => Ok(()),
            }
        };
        Ok(Self {
            comm: errand(move || Comm::join(gpu, id, seat), go_on)?,
            partner,
            in_a_graph: AtomicBool::new(false),
            airspace: Airspace::default(),
            turn: Mutex::default(),
            side: Arc::new(gpu.new_stream()?),
        })
    }

    fn agree_on_id(
        dog: &Watchdog,
        partner: Option<Rank>,
        leads: bool,
        site: &Site,
        interrupt: Interrupt<'_>,
    ) -> Result<UniqueId> {
        let peers = &*dog.peers;
        let ours = Note::new(if leads { UniqueId::new(dog.gpu.libraries)?.0 } else { [0; _] });
        let theirs = Note::new(ours.bytes());
        let (answers, deadline) = match partner {
            None => (
                vec![theirs.pass(peers, Kind::Broadcast, 0, Topic::Id)?],
                Deadline::after(Duration::MAX),
            ),
            Some(partner) => {
                let sent = ours.pass(peers, Kind::Send, partner, Topic::Id)?;
                let received = theirs.pass(peers, Kind::Recv, partner, Topic::Id)?;
                (vec![sent, received], Deadline::after(peers.timeout()))
            }
        };
        for answer in answers {
            // The group's fault may be seen just before the answer that caused it.
            let ended = || answer().or_else(|| dog.fault().map(Err));
            let placed = || Some(ended()?.map_err(|error| placed_at(site.clone(), error)));
            // The broadcast times out by itself, and knows whom to name.
            let late =
                || Err(dog.timed_out(site.clone(), partner.as_slice(), deadline, NO_PARTNER));
            poll(deadline, interrupt, placed).unwrap_or_else(late)?;
        }
        Ok(UniqueId(if leads { ours } else { theirs }.bytes()))
    }

    /// Enqueues `batch`. An error from before the peers could have noticed leaves the group whole.
    pub(crate) fn launch(
        self: &Arc<Self>,
        dog: &Watchdog,
        batch: Batch,
        launch: &Launch,
        interrupt: Interrupt<'_>,
    ) -> Result<Arc<Flight>> {
        let (gpu, origin, kind) = (dog.gpu, launch.stream, batch.calls[0].kind());
        self.await_room(dog, kind, interrupt)?;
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

        let mut loans = Loans { gpu, stream, scratch: Vec::new() };
        let plan = match self.plan(&batch, &mut loans) {
            Ok(plan) => plan,
            Err(error) => return loans.repay().and(Err(error)),
        };
        let seq = (!kind.is_message()).then_some(turn.collectives + 1);
        turn.collectives +=
            batch.shadows.iter().filter(|call| !call.kind().is_message()).count() as u64;
        let flight = Arc::new(Flight {
            work: Work::default(),
            kind,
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
        dog.track(self, Tracked::new(flight.clone(), batch.shadows, timeout))?;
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

    /// It needs no deadline of its own: the oldest flight has one.
    fn await_room(&self, dog: &Watchdog, kind: Kind, interrupt: Interrupt<'_>) -> Result<()> {
        let has_room = || self.airspace.aloft.load(Ordering::Relaxed) < MOST_ALOFT;
        if has_room() {
            return Ok(());
        }
        let ready = || {
            dog.sweep();
            dog.fault().map(Err).or_else(|| has_room().then_some(Ok(())))
        };
        poll(Deadline::after(Duration::MAX), interrupt, ready).unwrap_or(Ok(())).map_err(|error| {
            let group = dog.peers.name().to_owned();
            dog.give_up(error, Site { group, call: kind.to_string(), seq: None }, self.partner)
        })
    }

    fn plan(&self, batch: &Batch, memory: &mut Loans) -> Result<Plan> {
        let mut plan = Plan::default();
        for (call, &arithmetic) in batch.calls.iter().zip(&batch.arithmetic) {
            let stage_input = batch.stage_inputs;
            Planner { plan: &mut plan, memory, call, arithmetic, stage_input }.run()?;
        }
        if let Some(partner) = self.partner {
            let rank_in_pair = usize::from(partner > batch.calls[0].seat().rank);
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

/// The scratch memory of one launch.
struct Loans {
    gpu: &'static Gpu,
    stream: Stream,
    scratch: Vec<Scratch>,
}

impl Loans {
    fn repay(self) -> Result<()> {
        self.scratch.into_iter().try_for_each(|scratch| scratch.free_after(self.stream))
    }
}

impl Memory for Loans {
    fn scratch(&mut self, len: usize) -> Result<usize> {
        let scratch = self.gpu.scratch(len, self.stream).map_err(|why| {
            Error::System(format!(
                "could not get {len} bytes of GPU memory to lay an array out for NCCL: {why}\n\
                 Pass one contiguous array in place of a list or a strided view, or free some."
            ))
        })?;
        let address = scratch.address;
        self.scratch.push(scratch);
        Ok(address)
    }

    fn spare_byte(&self) -> usize {
        self.gpu.spare_byte
    }
}

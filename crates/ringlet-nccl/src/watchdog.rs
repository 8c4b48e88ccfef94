//! Follows every flight to its end, and aborts the communicators at the first fault.
//!
//! A sweep starts the comparison of new calls between the ranks, finishes the flights that the
//! GPU and the peers are done with, and looks at why the oldest one is not. A thread of its own
//! sweeps all the time, so a launch only has to push onto a list; a caller that waits sweeps too.
//!
//! An aborted kernel ends like any other, and may feed its peers garbage. So a fault is recorded
//! and sent to the peers before the abort, and looked for after an event was seen to happen.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::Call;
use ringlet_work::{Deadline, Error, Interrupt, Rank, Result, Site, TICK, UNINTERRUPTED};
use smallvec::SmallVec;

use crate::ffi::Gpu;
use crate::flight::Flight;
use crate::lane::Lane;
use crate::patience::poll;
use crate::peers::{Answer, Peers, compare, placed_at};

/// Between sweeps while calls are being made; [`TICK`] otherwise.
const BUSY_TICK: Duration = Duration::from_millis(4);
/// When NCCL reports an error, the time to learn of a cause that names a rank.
const CAUSE_MAY_FOLLOW: Duration = Duration::from_millis(250);
/// How long closing waits for NCCL to let go.
const RELEASE_TAKES: Duration = Duration::from_secs(5);

const GPU_STUCK: &str = "every rank made this call, but the GPU has not finished it. Look for a \
                         stuck kernel, or for groups that the ranks use in different orders";
const UNMATCHED: &str = "the GPU has not finished this message. On CUDA a pair's messages run one \
                         at a time, so both must order them alike or use batch_isend_irecv";

/// A flight, and what is known of it so far.
pub(crate) struct Tracked {
    flight: Arc<Flight>,
    shadows: SmallVec<[Call; 1]>,
    /// The comparisons under way.
    answers: Vec<Answer>,
    /// The ranks at the other end, if it holds only messages.
    correspondents: Option<Vec<Rank>>,
    landed: bool,
    timeout: Duration,
    /// Runs from when it is the oldest of its lane.
    deadline: Option<Deadline>,
}

impl Tracked {
    pub(crate) fn new(
        flight: Arc<Flight>,
        shadows: SmallVec<[Call; 1]>,
        timeout: Duration,
    ) -> Self {
        let answers = Vec::new();
        Self {
            flight,
            shadows,
            answers,
            correspondents: None,
            landed: false,
            timeout,
            deadline: None,
        }
    }

    fn start_comparing(&mut self, peers: &dyn Peers, lone: bool) -> Result<()> {
        let other_end = |shadow: &Call| shadow.peer().filter(|_| shadow.kind().is_message());
        self.correspondents = self.shadows.iter().map(other_end).collect();
        for shadow in self.shadows.drain(..) {
            self.answers.push(compare(peers, shadow, lone, self.timeout)?);
        }
        Ok(())
    }

    fn is_agreed(&mut self) -> Result<bool> {
        let mut verdict = Ok(());
        self.answers.retain(|answer| {
            let Some(answer) = answer() else { return true };
            verdict = verdict.clone().and(answer);
            false
        });
        verdict.map(|()| self.answers.is_empty())
    }
}

/// A lane's unfinished flights, oldest first. Launches touch only `new`, so sweeps do not hold
/// them up.
#[derive(Default)]
pub(crate) struct Airspace {
    new: Mutex<Vec<Tracked>>,
    followed: Mutex<VecDeque<Tracked>>,
    /// How many of them the GPU has not been seen to finish.
    pub(crate) aloft: AtomicUsize,
}

/// What a sweep met.
enum Trouble {
    /// A cause, as it is to be reported.
    Fault(Error),
    /// An error from NCCL or the driver, which may be the echo of a fault elsewhere.
    Symptom(Error, Box<Site>),
}

pub(crate) struct Watchdog {
    pub(crate) gpu: &'static Gpu,
    pub(crate) peers: Box<dyn Peers>,
    lanes: Mutex<Vec<Arc<Lane>>>,
    /// What every later call fails with.
    ended: OnceLock<Error>,
    /// The threads that free the communicators.
    reapers: Mutex<Vec<JoinHandle<()>>>,
    launched: AtomicBool,
    /// The engine is gone, so no more calls will come.
    pub(crate) orphaned: AtomicBool,
}

impl Watchdog {
    pub(crate) fn start(gpu: &'static Gpu, peers: Box<dyn Peers>) -> Result<Arc<Self>> {
        let (lanes, ended, reapers, launched, orphaned) = Default::default();
        let dog = Arc::new(Self { gpu, peers, lanes, ended, reapers, launched, orphaned });
        let patrol = dog.clone();
        thread::Builder::new()
            .name("ringlet-watchdog".to_owned())
            .spawn(move || patrol.patrol())
            .map_err(|why| Error::system("start the watchdog's thread", why))?;
        Ok(dog)
    }

    fn patrol(&self) {
        let mut quiet = Deadline::after(Duration::ZERO);
        while self.ended.get().is_none() {
            let orphaned = self.orphaned.load(Ordering::Acquire);
            let busy = self.sweep();
            if orphaned && !busy {
                return self.close();
            }
            if self.launched.swap(false, Ordering::Relaxed) || busy {
                quiet = Deadline::after(Duration::from_secs(1));
            }
            thread::sleep(if quiet.expired() { TICK } else { BUSY_TICK });
        }
    }

    /// Why no call can be made any more.
    pub(crate) fn fault(&self) -> Option<Error> {
        self.ended.get().cloned().or_else(|| self.peers.fault())
    }

    /// Fails if a wait on the host should end.
    pub(crate) fn go_on(&self, interrupt: Interrupt<'_>) -> Result<()> {
        self.fault().or_else(|| interrupt().then_some(Error::Interrupted)).map_or(Ok(()), Err)
    }

    pub(crate) fn timed_out(
        &self,
        site: Site,
        ranks: &[Rank],
        after: Deadline,
        why: &str,
    ) -> Error {
        let mut ranks: Vec<_> = ranks.iter().map(|&rank| self.peers.global_rank(rank)).collect();
        ranks.sort_unstable();
        ranks.dedup();
        Error::PeerTimeout {
            site: site.into(),
            ranks,
            waited: after.allowed(),
            doing: vec![why.to_owned()],
        }
    }

    /// The error for a group that this rank gives up.
    pub(crate) fn aborted(&self, why: &str) -> Error {
        let rank = self.peers.global_rank(self.peers.seat().rank);
        Error::Aborted { group: self.peers.name().to_owned(), rank, why: why.to_owned() }
    }

    pub(crate) fn adopt(&self, lane: Lane) -> Result<Arc<Lane>> {
        let lane = Arc::new(lane);
        let mut lanes = self.lanes.lock();
        if let Some(error) = self.ended.get() {
            self.reap(lane, false, VecDeque::new());
            return Err(error.clone());
        }
        lanes.push(lane.clone());
        Ok(lane)
    }

    pub(crate) fn track(&self, lane: &Lane, tracked: Tracked) -> Result<()> {
        let mut new = lane.airspace.new.lock();
        // `end` takes the list after it has set `ended`, so no flight slips past it.
        self.ended.get().map_or(Ok(()), |error| Err(error.clone()))?;
        lane.airspace.aloft.fetch_add(1, Ordering::Relaxed);
        new.push(tracked);
        self.launched.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Returns whether any flight is unfinished.
    pub(crate) fn sweep(&self) -> bool {
        let lanes = self.lanes.lock().clone();
        let mut busy = false;
        for lane in &lanes {
            match self.sweep_lane(lane) {
                Ok(unfinished) => busy |= unfinished,
                Err(Trouble::Fault(error)) => drop(self.fail(error)),
                Err(Trouble::Symptom(error, site)) => {
                    drop(self.give_up(error, *site, lane.partner))
                }
            }
        }
        busy
    }

    /// Whether some unfinished flight is one whose results the caller counts on.
    pub(crate) fn owes_results(&self) -> bool {
        let is_awaited = |tracked: &Tracked| tracked.flight.awaited.load(Ordering::Relaxed);
        let lanes = self.lanes.lock().clone();
        lanes.iter().any(|lane| lane.airspace.followed.lock().iter().any(is_awaited))
    }

    fn sweep_lane(&self, lane: &Lane) -> Result<bool, Trouble> {
        let site = |tracked: &Tracked| tracked.flight.site(self.peers.name());
        let _inside =
            self.gpu.enter().and_then(|inside| inside.beside_captures()).map_err(Trouble::Fault)?;
        let mut followed = lane.airspace.followed.lock();
        let first_new = followed.len();
        followed.extend(std::mem::take(&mut *lane.airspace.new.lock()));
        let lone = lane.partner.is_some();
        let started = followed
            .range_mut(first_new..)
            .try_for_each(|new| new.start_comparing(&*self.peers, lone));

        for tracked in followed.iter_mut().filter(|tracked| !tracked.landed) {
            tracked.landed = tracked
                .flight
                .has_landed()
                .map_err(|error| Trouble::Symptom(error, site(tracked).into()))?;
            if !tracked.landed {
                break;
            }
            lane.airspace.aloft.fetch_sub(1, Ordering::Relaxed);
            if !tracked.flight.captured {
                tracked.flight.let_go();
            }
        }
        if let Some(fault) = self.fault().or(started.err()) {
            // A comparison that failed tells which of the user's calls the fault was met in.
            let mut verdicts = followed
                .iter_mut()
                .filter_map(|t| t.is_agreed().err().map(|e| placed_at(site(t), e)));
            return Err(Trouble::Fault(verdicts.next().unwrap_or(fault)));
        }
        while let Some(oldest) = followed.front_mut() {
            let agreed = oldest
                .is_agreed()
                .map_err(|error| Trouble::Fault(placed_at(site(oldest), error)))?;
            if !(agreed && oldest.landed) {
                return self.examine(lane, oldest, agreed).map(|()| true);
            }
            oldest.flight.work.finish(Ok(()));
            followed.pop_front();
        }
        if lane.in_a_graph.load(Ordering::Relaxed) {
            let group = self.peers.name().to_owned();
            let site = Site { group, call: "a CUDA graph".to_owned(), seq: None };
            self.check_health(lane, &self.others(lane.partner), &site)?;
        }
        Ok(false)
    }

    /// Looks for a reason why the oldest flight of a lane will never finish.
    fn examine(&self, lane: &Lane, oldest: &mut Tracked, agreed: bool) -> Result<(), Trouble> {
        let deadline = *oldest.deadline.get_or_insert_with(|| Deadline::after(oldest.timeout));
        if deadline.elapsed() < BUSY_TICK {
            return Ok(());
        }
        let site = oldest.flight.site(self.peers.name());
        let needed = oldest.correspondents.clone().unwrap_or_else(|| self.others(None));
        if !oldest.landed {
            self.check_health(lane, &needed, &site)?;
        }
        let why = match oldest.correspondents {
            _ if !deadline.expired() => return Ok(()),
            Some(_) => UNMATCHED,
            None if agreed => GPU_STUCK,
            // The comparison times out by itself, and knows whom to name.
            None => return Ok(()),
        };
        Err(Trouble::Fault(self.timed_out(site, &needed, deadline, why)))
    }

    fn check_health(&self, lane: &Lane, needed: &[Rank], site: &Site) -> Result<(), Trouble> {
        if let Some(lost) = self.peers.lost_among(needed) {
            return Err(Trouble::Fault(placed_at(site.clone(), lost)));
        }
        lane.comm.check_health().map_err(|error| Trouble::Symptom(error, site.clone().into()))
    }

    /// The other ranks of the lane with this `partner`.
    pub(crate) fn others(&self, partner: Option<Rank>) -> Vec<Rank> {
        let seat = self.peers.seat();
        let everyone = || (0..seat.size).filter(|&rank| rank != seat.rank).collect();
        partner.map_or_else(everyone, |partner| vec![partner])
    }

    /// Breaks the group after `error` in the middle of a call, and returns what to raise.
    pub(crate) fn give_up(&self, error: Error, site: Site, partner: Option<Rank>) -> Error {
        match error {
            Error::Interrupted => {
                self.fail(self.aborted(&format!("it was interrupted in {}", site.call)));
                error
            }
            Error::System(symptom) => {
                let ranks = self.others(partner);
                let lost =
                    || self.peers.lost_among(&ranks).map(|lost| placed_at(site.clone(), lost));
                let cause = || self.fault().or_else(lost).map(Ok);
                let cause = poll(Deadline::after(CAUSE_MAY_FOLLOW), UNINTERRUPTED, cause)
                    .and_then(Result::ok);
                let me = self.peers.global_rank(self.peers.seat().rank);
                self.fail(
                    cause.unwrap_or_else(|| {
                        Error::System(format!("{site}, on rank {me}: {symptom}"))
                    }),
                )
            }
            _ => self.fail(error),
        }
    }

    /// Breaks the group and aborts its communicators. Returns the first cause.
    pub(crate) fn fail(&self, error: Error) -> Error {
        if self.ended.set(error.clone()).is_ok() {
            self.peers.fail(error.clone());
            if self.end(&error, false) {
                // The caller may be reading results, and make no further call that could raise.
                log::error!("{error}\nGPU results from the first unfinished call on are invalid.");
            }
        }
        self.ended.get().cloned().unwrap_or(error)
    }

    /// Frees the communicators: in good order, unless that means aborting an unfinished flight.
    pub(crate) fn close(&self) {
        if self.sweep() {
            self.fail(self.aborted("it was closed while its GPU had calls to finish"));
        }
        let closed = self.aborted("it was destroyed");
        if self.ended.set(closed.clone()).is_ok() {
            self.end(&closed, true);
        }
    }

    /// Waits a little for NCCL to let go, so that no thread is inside it if the process exits.
    pub(crate) fn await_release(&self) {
        let done = || self.reapers.lock().iter().all(JoinHandle::is_finished).then_some(Ok(()));
        poll(Deadline::after(RELEASE_TAKES), UNINTERRUPTED, done);
    }

    /// Returns whether any flight was unfinished.
    fn end(&self, error: &Error, in_good_order: bool) -> bool {
        let mut any = false;
        let lanes = std::mem::take(&mut *self.lanes.lock());
        for lane in lanes {
            let mut flights = std::mem::take(&mut *lane.airspace.followed.lock());
            flights.extend(std::mem::take(&mut *lane.airspace.new.lock()));
            for tracked in &flights {
                any |= tracked.flight.work.finish(Err(error.clone()));
            }
            self.reap(lane, in_good_order && flights.is_empty(), flights);
        }
        any
    }

    /// Each communicator goes on a thread of its own, since freeing one may wait for the kernels
    /// of another. The flights keep their memory until the GPU has let go of it.
    fn reap(&self, lane: Arc<Lane>, in_good_order: bool, flights: VecDeque<Tracked>) {
        if in_good_order && lane.in_a_graph.load(Ordering::Relaxed) {
            // NCCL would wait for the graph to be freed, which may be as the process exits.
            return std::mem::forget(lane);
        }
        let gpu = self.gpu;
        let reap = move || {
            if in_good_order { lane.comm.destroy() } else { lane.comm.abort() }?;
            drop(lane.turn.lock());
            let _inside = gpu.enter()?.beside_captures()?;
            for Tracked { flight, .. } in flights {
                while flight.end.get().is_some() && !flight.has_landed()? {
                    thread::sleep(BUSY_TICK);
                }
                flight.let_go();
            }
            Ok(())
        };
        let warn = |error: Error| log::warn!("could not free an NCCL communicator: {error}");
        let builder = thread::Builder::new().name("ringlet-nccl".to_owned());
        match builder.spawn(move || reap().unwrap_or_else(warn)) {
            Ok(reaper) => self.reapers.lock().push(reaper),
            Err(why) => warn(Error::system("start a thread", why)),
        }
    }
}

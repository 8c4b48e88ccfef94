//! A lane's unfinished flights, and the sweep that moves them on.
//!
//! A sweep starts the comparison of new calls between the ranks, finishes the flights that the
//! GPU and the peers are done with, and looks at why the oldest one is not. A launch only has to
//! push onto a list.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::Call;
use ringlet_work::{CallSite, Deadline, Error, Rank, Result};
use smallvec::SmallVec;

use crate::flight::Flight;
use crate::lane::Lane;
use crate::notes::compare;
use crate::peers::{Answer, Peers, placed_at};
use crate::watchdog::{BUSY_TICK, Watchdog};

const GPU_STUCK: &str = "every rank made this call, but the GPU has not finished it. Look for a \
                         stuck kernel, or for groups that the ranks use in different orders";
const UNMATCHED: &str = "the GPU has not finished this message. On CUDA a pair's messages run one \
                         at a time, so both must order them alike or use batch_isend_irecv";

/// A flight, and what is known of it so far.
pub(crate) struct Tracked {
    pub(crate) flight: Arc<Flight>,
    metadata_list: SmallVec<[Call; 1]>,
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
        metadata_list: SmallVec<[Call; 1]>,
        timeout: Duration,
    ) -> Self {
        Self {
            flight,
            metadata_list,
            answers: Vec::new(),
            correspondents: None,
            landed: false,
            timeout,
            deadline: None,
        }
    }

    fn start_comparing(&mut self, peers: &dyn Peers, lone: bool) -> Result<()> {
        let other_end =
            |metadata: &Call| metadata.peer().filter(|_| metadata.op_type().is_message());
        self.correspondents = self.metadata_list.iter().map(other_end).collect();
        for metadata in self.metadata_list.drain(..) {
            self.answers.push(compare(peers, metadata, lone, self.timeout)?);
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
    aloft: AtomicUsize,
}

impl Airspace {
    pub(crate) fn aloft(&self) -> usize {
        self.aloft.load(Ordering::Relaxed)
    }

    /// Adds a flight unless `ended` is set. Whoever sets that calls [`Self::clear`] afterwards, so
    /// no flight slips past both.
    pub(crate) fn admit(&self, tracked: Tracked, ended: &OnceLock<Error>) -> Result<()> {
        let mut new = self.new.lock();
        ended.get().map_or(Ok(()), |error| Err(error.clone()))?;
        self.aloft.fetch_add(1, Ordering::Relaxed);
        new.push(tracked);
        Ok(())
    }

    /// Takes every flight out, oldest first.
    pub(crate) fn clear(&self) -> VecDeque<Tracked> {
        // Held throughout, or a sweep could move a flight into the list that is emptied first.
        let mut followed = self.followed.lock();
        let mut flights = std::mem::take(&mut *followed);
        flights.extend(std::mem::take(&mut *self.new.lock()));
        flights
    }

    /// Whether a stream of the caller's waits for one of the flights that a sweep has seen.
    pub(crate) fn is_awaited(&self) -> bool {
        self.followed.lock().iter().any(|tracked| tracked.flight.awaited.load(Ordering::Relaxed))
    }
}

/// What a sweep met.
pub(crate) enum Trouble {
    /// A cause, as it is to be reported.
    Fault(Error),
    /// An error from NCCL or the driver, which may be the echo of a fault elsewhere.
    Symptom(Error, Box<CallSite>),
}

/// Returns whether any flight of `lane` is unfinished.
pub(crate) fn sweep(dog: &Watchdog, lane: &Lane) -> Result<bool, Trouble> {
    let peers = &*dog.peers;
    let site = |tracked: &Tracked| tracked.flight.site(peers.name());
    let _inside =
        dog.gpu.enter().and_then(|inside| inside.beside_captures()).map_err(Trouble::Fault)?;
    let mut followed = lane.airspace.followed.lock();
    let first_new = followed.len();
    followed.extend(std::mem::take(&mut *lane.airspace.new.lock()));
    let lone = lane.partner.is_some();
    let started =
        followed.range_mut(first_new..).try_for_each(|new| new.start_comparing(peers, lone));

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
    if let Some(fault) = dog.fault().or(started.err()) {
        // A comparison that failed tells which of the user's calls the fault was met in.
        let mut verdicts = followed.iter_mut().filter_map(|tracked| {
            tracked.is_agreed().err().map(|error| placed_at(site(tracked), error))
        });
        return Err(Trouble::Fault(verdicts.next().unwrap_or(fault)));
    }
    while let Some(oldest) = followed.front_mut() {
        let agreed =
            oldest.is_agreed().map_err(|error| Trouble::Fault(placed_at(site(oldest), error)))?;
        if !(agreed && oldest.landed) {
            return examine(peers, lane, oldest, agreed).map(|()| true);
        }
        oldest.flight.work.finish(Ok(()));
        followed.pop_front();
    }
    if lane.in_a_graph.load(Ordering::Relaxed) {
        let site = peers.site("a CUDA graph");
        check_health(peers, lane, &peers.others(lane.partner), &site)?;
    }
    Ok(false)
}

/// Looks for a reason why the oldest flight of a lane will never finish.
fn examine(
    peers: &dyn Peers,
    lane: &Lane,
    oldest: &mut Tracked,
    agreed: bool,
) -> Result<(), Trouble> {
    let deadline = *oldest.deadline.get_or_insert_with(|| Deadline::after(oldest.timeout));
    if deadline.elapsed() < BUSY_TICK {
        return Ok(());
    }
    let site = oldest.flight.site(peers.name());
    let needed = oldest.correspondents.clone().unwrap_or_else(|| peers.others(None));
    if !oldest.landed {
        check_health(peers, lane, &needed, &site)?;
    }
    let why = match oldest.correspondents {
        _ if !deadline.expired() => return Ok(()),
        Some(_) => UNMATCHED,
        None if agreed => GPU_STUCK,
        // The comparison times out by itself, and knows whom to name.
        None => return Ok(()),
    };
    Err(Trouble::Fault(peers.timed_out(site, &needed, deadline, why)))
}

fn check_health(
    peers: &dyn Peers,
    lane: &Lane,
    needed: &[Rank],
    site: &CallSite,
) -> Result<(), Trouble> {
    if let Some(lost) = peers.lost_among(needed) {
        return Err(Trouble::Fault(placed_at(site.clone(), lost)));
    }
    lane.comm.check_health().map_err(|error| Trouble::Symptom(error, site.clone().into()))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn no_sweep_gets_in_while_the_flights_are_taken_out() {
        let airspace = Airspace::default();
        thread::scope(|scope| {
            let _launch = airspace.new.lock();
            scope.spawn(|| airspace.clear().len());
            let (deadline, mut seen_locked) = (Deadline::after(Duration::from_secs(10)), 0);
            while seen_locked < 3 {
                assert!(!deadline.expired());
                seen_locked += usize::from(airspace.followed.is_locked());
                thread::sleep(BUSY_TICK);
            }
        });
    }
}

//! A communicator's unfinished works, and the sweep that moves them on.
//!
//! A sweep starts the comparison of new calls between the ranks, finishes the works that the
//! GPU and the peers are done with, and looks at why the oldest one is not. A launch only has to
//! push onto a list.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::CallMetadata;
use ringlet_work::{CallSite, Deadline, Error, Rank, Result};
use smallvec::SmallVec;

use crate::communicator::Communicator;
use crate::out_of_band::compare;
use crate::peers::{Completion, Peers, at_site};
use crate::watchdog::{BUSY_TICK, Watchdog};
use crate::work::GpuWork;

const GPU_STUCK: &str = "every rank made this call, but the GPU has not finished it. Look for a \
                         stuck kernel, or for groups that the ranks use in different orders";
const UNMATCHED: &str = "the GPU has not finished this message. On CUDA a pair's messages run one \
                         at a time, so both must order them alike or use batch_isend_irecv";

/// A work, and what is known of it so far.
pub(crate) struct Tracked {
    pub(crate) gpu_work: Arc<GpuWork>,
    metadata: SmallVec<[CallMetadata; 1]>,
    /// The comparisons under way.
    completions: Vec<Completion>,
    /// The ranks at the other end, if it holds only messages.
    message_peers: Option<Vec<Rank>>,
    gpu_done: bool,
    timeout: Duration,
    /// Runs from when it is the oldest of its communicator.
    deadline: Option<Deadline>,
}

impl Tracked {
    pub(crate) fn new(
        gpu_work: Arc<GpuWork>,
        metadata: SmallVec<[CallMetadata; 1]>,
        timeout: Duration,
    ) -> Self {
        Self {
            gpu_work,
            metadata,
            completions: Vec::new(),
            message_peers: None,
            gpu_done: false,
            timeout,
            deadline: None,
        }
    }

    fn start_comparing(&mut self, peers: &Arc<dyn Peers>, unbatched: bool) -> Result<()> {
        let other_end = |call: &CallMetadata| call.peer.filter(|_| call.op_type.is_message());
        self.message_peers = self.metadata.iter().map(other_end).collect();
        for metadata in self.metadata.drain(..) {
            self.completions.push(compare(peers, metadata, unbatched, self.timeout)?);
        }
        Ok(())
    }

    fn is_agreed(&mut self) -> Result<bool> {
        let mut outcome = Ok(());
        self.completions.retain(|completion| {
            let Some(completion) = completion() else { return true };
            outcome = outcome.clone().and(completion);
            false
        });
        outcome.map(|()| self.completions.is_empty())
    }
}

/// A communicator's unfinished works, oldest first. Launches touch only `new`, so sweeps do not
/// hold them up.
#[derive(Default)]
pub(crate) struct WorkQueue {
    new: Mutex<Vec<Tracked>>,
    tracking: Mutex<VecDeque<Tracked>>,
    /// How many of them the GPU has not been seen to finish.
    unfinished: AtomicUsize,
}

impl WorkQueue {
    pub(crate) fn unfinished(&self) -> usize {
        self.unfinished.load(Ordering::Relaxed)
    }

    /// Adds a work unless `ended` is set. Whoever sets that calls [`Self::clear`] afterwards, so
    /// no work slips past both.
    pub(crate) fn admit(&self, tracked: Tracked, ended: &OnceLock<Error>) -> Result<()> {
        let mut new = self.new.lock();
        ended.get().map_or(Ok(()), |error| Err(error.clone()))?;
        self.unfinished.fetch_add(1, Ordering::Relaxed);
        new.push(tracked);
        Ok(())
    }

    /// Takes every work out, oldest first.
    pub(crate) fn clear(&self) -> VecDeque<Tracked> {
        // Held throughout, or a sweep could move a work into the list that is emptied first.
        let mut tracking = self.tracking.lock();
        let mut works = std::mem::take(&mut *tracking);
        works.extend(std::mem::take(&mut *self.new.lock()));
        works
    }

    /// Whether a stream of the caller's waits for one of the works that a sweep has seen.
    pub(crate) fn is_awaited(&self) -> bool {
        self.tracking.lock().iter().any(|tracked| tracked.gpu_work.awaited.load(Ordering::Relaxed))
    }
}

/// What a sweep met.
pub(crate) enum Failure {
    /// A cause, as it is to be reported.
    Fault(Error),
    /// An error from NCCL or the driver, which may be the echo of a fault elsewhere.
    Library(Error, Box<CallSite>),
}

/// Returns whether any work of `communicator` is unfinished.
pub(crate) fn sweep(watchdog: &Watchdog, communicator: &Communicator) -> Result<bool, Failure> {
    let peers = &*watchdog.peers;
    let site = |tracked: &Tracked| tracked.gpu_work.site(peers.name());
    let _context = watchdog
        .gpu
        .enter()
        .and_then(|context| context.relax_capture_mode())
        .map_err(Failure::Fault)?;
    let mut tracking = communicator.work_queue.tracking.lock();
    let first_new = tracking.len();
    tracking.extend(std::mem::take(&mut *communicator.work_queue.new.lock()));
    let unbatched = communicator.partner.is_some();
    let started = tracking
        .range_mut(first_new..)
        .try_for_each(|new| new.start_comparing(&watchdog.peers, unbatched));

    for tracked in tracking.iter_mut().filter(|tracked| !tracked.gpu_done) {
        tracked.gpu_done = tracked
            .gpu_work
            .is_gpu_done()
            .map_err(|error| Failure::Library(error, site(tracked).into()))?;
        if !tracked.gpu_done {
            break;
        }
        communicator.work_queue.unfinished.fetch_sub(1, Ordering::Relaxed);
        if !tracked.gpu_work.captured {
            tracked.gpu_work.release();
        }
    }
    if let Some(fault) = watchdog.fault().or(started.err()) {
        // A comparison that failed tells which of the user's calls the fault was met in.
        let mut outcomes = tracking.iter_mut().filter_map(|tracked| {
            tracked.is_agreed().err().map(|error| at_site(site(tracked), error))
        });
        return Err(Failure::Fault(outcomes.next().unwrap_or(fault)));
    }
    while let Some(oldest) = tracking.front_mut() {
        let agreed =
            oldest.is_agreed().map_err(|error| Failure::Fault(at_site(site(oldest), error)))?;
        if !(agreed && oldest.gpu_done) {
            return examine(peers, communicator, oldest, agreed).map(|()| true);
        }
        oldest.gpu_work.work.finish(Ok(()));
        tracking.pop_front();
    }
    if communicator.replays.are_possible() {
        examine_replays(peers, communicator)?;
    }
    Ok(false)
}

/// A rank that has left in good order is no fault in itself, as there may be no further replay.
fn examine_replays(peers: &dyn Peers, communicator: &Communicator) -> Result<(), Failure> {
    let (site, others) = (peers.site("a CUDA graph"), peers.others(communicator.partner));
    check_health(peers, communicator, &others, &site)?;
    let Some(gone) = peers.gone_among(&others) else { return Ok(()) };
    match communicator.replays.are_stuck(peers.timeout()) {
        Ok(false) => Ok(()),
        Ok(true) => Err(Failure::Fault(at_site(site, gone))),
        Err(error) => Err(Failure::Library(error, site.into())),
    }
}

/// Looks for a reason why the oldest work of a communicator will never finish.
fn examine(
    peers: &dyn Peers,
    communicator: &Communicator,
    oldest: &mut Tracked,
    agreed: bool,
) -> Result<(), Failure> {
    let deadline = *oldest.deadline.get_or_insert_with(|| Deadline::after(oldest.timeout));
    if deadline.elapsed() < BUSY_TICK {
        return Ok(());
    }
    let site = oldest.gpu_work.site(peers.name());
    let needed = oldest.message_peers.clone().unwrap_or_else(|| peers.others(None));
    if !oldest.gpu_done {
        check_health(peers, communicator, &needed, &site)?;
    }
    let why = match oldest.message_peers {
        _ if !deadline.expired() => return Ok(()),
        Some(_) => UNMATCHED,
        None if agreed => GPU_STUCK,
        // The comparison times out by itself, and knows whom to name.
        None => return Ok(()),
    };
    Err(Failure::Fault(peers.timed_out(site, &needed, deadline, why)))
}

fn check_health(
    peers: &dyn Peers,
    communicator: &Communicator,
    needed: &[Rank],
    site: &CallSite,
) -> Result<(), Failure> {
    if let Some(lost) = peers.lost_among(needed) {
        return Err(Failure::Fault(at_site(site.clone(), lost)));
    }
    communicator.comm.check_health().map_err(|error| Failure::Library(error, site.clone().into()))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn no_sweep_gets_in_while_the_works_are_taken_out() {
        let work_queue = WorkQueue::default();
        thread::scope(|scope| {
            let _launch = work_queue.new.lock();
            scope.spawn(|| work_queue.clear().len());
            let (deadline, mut seen_locked) = (Deadline::after(Duration::from_secs(10)), 0);
            while seen_locked < 3 {
                assert!(!deadline.expired());
                seen_locked += usize::from(work_queue.tracking.is_locked());
                thread::sleep(BUSY_TICK);
            }
        });
    }
}

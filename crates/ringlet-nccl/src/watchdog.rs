//! Follows every work to its end, and aborts the communicators at the first fault.
//!
//! A thread of its own sweeps the communicators all the time, and a caller that waits sweeps too.
//!
//! An aborted kernel ends like any other, and may feed its peers garbage. So a fault is recorded
//! and sent to the peers before the abort, and looked for after an event was seen to happen.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_work::{CallSite, Deadline, Error, Rank, Result, TICK, UNINTERRUPTED};

use crate::communicator::Communicator;
use crate::engine::Options;
use crate::ffi::Gpu;
use crate::peers::{Peers, at_site};
use crate::wait::poll;
use crate::work_queue::{self, Failure, Tracked};
use crate::{release, unseen};

/// Between sweeps while calls are being made; [`TICK`] otherwise.
pub(crate) const BUSY_TICK: Duration = Duration::from_millis(4);
/// How long after the last call the sweeps stay that frequent.
const STAYS_BUSY: Duration = Duration::from_secs(1);
/// When NCCL reports an error, the time to learn of a cause that names a rank.
const CAUSE_MAY_FOLLOW: Duration = Duration::from_millis(250);

/// Each communicator, with its unfinished works.
type Queues = Vec<(Arc<Communicator>, VecDeque<Tracked>)>;

pub(crate) struct Watchdog {
    pub(crate) gpu: &'static Gpu,
    pub(crate) peers: Arc<dyn Peers>,
    pub(crate) options: Options,
    communicators: Mutex<Vec<Arc<Communicator>>>,
    /// What every later call fails with.
    ended: OnceLock<Error>,
    /// Held while `ended` is set and acted on, so that no process exits half way through.
    ending: Mutex<()>,
    launched: AtomicBool,
    /// The engine is gone, so no more calls will come.
    pub(crate) orphaned: AtomicBool,
}

impl Watchdog {
    pub(crate) fn start(
        gpu: &'static Gpu,
        peers: Arc<dyn Peers>,
        options: Options,
    ) -> Result<Arc<Self>> {
        let (communicators, ended, ending, launched, orphaned) = Default::default();
        let watchdog = Arc::new(Self {
            gpu,
            peers,
            options,
            communicators,
            ended,
            ending,
            launched,
            orphaned,
        });
        let run = watchdog.clone();
        thread::Builder::new()
            .name("ringlet-watchdog".to_owned())
            .spawn(move || run.run())
            .map_err(|why| Error::system("start the watchdog's thread", why))?;
        Ok(watchdog)
    }

    fn run(&self) {
        let mut quiet = Deadline::after(Duration::ZERO);
        while self.ended.get().is_none() {
            let orphaned = self.orphaned.load(Ordering::Acquire);
            let busy = self.sweep();
            if orphaned && !busy {
                return self.close();
            }
            if self.launched.swap(false, Ordering::Relaxed) || busy {
                quiet = Deadline::after(STAYS_BUSY);
            }
            thread::sleep(if quiet.expired() { TICK } else { BUSY_TICK });
        }
    }

    /// Why no call can be made any more.
    pub(crate) fn fault(&self) -> Option<Error> {
        self.ended.get().cloned().or_else(|| self.peers.fault())
    }

    pub(crate) fn check_fault(&self) -> Result<()> {
        self.fault().map_or(Ok(()), Err)
    }

    pub(crate) fn adopt(&self, communicator: Communicator) -> Result<Arc<Communicator>> {
        let communicator = Arc::new(communicator);
        let mut communicators = self.communicators.lock();
        if let Some(error) = self.ended.get() {
            self.abort(communicator, VecDeque::new(), error);
            return Err(error.clone());
        }
        communicators.push(communicator.clone());
        Ok(communicator)
    }

    pub(crate) fn track(&self, communicator: &Communicator, tracked: Tracked) -> Result<()> {
        communicator.work_queue.admit(tracked, &self.ended)?;
        self.launched.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Returns whether any work is unfinished.
    pub(crate) fn sweep(&self) -> bool {
        let communicators = self.communicators.lock().clone();
        let mut busy = false;
        for communicator in &communicators {
            match work_queue::sweep(self, communicator) {
                Ok(unfinished) => busy |= unfinished,
                Err(Failure::Fault(error)) => drop(self.fail(error)),
                Err(Failure::Library(error, site)) => {
                    drop(self.fail_call(error, *site, communicator.partner))
                }
            }
        }
        busy
    }

    /// Whether some unfinished work is one whose results the caller counts on.
    pub(crate) fn owes_results(&self) -> bool {
        let communicators = self.communicators.lock().clone();
        communicators.iter().any(|communicator| communicator.work_queue.is_awaited())
    }

    /// Breaks the group after `error` in the middle of a call, and returns what to raise.
    pub(crate) fn fail_call(&self, error: Error, site: CallSite, partner: Option<Rank>) -> Error {
        match error {
            Error::Interrupted => {
                self.fail(self.peers.aborted(&format!("it was interrupted in {}", site.call)));
                error
            }
            Error::System(cause_text) => {
                let ranks = self.peers.others(partner);
                let lost = || self.peers.lost_among(&ranks).map(|lost| at_site(site.clone(), lost));
                let cause = || self.fault().or_else(lost).map(Ok);
                let cause = poll(Deadline::after(CAUSE_MAY_FOLLOW), UNINTERRUPTED, cause)
                    .and_then(Result::ok);
                let number = site.seq.map(|seq| format!(" #{seq}")).unwrap_or_default();
                let own = || Error::System(format!("in {}{number}, {cause_text}", site.call));
                self.fail(cause.unwrap_or_else(own))
            }
            _ => self.fail(error),
        }
    }

    /// Breaks the group and aborts its communicators. Returns the first cause.
    fn fail(&self, error: Error) -> Error {
        let me = self.peers.named(&[self.peers.rank_info().rank]);
        let error = error.on_rank(self.peers.name(), me);
        let _ending = self.ending.lock();
        if self.ended.set(error.clone()).is_ok() {
            let first_cause = self.peers.fail(error.clone());
            let queues = self.take_queues();
            self.report(&queues, [error.clone(), first_cause]);
            for (communicator, works) in queues {
                self.abort(communicator, works, &error);
            }
        }
        self.ended.get().cloned().unwrap_or(error)
    }

    /// Frees the communicators: in good order, unless that means aborting an unfinished work.
    pub(crate) fn close(&self) {
        if self.sweep() {
            self.fail(self.peers.aborted("it was closed while its GPU had calls to finish"));
        }
        let closed = self.peers.aborted("it was destroyed");
        let _ending = self.ending.lock();
        if self.ended.set(closed.clone()).is_ok() {
            for (communicator, works) in self.take_queues() {
                if works.is_empty() {
                    release::destroy(communicator, self.peers.timeout());
                } else {
                    self.abort(communicator, works, &closed);
                }
            }
        }
    }

    fn take_queues(&self) -> Queues {
        let communicators = std::mem::take(&mut *self.communicators.lock());
        let works: Vec<_> = communicators.iter().map(|it| it.work_queue.clear()).collect();
        communicators.into_iter().zip(works).collect()
    }

    /// Speaks up before the abort sets the streams free, and the program reads what they hold.
    fn report(&self, queues: &Queues, forms: [Error; 2]) {
        let me = self.peers.named(&[self.peers.rank_info().rank]);
        let is_own_doing = matches!(&forms[0], Error::Aborted { rank, .. } if *rank == me);
        let in_a_graph = queues.iter().any(|(it, _)| it.replays.are_possible());
        if queues.iter().all(|(_, works)| works.is_empty()) && (is_own_doing || !in_a_graph) {
            return;
        }
        let what = if in_a_graph { ", and those of any replay of a CUDA graph," } else { "" };
        unseen::print(format_args!(
            "{}\nOn {me}, GPU results from the first unfinished call on{what} are invalid.",
            forms[0]
        ));
        // A peer that closes first aborts, say, a receive that was never meant to end.
        let mut works = queues.iter().flat_map(|(_, works)| works);
        let is_in_use = in_a_graph || works.any(|it| it.gpu_work.awaited.load(Ordering::Relaxed));
        let is_harmless = !is_in_use && matches!(forms[0], Error::Aborted { .. });
        if self.options.exits_on_fault && !is_own_doing && !is_harmless {
            unseen::insist(forms, in_a_graph);
        }
    }

    fn abort(&self, communicator: Arc<Communicator>, works: VecDeque<Tracked>, error: &Error) {
        for tracked in &works {
            tracked.gpu_work.work.finish(Err(error.clone()));
        }
        let cause = self.options.exits_on_fault.then(|| error.clone());
        release::abort(self.gpu, communicator, works, move || {
            if let Some(cause) = cause {
                unseen::print(cause);
                unseen::end_process("a thread is stuck in a blocking NCCL communicator");
            }
        });
    }
}

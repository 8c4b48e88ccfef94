//! Follows every work to its end, and aborts the communicators at the first fault.
//!
//! A thread of its own sweeps the communicators all the time, and a caller that waits sweeps too.
//!
//! An aborted kernel ends like any other, and may feed its peers garbage. So a fault is recorded
//! and sent to the peers before the abort, and looked for after an event was seen to happen.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_work::{CallSite, Deadline, Error, Interrupt, Rank, Result, TICK, UNINTERRUPTED};

use crate::communicator::Communicator;
use crate::ffi::Gpu;
use crate::peers::{Peers, at_site};
use crate::wait::poll;
use crate::work_queue::{self, Failure, Tracked};

/// Between sweeps while calls are being made; [`TICK`] otherwise.
pub(crate) const BUSY_TICK: Duration = Duration::from_millis(4);
/// How long after the last call the sweeps stay that frequent.
const STAYS_BUSY: Duration = Duration::from_secs(1);
/// When NCCL reports an error, the time to learn of a cause that names a rank.
const CAUSE_MAY_FOLLOW: Duration = Duration::from_millis(250);
/// How long closing waits for NCCL to let go.
const RELEASE_TAKES: Duration = Duration::from_secs(5);

pub(crate) struct Watchdog {
    pub(crate) gpu: &'static Gpu,
    pub(crate) peers: Arc<dyn Peers>,
    communicators: Mutex<Vec<Arc<Communicator>>>,
    /// What every later call fails with.
    ended: OnceLock<Error>,
    /// The threads that free the communicators.
    destroyers: Mutex<Vec<JoinHandle<()>>>,
    launched: AtomicBool,
    /// The engine is gone, so no more calls will come.
    pub(crate) orphaned: AtomicBool,
}

impl Watchdog {
    pub(crate) fn start(gpu: &'static Gpu, peers: Arc<dyn Peers>) -> Result<Arc<Self>> {
        let (communicators, ended, destroyers, launched, orphaned) = Default::default();
        let watchdog =
            Arc::new(Self { gpu, peers, communicators, ended, destroyers, launched, orphaned });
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

    /// Fails if a wait on the host should end.
    pub(crate) fn check_abort(&self, interrupt: Interrupt<'_>) -> Result<()> {
        self.fault().or_else(|| interrupt().then_some(Error::Interrupted)).map_or(Ok(()), Err)
    }

    pub(crate) fn adopt(&self, communicator: Communicator) -> Result<Arc<Communicator>> {
        let communicator = Arc::new(communicator);
        let mut communicators = self.communicators.lock();
        if let Some(error) = self.ended.get() {
            self.destroy(communicator, false, VecDeque::new());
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
        if self.ended.set(error.clone()).is_ok() {
            self.peers.fail(error.clone());
            if self.end(&error, false) {
                // The caller may be reading results, and make no further call that could raise.
                log::error!("{error}\nGPU results from the first unfinished call on are invalid.");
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
        if self.ended.set(closed.clone()).is_ok() {
            self.end(&closed, true);
        }
    }

    /// Waits a little for NCCL to let go, so that no thread is inside it if the process exits.
    pub(crate) fn await_release(&self) {
        let done = || self.destroyers.lock().iter().all(JoinHandle::is_finished).then_some(Ok(()));
        poll(Deadline::after(RELEASE_TAKES), UNINTERRUPTED, done);
    }

    /// Returns whether any work was unfinished.
    fn end(&self, error: &Error, in_good_order: bool) -> bool {
        let mut any = false;
        let communicators = std::mem::take(&mut *self.communicators.lock());
        for communicator in communicators {
            let works = communicator.work_queue.clear();
            for tracked in &works {
                any |= tracked.gpu_work.work.finish(Err(error.clone()));
            }
            self.destroy(communicator, in_good_order && works.is_empty(), works);
        }
        any
    }

    /// Each communicator goes on a thread of its own, since freeing one may wait for the kernels
    /// of another. The works keep their memory until the GPU has let go of it.
    fn destroy(
        &self,
        communicator: Arc<Communicator>,
        in_good_order: bool,
        works: VecDeque<Tracked>,
    ) {
        if in_good_order && communicator.in_a_graph.load(Ordering::Relaxed) {
            // NCCL would wait for the graph to be freed, which may be as the process exits.
            return std::mem::forget(communicator);
        }
        let gpu = self.gpu;
        let destroy = move || {
            if in_good_order { communicator.comm.destroy() } else { communicator.comm.abort() }?;
            communicator.await_launch();
            let _context = gpu.enter()?.relax_capture_mode()?;
            for Tracked { gpu_work, .. } in works {
                let is_free = || Ok(gpu_work.end.get().is_none() || gpu_work.is_gpu_done()?);
                let freed = || is_free().map(|free| free.then_some(())).transpose();
                poll(Deadline::after(Duration::MAX), UNINTERRUPTED, freed).transpose()?;
                gpu_work.release();
            }
            Ok(())
        };
        let warn = |error: Error| log::warn!("could not free an NCCL communicator: {error}");
        let builder = thread::Builder::new().name("ringlet-nccl".to_owned());
        match builder.spawn(move || destroy().unwrap_or_else(warn)) {
            Ok(destroyer) => self.destroyers.lock().push(destroyer),
            Err(why) => warn(Error::system("start a thread", why)),
        }
    }
}

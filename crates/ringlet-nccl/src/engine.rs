//! A group's engine for one GPU, and which of its communicators a call takes.
//!
//! A group has one for its collectives and batches. As in torch, that one carries the lone messages
//! too if it was made eagerly. Otherwise each pair of ranks makes its own for them, so that they
//! need no other rank.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::{Call, Device, RankInfo};
use ringlet_work::{Deadline, Error, Interrupt, Rank, Result};

use crate::arithmetic::Arithmetic;
use crate::batch::{Batch, check_messages_to_self};
use crate::communicator::Communicator;
use crate::ffi::{Allocator, Comm, Config, Gpu, Stream};
use crate::init::Meeting;
use crate::peers::Peers;
use crate::pending::Pending;
use crate::release;
use crate::wait::poll;
use crate::watchdog::Watchdog;

/// What closing allows the calls whose results nobody counts on.
const FLUSH_TIME: Duration = Duration::from_secs(5);

/// What a group's user has chosen.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// For its communicators.
    pub config: Config,
    /// Whether asynchronous calls get the GPU before other kernels do.
    pub high_priority: bool,
    /// Whether a fault that the program does not see may end the process, or change its status.
    pub exits_on_fault: bool,
}

/// How a call is to be enqueued.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// The caller's stream. The call comes after all that is on it now.
    pub stream: Stream,
    /// Whether to run beside `stream`, until [`Pending::order_before`], and not on it.
    pub asynchronous: bool,
    /// What the buffers come from, if it gives freed memory only to later work on `stream`, as
    /// torch's does. They are then let go as soon as `stream` is behind the call, and scratch memory
    /// comes from it too.
    pub allocator: Option<&'a Allocator>,
    /// In place of the group's timeout.
    pub timeout: Option<Duration>,
}

/// The way that some calls take.
#[derive(Clone)]
pub enum Route {
    /// See [`Engine::run`].
    Nccl(Carrier),
    /// Some of the ranks share a GPU. See [`Stager`](crate::Stager).
    Host,
}

/// One of an engine's communicators.
#[derive(Clone)]
pub struct Carrier(Arc<Communicator>);

type Slot = Mutex<Option<Route>>;

/// Runs one rank's calls on CUDA memory, for one group. If it is dropped without
/// [`Engine::close`], its calls go on, and the watchdog closes it after the last.
pub struct Engine {
    watchdog: Arc<Watchdog>,
    whole_group: Slot,
    is_eager: AtomicBool,
    /// By the other rank.
    pairs: Vec<Slot>,
}

impl Engine {
    /// It does not wait for the peers.
    pub fn new(gpu: &'static Gpu, peers: Arc<dyn Peers>, options: Options) -> Result<Self> {
        static WARNED: Once = Once::new();
        if options.config.is_blocking() {
            WARNED.call_once(|| {
                log::warn!(
                    "NCCL's communicators are blocking, as asked, so a call that waits for a peer \
                     inside NCCL cannot be interrupted, and a fault then ends the process"
                );
            });
        }
        let pairs = (0..peers.rank_info().size).map(|_| Slot::default()).collect();
        let watchdog = Watchdog::start(gpu, peers, options)?;
        Ok(Self { watchdog, whole_group: Slot::default(), is_eager: false.into(), pairs })
    }

    /// The ordinal of its GPU.
    pub fn device(&self) -> i32 {
        self.watchdog.gpu.ordinal
    }

    /// Refuses any GPU but its own.
    pub fn check_device(&self, what: &str, device: Device) -> Result<()> {
        let (group, own) = (self.watchdog.peers.name(), Device::Cuda(self.device()));
        if device == own {
            return Ok(());
        }
        Err(Error::Value(format!(
            "{what}: this rank drives {own} in group {group:?}, so it cannot use {device} there \
             too; run one process for each GPU, and move the array to {own}"
        )))
    }

    /// Makes the group's communicator now, with all other ranks, instead of at first use.
    ///
    /// With a `parent`, and the group's ranks in it, the communicator is split from the parent's if
    /// that can be done. The parent's other ranks then join other groups, or [`Engine::skip_split`].
    pub fn connect(
        &self,
        parent: Option<(&Self, &[Rank])>,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let (Watchdog { peers, options, .. }, _context) = (&*self.watchdog, self.enter()?);
        let split = parent.map(|(parent, ranks)| {
            let color = *ranks.first().ok_or_else(Error::bug)?;
            parent.split((color, peers.rank_info().rank), options.config.clone(), interrupt)
        });
        let split = split.transpose()?.flatten();
        self.route_of(None, "connecting the GPUs", split, None, interrupt)?;
        self.is_eager.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Takes part in a split that leaves this rank out. It makes a communicator of itself alone,
    /// while the members make theirs, and frees it.
    pub fn skip_split(&self, interrupt: Interrupt<'_>) -> Result<()> {
        let RankInfo { rank, size } = self.watchdog.peers.rank_info();
        let alone = self.split((size + rank, 0), Config::default(), interrupt)?;
        alone.into_iter().for_each(release::discard);
        Ok(())
    }

    /// A group that is broken gives nothing, so that its survivors can still make another.
    fn split(
        &self,
        color_and_key: (usize, usize),
        config: Config,
        interrupt: Interrupt<'_>,
    ) -> Result<Option<Comm>> {
        let route =
            self.whole_group.lock().clone().filter(|_| self.is_eager.load(Ordering::Relaxed));
        let (Some(Route::Nccl(Carrier(parent))), Ok(_context)) = (route, self.enter()) else {
            return Ok(None);
        };
        let meeting = self.meeting(None, "splitting the GPUs", None, interrupt);
        match meeting.split(&parent, color_and_key, config).map_err(|error| meeting.fail(error)) {
            Err(Error::PeerLost { .. }) => Ok(None),
            outcome => outcome,
        }
    }

    /// The way for one call or a batch of them, which is settled with the peers at its first use.
    pub fn route(
        &self,
        calls: &[Call],
        is_batch: bool,
        timeout: Option<Duration>,
        interrupt: Interrupt<'_>,
    ) -> Result<Route> {
        let first = calls.first().ok_or_else(Error::bug)?;
        let op_type = first.op_type();
        let mut partner = None;
        if op_type.is_message() && !is_batch && !self.is_eager.load(Ordering::Relaxed) {
            // With these refused, it has another rank at its other end.
            Arithmetic::of(first, self.watchdog.gpu.capability)?;
            check_messages_to_self(calls)?;
            partner = first.peer();
        }
        self.route_of(partner, op_type.name(), None, timeout, interrupt)
    }

    fn route_of(
        &self,
        partner: Option<Rank>,
        call: &str,
        split: Option<Comm>,
        timeout: Option<Duration>,
        interrupt: Interrupt<'_>,
    ) -> Result<Route> {
        // Before the lock, which in a forked child may be held for ever.
        self.watchdog.gpu.libraries.check_process()?;
        let mut slot = partner.map_or(&self.whole_group, |partner| &self.pairs[partner]).lock();
        if let Some(route) = &*slot {
            return Ok(route.clone());
        }
        let (_context, meeting) = (self.enter()?, self.meeting(partner, call, timeout, interrupt));
        let communicator = meeting.join(split).map_err(|error| meeting.fail(error))?;
        Ok(slot.insert(communicator.map(Carrier).map_or(Route::Host, Route::Nccl)).clone())
    }

    fn meeting<'a>(
        &'a self,
        partner: Option<Rank>,
        call: &str,
        timeout: Option<Duration>,
        interrupt: Interrupt<'a>,
    ) -> Meeting<'a> {
        let watchdog = &*self.watchdog;
        let timeout = timeout.unwrap_or_else(|| watchdog.peers.timeout());
        Meeting { watchdog, partner, site: watchdog.peers.site(call), timeout, interrupt }
    }

    /// Enqueues calls as one operation, in which they all make progress together.
    pub fn run(
        &self,
        Carrier(communicator): &Carrier,
        calls: Vec<Call>,
        launch: &Launch<'_>,
        interrupt: Interrupt<'_>,
    ) -> Result<Pending> {
        let _context = self.enter()?;
        let batch = Batch::new(calls.into(), self.watchdog.gpu.capability)?;
        let gpu_work = communicator.launch(&self.watchdog, batch, launch, interrupt)?;
        Ok(Pending { watchdog: self.watchdog.clone(), gpu_work, partner: communicator.partner })
    }

    fn enter(&self) -> Result<impl Sized> {
        self.watchdog.gpu.libraries.check_process()?;
        if self.watchdog.fault().is_some() {
            self.watchdog.sweep();
        }
        self.watchdog.fault().map_or_else(|| self.watchdog.gpu.enter(), Err)
    }

    /// Lets unfinished calls end, aborts those that do not, and frees the communicators.
    ///
    /// A call returns before the GPU has run it, so if `results_matter`, one that a stream waits
    /// for gets its whole timeout. The rest get a few seconds.
    pub fn close(&self, results_matter: bool, interrupt: Interrupt<'_>) {
        if self.watchdog.gpu.libraries.check_process().is_err() {
            return;
        }
        let flush = Deadline::after(FLUSH_TIME.min(self.watchdog.peers.timeout()));
        let worth_waiting = || !flush.expired() || (results_matter && self.watchdog.owes_results());
        let over = || (!(self.watchdog.sweep() && worth_waiting())).then_some(Ok(()));
        poll(Deadline::after(Duration::MAX), interrupt, over);
        self.watchdog.close();
        release::wait_at_close();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.watchdog.orphaned.store(true, Ordering::Release);
    }
}

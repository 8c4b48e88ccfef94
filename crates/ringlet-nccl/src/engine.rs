//! A group's engine for one GPU, and the handle of what it has enqueued.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::{Call, Device, OpType};
use ringlet_work::{Deadline, Error, Interrupt, Rank, Result, Work};

use crate::batch::Batch;
use crate::communicator::Communicator;
use crate::ffi::{Gpu, Stream};
use crate::init;
use crate::peers::Peers;
use crate::wait::poll;
use crate::watchdog::Watchdog;
use crate::work::{Calls, GpuWork};

/// What closing allows the calls whose results nobody counts on.
const FLUSH_TIME: Duration = Duration::from_secs(5);

/// How a call is to be enqueued.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// The caller's stream. The call comes after all that is on it now.
    pub stream: Stream,
    /// Whether to run beside `stream`, until [`Pending::order_before`], and not on it.
    pub asynchronous: bool,
    /// Whether the buffers come from an allocator, such as torch's, that gives freed memory only
    /// to later work on `stream`. They are then let go as soon as `stream` is behind the call.
    pub stream_ordered_memory: bool,
    /// In place of the group's timeout.
    pub timeout: Option<Duration>,
}

type Slot = Mutex<Option<Arc<Communicator>>>;

/// Runs one rank's calls on CUDA memory, for one group. If it is dropped without
/// [`Engine::close`], its calls go on, and the watchdog closes it after the last.
pub struct Engine {
    watchdog: Arc<Watchdog>,
    whole_group: Slot,
    /// By the other rank.
    pairs: Vec<Slot>,
}

impl Engine {
    /// It does not wait for the peers.
    pub fn new(gpu: &'static Gpu, peers: Arc<dyn Peers>) -> Result<Self> {
        let pairs = (0..peers.rank_info().size).map(|_| Slot::default()).collect();
        let watchdog = Watchdog::start(gpu, peers)?;
        Ok(Self { watchdog, whole_group: Slot::default(), pairs })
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
    pub fn connect(&self, interrupt: Interrupt<'_>) -> Result<()> {
        let _context = self.enter()?;
        self.communicator(None, "connecting the GPUs", interrupt).map(drop)
    }

    /// Enqueues one call. A message goes over a communicator of its two ranks alone.
    pub fn run(&self, call: Call, launch: &Launch, interrupt: Interrupt<'_>) -> Result<Pending> {
        let partner = call.peer().filter(|_| call.op_type().is_message());
        self.enqueue(Calls::from_buf([call]), partner, launch, interrupt)
    }

    /// Enqueues calls as one operation, in which they all make progress together.
    pub fn run_batch(
        &self,
        calls: Vec<Call>,
        launch: &Launch,
        interrupt: Interrupt<'_>,
    ) -> Result<Pending> {
        if calls.is_empty() {
            return Err(Error::Value("a batch needs at least one call".to_owned()));
        }
        self.enqueue(calls.into(), None, launch, interrupt)
    }

    fn enqueue(
        &self,
        calls: Calls,
        partner: Option<Rank>,
        launch: &Launch,
        interrupt: Interrupt<'_>,
    ) -> Result<Pending> {
        let _context = self.enter()?;
        for call in calls.iter().filter(|call| call.op_type() != OpType::Barrier) {
            self.check_device(call.op_type().name(), call.device())?;
        }
        let batch = Batch::new(calls, self.watchdog.gpu.capability)?;
        let communicator =
            self.communicator(partner, batch.calls[0].op_type().name(), interrupt)?;
        let gpu_work = communicator.launch(&self.watchdog, batch, launch, interrupt)?;
        Ok(Pending { watchdog: self.watchdog.clone(), gpu_work, partner })
    }

    fn enter(&self) -> Result<impl Sized> {
        self.watchdog.gpu.libraries.check_process()?;
        if self.watchdog.fault().is_some() {
            self.watchdog.sweep();
        }
        self.watchdog.fault().map_or_else(|| self.watchdog.gpu.enter(), Err)
    }

    /// The communicator, made now if this is its first use. No NCCL group is ever open here.
    fn communicator(
        &self,
        partner: Option<Rank>,
        call: &str,
        interrupt: Interrupt<'_>,
    ) -> Result<Arc<Communicator>> {
        let mut slot = partner.map_or(&self.whole_group, |partner| &self.pairs[partner]).lock();
        if let Some(communicator) = &*slot {
            return Ok(communicator.clone());
        }
        let watchdog = &self.watchdog;
        let site = watchdog.peers.site(call);
        let communicator = init::join(watchdog, partner, &site, interrupt)
            .and_then(|comm| Communicator::new(watchdog.gpu, comm, partner))
            .map_err(|error| watchdog.fail_call(error, site, partner))?;
        Ok(slot.insert(watchdog.adopt(communicator)?).clone())
    }

    /// Makes later work on `then` wait for all that is on `first` now.
    pub fn chain(&self, first: Stream, then: Stream) -> Result<()> {
        let _context = self.enter()?;
        self.watchdog.gpu.record(first)?.block(then)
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
        self.watchdog.await_release();
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.watchdog.orphaned.store(true, Ordering::Release);
    }
}

/// An enqueued call. Dropping it is safe: the engine holds the buffers for as long as it must.
pub struct Pending {
    watchdog: Arc<Watchdog>,
    gpu_work: Arc<GpuWork>,
    partner: Option<Rank>,
}

impl Pending {
    /// It succeeds once the GPU is done and the ranks are known to have made the same call.
    pub fn work(&self) -> &Work {
        &self.gpu_work.work
    }

    /// The number of its first collective among the group's on the GPU; none for messages.
    pub fn seq(&self) -> Option<u64> {
        self.gpu_work.seq
    }

    /// The stream that the call runs on. It lives at least as long as this handle, unless it is
    /// the caller's own.
    pub fn stream(&self) -> Stream {
        self.gpu_work.stream()
    }

    /// The ordinal of its GPU.
    pub fn device(&self) -> i32 {
        self.watchdog.gpu.ordinal
    }

    /// Why the call has failed, or is bound to.
    pub fn error(&self) -> Option<Error> {
        if let Err(error) = self.watchdog.gpu.libraries.check_process() {
            return Some(error);
        }
        if self.work().outcome().is_none() && self.watchdog.fault().is_some() {
            self.watchdog.sweep();
        }
        self.work().outcome().map_or_else(|| self.watchdog.fault(), Result::err)
    }

    /// Makes later work on `stream` wait for the call. The host does not wait.
    pub fn order_before(&self, stream: Stream) -> Result<()> {
        self.error().map_or(Ok(()), Err)?;
        let _context = self.watchdog.gpu.enter()?;
        if self.gpu_work.captured && !self.watchdog.gpu.is_capturing(stream)? {
            // The capture is over, and with it all meaning of the call's event.
            return Ok(());
        }
        self.gpu_work.order_before(stream)
    }

    /// Whether the GPU is done with the call, or the call has failed.
    pub fn is_done(&self) -> bool {
        let gpu_done = || {
            let _context = self.watchdog.gpu.enter()?.relax_capture_mode()?;
            self.gpu_work.is_gpu_done()
        };
        self.error().is_some() || self.work().outcome().is_some() || gpu_done() == Ok(true)
    }

    /// Waits on the host until [`Pending::work`] has ended. An expired `timeout` ends only this
    /// wait; an interrupt breaks the group, which sets the GPU free.
    pub fn wait(&self, timeout: Option<Duration>, interrupt: Interrupt<'_>) -> Result<()> {
        let (watchdog, deadline) =
            (&self.watchdog, Deadline::after(timeout.unwrap_or(Duration::MAX)));
        let ended = || {
            self.error().map(Err).or_else(|| {
                watchdog.sweep();
                self.work().outcome()
            })
        };
        let site = || self.gpu_work.site(watchdog.peers.name());
        match poll(deadline, interrupt, ended) {
            Some(Err(Error::Interrupted)) => {
                Err(watchdog.fail_call(Error::Interrupted, site(), self.partner))
            }
            Some(outcome) => outcome,
            None => {
                let why = "the GPU has not finished the call yet; it goes on, and can be waited for again";
                let others = watchdog.peers.others(self.partner);
                Err(watchdog.peers.timed_out(site(), &others, deadline, why))
            }
        }
    }
}

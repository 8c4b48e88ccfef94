//! The handle of what an engine has enqueued.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ringlet_work::{Deadline, Error, Interrupt, Rank, Result, Work};

use crate::ffi::Stream;
use crate::wait::poll;
use crate::watchdog::Watchdog;
use crate::work::GpuWork;

/// An enqueued call. Dropping it is safe: the engine holds the buffers for as long as it must.
pub struct Pending {
    pub(crate) watchdog: Arc<Watchdog>,
    pub(crate) gpu_work: Arc<GpuWork>,
    pub(crate) partner: Option<Rank>,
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

    /// The stream that the call runs on, for a caller that counts on the results and orders its
    /// own streams behind this. It lives at least as long as this handle, unless it is the caller's.
    pub fn stream_to_await(&self) -> Stream {
        self.gpu_work.awaited.store(true, Ordering::Relaxed);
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

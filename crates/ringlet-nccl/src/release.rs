//! Frees communicators, each on a thread of its own, since freeing one may wait for the kernels of
//! another, or for a rank of this host that is still at work.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_work::{Deadline, Error, Result, UNINTERRUPTED};

use crate::communicator::Communicator;
use crate::ffi::{Comm, Gpu, Libraries};
use crate::wait::poll;
use crate::work_queue::Tracked;

/// Enough for ranks that close a group together.
const WAIT_AT_CLOSE: Duration = Duration::from_secs(1);
/// Enough for the last bytes to leave this host.
const WAIT_AT_EXIT: Duration = Duration::from_secs(5);

/// The threads that are worth waiting for, oldest first, and when each began.
static THREADS: Mutex<Vec<(JoinHandle<()>, Deadline)>> = Mutex::new(Vec::new());

/// Frees an idle communicator in good order, if it can be within `timeout`.
pub(crate) fn destroy(communicator: Arc<Communicator>, timeout: Duration) {
    if communicator.replays.are_possible() {
        // NCCL would wait for the graph to be freed, which may be as the process exits.
        return std::mem::forget(communicator);
    }
    spawn(true, move || communicator.comm.destroy(Deadline::after(timeout)));
}

/// Frees one that was never used.
pub(crate) fn discard(comm: Comm) {
    spawn(true, move || comm.abort(|| ()));
}

/// Aborts a communicator. Its `works` keep their memory until the GPU has let go of it.
pub(crate) fn abort(
    gpu: &'static Gpu,
    communicator: Arc<Communicator>,
    works: VecDeque<Tracked>,
    if_stuck: impl FnOnce() + Send + 'static,
) {
    spawn(!communicator.replays.are_possible(), move || {
        communicator.comm.abort(if_stuck)?;
        communicator.await_launch();
        let _context = gpu.enter()?.relax_capture_mode()?;
        for Tracked { gpu_work, .. } in works {
            let is_free = || Ok(gpu_work.end.get().is_none() || gpu_work.is_gpu_done()?);
            let freed = || is_free().map(|free| free.then_some(())).transpose();
            poll(Deadline::after(Duration::MAX), UNINTERRUPTED, freed).transpose()?;
            gpu_work.release();
        }
        Ok(())
    });
}

fn spawn(is_awaited: bool, job: impl FnOnce() -> Result<()> + Send + 'static) {
    let warn = |error: Error| log::warn!("could not free an NCCL communicator: {error}");
    let builder = thread::Builder::new().name("ringlet-nccl".to_owned());
    THREADS.lock().retain(|(thread, _)| !thread.is_finished());
    match builder.spawn(move || job().unwrap_or_else(warn)) {
        Ok(thread) if is_awaited => THREADS.lock().push((thread, Deadline::after(Duration::MAX))),
        Ok(_) => {}
        Err(why) => warn(Error::system("start a thread", why)),
    }
}

/// Waits until all have ended, or the one that `pick` chooses has run for `limit`.
fn wait(limit: Duration, pick: fn(&[Duration]) -> Option<&Duration>) {
    let is_over = || {
        let mut threads = THREADS.lock();
        threads.retain(|(thread, _)| !thread.is_finished());
        let ages: Vec<_> = threads.iter().map(|(_, began)| began.elapsed()).collect();
        pick(&ages).is_none_or(|&age| age >= limit).then_some(Ok(()))
    };
    poll(Deadline::after(limit), UNINTERRUPTED, is_over);
}

/// Waits a little for NCCL to give its memory back. A rank that is early waits once, however many
/// groups it closes.
pub(crate) fn wait_at_close() {
    wait(WAIT_AT_CLOSE, <[_]>::first);
}

/// Waits a little, so that no thread is inside NCCL when the process exits.
pub fn wait_at_exit() {
    if Libraries::are_in_use() {
        wait(WAIT_AT_EXIT, <[_]>::last);
    }
}

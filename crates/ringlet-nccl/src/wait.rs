//! How a caller waits on the host: for something that can only be polled, or for a call into
//! NCCL that cannot be interrupted.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ringlet_work::{Deadline, Error, Interrupt, Result, TICK};

const LONGEST_NAP: Duration = Duration::from_millis(2);

/// Asks `ready` until it answers, ever less often. `None` means that the deadline came first.
pub(crate) fn poll<T>(
    deadline: Deadline,
    interrupt: Interrupt<'_>,
    mut ready: impl FnMut() -> Option<Result<T>>,
) -> Option<Result<T>> {
    let start = Instant::now();
    let mut next_tick = TICK;
    loop {
        if let Some(completion) = ready() {
            return Some(completion);
        }
        let waited = start.elapsed();
        if waited >= next_tick {
            next_tick = waited + TICK;
            if interrupt() {
                return Some(Err(Error::Interrupted));
            }
        }
        if deadline.expired() {
            return None;
        }
        thread::sleep((waited / 8).min(LONGEST_NAP));
    }
}

/// Runs `job` on a thread of its own, and asks `check_abort` once a tick whether to wait any longer.
/// If not, the thread is left behind, and drops what it makes.
pub(crate) fn run_on_thread<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
    mut check_abort: impl FnMut() -> Result<()>,
) -> Result<T> {
    let (done, outcome) = mpsc::channel();
    thread::Builder::new()
        .name("ringlet-nccl".to_owned())
        .spawn(move || drop(done.send(job())))
        .map_err(|why| Error::system("start a thread to call NCCL on", why))?;
    loop {
        match outcome.recv_timeout(TICK) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => check_abort()?,
            Err(panicked) => return Err(Error::system("finish a call into NCCL", panicked)),
        }
    }
}

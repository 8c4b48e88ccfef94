//! How a caller waits on the host: for something that can only be polled, or for a call into
//! NCCL that cannot be interrupted.

use std::time::Duration;

use ringlet_work::{Backoff, Deadline, Error, Interrupt, Result, UNINTERRUPTED, Waiter};

/// Asks `ready` until it answers, ever less often. `None` means that the deadline came first.
pub(crate) fn poll<T>(
    deadline: Deadline,
    interrupt: Interrupt<'_>,
    ready: impl FnMut() -> Option<Result<T>>,
) -> Option<Result<T>> {
    Waiter::new(interrupt).poll(deadline, Backoff::PROMPT, ready)
}

/// Runs `job` on a thread of its own, and asks `check_abort` once a tick whether to wait any longer.
pub(crate) fn run_on_thread<T: Send + 'static>(
    job: impl FnOnce() -> Result<T> + Send + 'static,
    check_abort: impl FnMut() -> Result<()>,
) -> Result<T> {
    let never = Deadline::after(Duration::MAX);
    let outcome = Waiter::new(UNINTERRUPTED).offload(never, "ringlet-nccl", job, check_abort);
    outcome.unwrap_or_else(|| Err(Error::bug()))?
}

//! How a caller waits on the host for something that can only be polled.

use ringlet_work::{Backoff, Deadline, Interrupt, Result, Waiter};

/// Asks `ready` until it answers, ever less often. `None` means that the deadline came first.
pub(crate) fn poll<T>(
    deadline: Deadline,
    interrupt: Interrupt<'_>,
    ready: impl FnMut() -> Option<Result<T>>,
) -> Option<Result<T>> {
    Waiter::new(interrupt).poll(deadline, Backoff::PROMPT, ready)
}

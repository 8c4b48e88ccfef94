//! How long a call may take, and what may cut it short.

use std::io;
use std::time::Duration;

use ringlet_work::{Backoff, Deadline, Interrupt, Waiter};

use crate::error::{Error, Result};

/// The least that the server is given for an answer that needs no other client. Without it a
/// timeout of zero could not even find a key that is there.
const GRACE: Duration = Duration::from_millis(500);

/// The time allowed to one call, counted from when this was made.
#[derive(Clone, Copy)]
pub struct CallDeadline<'a> {
    pub(super) waiter: Waiter<'a>,
    /// For what depends on other clients.
    pub(super) clients: Deadline,
    /// For what the server can answer alone.
    pub(super) server: Deadline,
}

impl<'a> CallDeadline<'a> {
    /// The call gives up after `timeout`, or when `interrupt` says so.
    pub fn new(timeout: Duration, interrupt: Interrupt<'a>) -> Self {
        let (clients, server) = (Deadline::after(timeout), Deadline::after(timeout.max(GRACE)));
        Self { waiter: Waiter::new(interrupt), clients, server }
    }

    /// Allows the server time to say how a wait stands.
    pub(super) fn extend(&mut self) {
        self.server = Deadline::after(self.server.remaining().max(GRACE));
    }

    /// Repeats `attempt` for as long as it would block.
    pub(super) fn block<T>(
        &mut self,
        until: Deadline,
        mut attempt: impl FnMut(Duration) -> io::Result<T>,
    ) -> Result<T> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        let ended = self.waiter.block(until, |max_sleep| match attempt(max_sleep) {
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => None,
            result => Some(Ok(result)),
        });
        Ok(self.or_silent(ended)??)
    }

    /// Repeats `attempt` until it has a result. `None` means that time ran out.
    pub(super) fn retry<T>(
        mut self,
        backoff: Backoff,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let ended = self.waiter.poll(self.clients, backoff, || attempt().transpose().map(Ok));
        ended.map(|ended| ended?).transpose()
    }

    /// How a wait for the server ended.
    pub(super) fn or_silent<T>(&self, ended: Option<ringlet_work::Result<T>>) -> Result<T> {
        Ok(ended.ok_or_else(|| Error::Silent(self.clients.allowed()))??)
    }
}

//! How long a call may take, and what may cut it short.

use std::io;
use std::time::Duration;

use ringlet_work::{Backoff, Deadline, Interrupt, Waiter};

/// The least that the server is given for an answer that needs no other client. Without it a
/// timeout of zero could not even find a key that is there.
const GRACE: Duration = Duration::from_millis(500);

/// Why an exchange failed. Only after `Refused` is the connection still in step.
#[derive(Debug)]
pub(super) enum Failure {
    Expired,
    Interrupted,
    Io(io::Error),
    Malformed(&'static str),
    Refused(String),
    Denied,
    Restarted,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub(super) type Outcome<T> = Result<T, Failure>;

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
    ) -> Outcome<T> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        let ended = self.waiter.block(until, |max_sleep| match attempt(max_sleep) {
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => None,
            result => Some(Ok(result)),
        });
        Ok(outcome(ended)??)
    }

    /// Repeats `attempt` until it has a result. `None` means that time ran out.
    pub(super) fn retry<T>(
        mut self,
        backoff: Backoff,
        mut attempt: impl FnMut() -> Outcome<Option<T>>,
    ) -> Outcome<Option<T>> {
        let ended = self.waiter.poll(self.clients, backoff, || attempt().transpose().map(Ok));
        ended.map(|ended| outcome(Some(ended))?).transpose()
    }
}

/// How a [`Waiter`]'s wait ended.
pub(super) fn outcome<T>(ended: Option<ringlet_work::Result<T>>) -> Outcome<T> {
    ended.ok_or(Failure::Expired)?.map_err(|error| match error {
        ringlet_work::Error::Interrupted => Failure::Interrupted,
        error => io::Error::other(error).into(),
    })
}

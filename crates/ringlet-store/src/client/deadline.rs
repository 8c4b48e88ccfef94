//! How long a call may take, and what may cut it short.

use std::time::{Duration, Instant};

use ringlet_work::TICK;

/// The least that the server is given for an answer that needs no other client. Without it a
/// timeout of zero could not even find a key that is there.
const GRACE: Duration = Duration::from_millis(500);
/// Longer timeouts would overflow the clock.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Why a wait ended early.
#[derive(Debug)]
pub(super) enum WaitEnd {
    Expired,
    Interrupted,
}

/// The time allowed to one call, counted from when this was made.
pub struct CallDeadline<'a> {
    pub(super) timeout: Duration,
    start: Instant,
    /// For what the server can answer alone.
    pub(super) answer_by: Instant,
    asked: Instant,
    interrupted: &'a mut dyn FnMut() -> bool,
}

impl<'a> CallDeadline<'a> {
    /// A waiting call asks `interrupted` once a [`TICK`], and gives up if it returns true.
    pub fn new(timeout: Duration, interrupted: &'a mut dyn FnMut() -> bool) -> Self {
        let (start, timeout) = (Instant::now(), timeout.min(LONGEST));
        Self { timeout, start, answer_by: start + timeout.max(GRACE), asked: start, interrupted }
    }

    /// For what depends on other clients.
    pub(super) fn deadline(&self) -> Instant {
        self.start + self.timeout
    }

    /// Allows the server time to say how a wait stands.
    pub(super) fn extend(&mut self) {
        self.answer_by = self.answer_by.max(Instant::now() + GRACE);
    }

    /// How long to block before asking again.
    pub(super) fn slice(&mut self, until: Instant) -> Result<Duration, WaitEnd> {
        let now = Instant::now();
        if now >= self.asked + TICK {
            self.asked = now;
            if (self.interrupted)() {
                return Err(WaitEnd::Interrupted);
            }
        }
        if now >= until {
            return Err(WaitEnd::Expired);
        }
        Ok(until.min(self.asked + TICK) - now)
    }

    /// Sleeps for `pause`, or until the deadline.
    pub(super) fn sleep(&mut self, pause: Duration) -> Result<(), WaitEnd> {
        let wake = Instant::now() + pause;
        loop {
            match self.slice(wake.min(self.deadline())) {
                Ok(slice) => std::thread::sleep(slice),
                Err(WaitEnd::Expired) if wake < self.deadline() => return Ok(()),
                Err(stop) => return Err(stop),
            }
        }
    }
}

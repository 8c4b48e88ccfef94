//! How a wait ends: by its deadline, by its caller, or by a fault.

use std::time::{Duration, Instant};

use crate::{Error, Rank, Result};

/// The longest that a waiting thread sleeps before it looks for a reason to stop.
pub const TICK: Duration = Duration::from_millis(50);

/// Asked once a [`TICK`] during a wait; `true` ends it with [`crate::Error::Interrupted`].
pub type Interrupt<'a> = &'a dyn Fn() -> bool;

/// For threads that have no caller to answer to.
pub const UNINTERRUPTED: Interrupt<'static> = &|| false;

/// A moment after which a wait gives up.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    /// `allowed` from now. Any duration will do, however long.
    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    /// The time since the wait began.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// The whole time allowed.
    pub fn allowed(&self) -> Duration {
        self.allowed
    }

    /// The time left.
    pub fn remaining(&self) -> Duration {
        self.allowed.saturating_sub(self.elapsed())
    }

    /// Whether no time is left.
    pub fn expired(&self) -> bool {
        self.remaining().is_zero()
    }

    /// How long to sleep before the next look around.
    pub fn next_sleep(&self) -> Duration {
        self.remaining().min(TICK)
    }
}

/// Decides for a transport whether it goes on waiting. Transports know nothing of timeouts,
/// signals or faults: they report to this when spinning has not been enough.
pub trait Monitor {
    /// The call cannot go on without `peers` (ranks in the group). Returns how long the
    /// transport may sleep before it reports again, or the error that ends the call.
    ///
    /// A transport looks for its data once more after each sleep and before it reports again,
    /// so that a call whose data has all arrived succeeds even if the sender is gone.
    fn blocked(&mut self, peers: &[Rank]) -> Result<Duration>;

    /// The call moves again, after one or more reports of [`Monitor::blocked`].
    fn resumed(&mut self);

    /// The error for a connection to `peer` that ended some seconds ago, as `how` says, while
    /// [`Monitor::blocked`] has found no fault to explain it.
    fn disconnected(&mut self, peer: Rank, how: &str) -> Error {
        Error::System(format!("lost the connection to the group's rank {peer}: {how}"))
    }
}

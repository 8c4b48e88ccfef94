//! The first part of a wait: stay on the core for a while, since a sleep and a wake-up cost far
//! more than most waits between ranks last.

use std::time::{Duration, Instant};

/// How a rank waits before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spin {
    /// Each rank has a core: poll, then yield.
    Dedicated,
    /// Ranks outnumber the cores, and the peer that is awaited may need this one: only yield.
    Oversubscribed,
    /// Sleep at once.
    #[cfg(test)]
    Never,
}

impl Spin {
    pub(crate) fn is_oversubscribed(self) -> bool {
        self != Self::Dedicated
    }

    pub(crate) fn start(self) -> Spinner {
        Spinner { spin: self, turns: 0, since: None }
    }
}

/// The progress of one wait.
pub(crate) struct Spinner {
    spin: Spin,
    turns: u32,
    since: Option<Instant>,
}

impl Spinner {
    /// Some microseconds.
    const POLLS: u32 = 256;
    const YIELDING: Duration = Duration::from_micros(500);

    /// Passes a moment, or returns `false` once it is time to sleep.
    #[inline]
    pub(crate) fn once_more(&mut self) -> bool {
        self.turns += 1;
        match self.spin {
            Spin::Dedicated if self.turns <= Self::POLLS => {
                std::hint::spin_loop();
                true
            }
            Spin::Dedicated | Spin::Oversubscribed => {
                let in_time =
                    self.since.get_or_insert_with(Instant::now).elapsed() < Self::YIELDING;
                if in_time {
                    std::thread::yield_now();
                }
                in_time
            }
            #[cfg(test)]
            Spin::Never => false,
        }
    }
}

//! Polls briefly before sleeping, for as long as that pays.
//!
//! Within a host, waking a thread costs more than the rest of a round trip. Across a network, or
//! with no core to spare, polling only burns time. So each spin that comes to nothing doubles the
//! number of waits that go straight to sleep, and each that succeeds halves it. A spin never
//! yields: a busy neighbour would keep the core for milliseconds.

use std::time::{Duration, Instant};

const SPIN: Duration = Duration::from_micros(60);
const MOST_SKIPS: u32 = 1024;

#[derive(Debug, Default)]
pub(crate) struct Spinner {
    penalty: u32,
    skips_left: u32,
}

impl Spinner {
    /// Returns whether `done` came true. If not, the caller sleeps.
    pub fn spin(&mut self, mut done: impl FnMut() -> bool) -> bool {
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        // What was ready at once, as it often is on a shared core, says nothing for spinning.
        if done() {
            return true;
        }
        let start = Instant::now();
        while start.elapsed() < SPIN {
            if done() {
                self.penalty /= 2;
                return true;
            }
        }
        self.penalty = (2 * self.penalty + 1).min(MOST_SKIPS);
        self.skips_left = self.penalty;
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spins_that_fail_become_rare() {
        let mut spinner = Spinner::default();
        let mut spins = 0;
        for _ in 0..10_000 {
            let mut polled = false;
            spinner.spin(|| {
                polled = true;
                false
            });
            spins += usize::from(polled);
        }
        assert!(spins < 25, "{spins}");
    }
}

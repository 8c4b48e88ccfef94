//! The first part of a wait: stay on the core for a while, since a sleep and a wake-up cost far
//! more than most waits between ranks last.

use std::time::{Duration, Instant};

/// How a thread waits before it sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// Each rank has a core: poll for some microseconds, then yield.
    Dedicated,
    /// Ranks outnumber the cores, and the peer that is awaited may need this one: only yield.
    Oversubscribed,
    /// For a few round trips within a data centre. It yields, since a wake-up through a socket
    /// tends to put its two ends on one core.
    Network,
    /// Where nothing is known of the peer or the cores. It never yields, since a busy neighbour
    /// would keep the core for milliseconds. Each spin that comes to nothing doubles the number
    /// of waits that go straight to sleep, and each that succeeds halves it.
    Adaptive,
    /// Sleep at once.
    Never,
}

impl Spin {
    /// Whether ranks must be taken to share cores.
    pub fn is_oversubscribed(self) -> bool {
        self != Self::Dedicated
    }

    /// Begins a wait.
    #[inline]
    pub fn start(self) -> Spinner {
        let spent = self == Self::Never;
        Spinner { spin: self, turns: 0, since: None, spent, penalty: 0, skips_left: 0 }
    }
}

/// The progress of one wait, and what earlier ones have shown.
#[derive(Debug)]
pub struct Spinner {
    spin: Spin,
    turns: u32,
    since: Option<Instant>,
    spent: bool,
    penalty: u32,
    skips_left: u32,
}

impl Spinner {
    const POLLS: u32 = 256;
    const MOST_SKIPS: u32 = 1024;

    /// Begins another wait.
    #[inline]
    pub fn restart(&mut self) -> &mut Self {
        (self.turns, self.since) = (0, None);
        self.spent = self.spin == Spin::Never || self.skips_left > 0;
        self.skips_left = self.skips_left.saturating_sub(1);
        self
    }

    /// Passes a moment, or returns `false` once it is time to sleep.
    #[inline]
    pub fn once_more(&mut self) -> bool {
        self.turns = self.turns.saturating_add(1);
        let micros = match self.spin {
            Spin::Dedicated if self.turns <= Self::POLLS => {
                std::hint::spin_loop();
                return true;
            }
            Spin::Dedicated | Spin::Oversubscribed => 500,
            Spin::Network => 200,
            Spin::Adaptive => 60,
            Spin::Never => return false,
        };
        let spun = self.since.get_or_insert_with(Instant::now).elapsed();
        self.spent |= spun >= Duration::from_micros(micros);
        if !self.spent && self.spin != Spin::Adaptive {
            std::thread::yield_now();
        }
        !self.spent
    }

    /// Whether `done` came true in what is left of this wait's spin. If not, the caller sleeps.
    #[inline]
    pub fn until(&mut self, mut done: impl FnMut() -> bool) -> bool {
        while !self.spent {
            if done() {
                // What was ready at once, as it often is on a shared core, says nothing for spinning.
                self.penalty >>= u32::from(self.turns > 0);
                return true;
            }
            if !self.once_more() && self.spin == Spin::Adaptive {
                self.penalty = (2 * self.penalty + 1).min(Self::MOST_SKIPS);
                self.skips_left = self.penalty;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of `waits` in vain looked at all.
    fn spins(spin: Spin, waits: usize) -> usize {
        let mut spinner = spin.start();
        let looks = |_: &usize| {
            let mut looked = false;
            spinner.restart().until(|| {
                looked = true;
                false
            });
            assert!(!spinner.until(|| true), "a wait spins once");
            looked
        };
        (0..waits).filter(looks).count()
    }

    #[test]
    fn only_adaptive_spins_that_fail_become_rare() {
        assert!((10..25).contains(&spins(Spin::Adaptive, 10_000)));
        for spin in [Spin::Dedicated, Spin::Oversubscribed, Spin::Network] {
            assert_eq!(spins(spin, 5), 5);
        }
        assert_eq!(spins(Spin::Never, 5), 0);
    }
}

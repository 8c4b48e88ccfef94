//! The first part of a wait: stay on the core for a while, since a sleep and a wake-up cost far
//! more than most waits between ranks last.
//!
//! On a busy machine that goes wrong in two ways, and each thread keeps track of both. A yield
//! gives a busy neighbour a whole time slice, whereas a sleeper that is woken gets the core back at
//! once. And polling is in vain while the peer has no core.

use std::cell::Cell;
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
    /// Where nothing is known of the peer or the cores: only poll.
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
        Spinner { spin: self, turns: 0, phase: Phase::Fresh }
    }
}

thread_local! {
    static YIELDS: Cell<Yields> = const { Cell::new(Yields::NEW) };
    static POLLS: Cell<Polls> = const { Cell::new(Polls { penalty: 0, skips_left: 0 }) };
}

/// A yield that loses a time slice suspends yielding, and for longer if it soon happens again.
#[derive(Clone, Copy)]
struct Yields {
    suspended_until: Option<Instant>,
    suspension: Duration,
}

impl Yields {
    const NEW: Self = Self { suspended_until: None, suspension: Duration::ZERO };
    /// Linux's slices are 0.7 ms and more.
    const SLICE: Duration = Duration::from_micros(500);
    /// Trying again then costs a busy machine about a hundredth of its time.
    const LONGEST_SUSPENSION: Duration = Duration::from_millis(300);

    fn pay(self, now: Instant) -> bool {
        self.suspended_until.is_none_or(|until| until <= now)
    }

    fn after(self, start: Instant, end: Instant) -> Self {
        if end - start < Self::SLICE {
            return self;
        }
        let is_repeat = self.suspended_until.is_some_and(|until| start < until + self.suspension);
        let suspension = if is_repeat { 2 * self.suspension } else { 4 * Self::SLICE };
        let suspension = suspension.min(Self::LONGEST_SUSPENSION);
        Self { suspended_until: Some(end + suspension), suspension }
    }
}

/// Each spell of polling that comes to nothing doubles the number of waits that skip theirs, and
/// each that succeeds halves it.
#[derive(Clone, Copy)]
struct Polls {
    penalty: u32,
    skips_left: u32,
}

impl Polls {
    const MOST_SKIPS: u32 = 1024;

    /// Whether to poll now. That counts as a success until it has [`failed`](Self::failed).
    fn begin() -> bool {
        let Self { penalty, skips_left } = POLLS.get();
        let penalty = if skips_left == 0 { penalty / 2 } else { penalty };
        POLLS.set(Self { penalty, skips_left: skips_left.saturating_sub(1) });
        skips_left == 0
    }

    fn failed() {
        let penalty = (4 * POLLS.get().penalty + 3).min(Self::MOST_SKIPS);
        POLLS.set(Self { penalty, skips_left: penalty });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Fresh,
    Yielding { until: Instant },
    Polling { until: Instant },
    Spent,
}

/// The progress of one wait.
#[derive(Debug)]
pub struct Spinner {
    spin: Spin,
    turns: u32,
    phase: Phase,
}

impl Spinner {
    /// A wait that is over within these never reads the clock.
    const UNTIMED_TURNS: u32 = 128;

    /// Begins another wait.
    #[inline]
    pub fn restart(&mut self) -> &mut Self {
        *self = self.spin.start();
        self
    }

    /// Passes a moment, or returns `false` once it is time to sleep.
    #[inline]
    pub fn once_more(&mut self) -> bool {
        self.turns = self.turns.saturating_add(1);
        if self.spin == Spin::Dedicated && self.turns <= Self::UNTIMED_TURNS {
            std::hint::spin_loop();
            return true;
        }
        self.timed_turn()
    }

    fn timed_turn(&mut self) -> bool {
        let now = Instant::now();
        if self.phase == Phase::Fresh {
            self.phase = self.first_phase(now);
        }
        match self.phase {
            Phase::Yielding { until } if now < until => {
                std::thread::yield_now();
                YIELDS.set(YIELDS.get().after(now, Instant::now()));
                return true;
            }
            Phase::Polling { until } if now < until => return true,
            Phase::Polling { .. } => Polls::failed(),
            _ => {}
        }
        self.phase = Phase::Spent;
        false
    }

    fn first_phase(&self, now: Instant) -> Phase {
        let (yields_pay, after) = (YIELDS.get().pay(now), |us| now + Duration::from_micros(us));
        match self.spin {
            Spin::Dedicated | Spin::Oversubscribed if yields_pay => {
                Phase::Yielding { until: after(500) }
            }
            Spin::Network if yields_pay => Phase::Yielding { until: after(200) },
            Spin::Dedicated | Spin::Network | Spin::Adaptive if Polls::begin() => {
                Phase::Polling { until: after(60) }
            }
            _ => Phase::Spent,
        }
    }

    /// Whether `done` came true in what is left of this wait's spin. If not, the caller sleeps.
    /// It is not asked in a wait that does not spin, since asking may take a system call.
    #[inline]
    pub fn until(&mut self, mut done: impl FnMut() -> bool) -> bool {
        if self.phase == Phase::Fresh {
            self.phase = self.first_phase(Instant::now());
        }
        while self.phase != Phase::Spent {
            if done() {
                // What was ready at once, as it often is on a shared core, says nothing for polling.
                if self.turns == 0 && matches!(self.phase, Phase::Polling { .. }) {
                    POLLS.set(Polls { penalty: 2 * POLLS.get().penalty, skips_left: 0 });
                }
                return true;
            }
            self.once_more();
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
    fn polling_that_fails_becomes_rare() {
        assert!((10..25).contains(&spins(Spin::Adaptive, 10_000)));
        assert_eq!(spins(Spin::Never, 5), 0);
    }

    #[test]
    fn a_thread_whose_yields_lose_slices_polls_or_sleeps() {
        let now = Instant::now();
        let phases = || {
            [Spin::Dedicated, Spin::Network, Spin::Oversubscribed]
                .map(|spin| spin.start().first_phase(now))
        };
        assert!(phases().iter().all(|phase| matches!(phase, Phase::Yielding { .. })));
        YIELDS.set(Yields::NEW.after(now, now + Yields::SLICE));
        assert!(matches!(phases(), [Phase::Polling { .. }, Phase::Polling { .. }, Phase::Spent]));
    }

    /// The shares of the time that go to yields and to suspensions, if one in `every` takes 3 ms.
    fn shares(every: usize) -> (f64, f64) {
        let (start, step, slice) = (Instant::now(), Duration::from_micros(10), 6 * Yields::SLICE);
        let (mut now, mut yields, mut count) = (start, Yields::NEW, 0);
        let (mut lost, mut suspended) = (Duration::ZERO, Duration::ZERO);
        while now - start < Duration::from_secs(10) {
            if yields.pay(now) {
                count += 1;
                let taken = if count % every == 0 { slice } else { Duration::ZERO };
                (yields, now, lost) = (yields.after(now, now + taken), now + taken, lost + taken);
            } else {
                suspended += step;
            }
            now += step;
        }
        (lost.as_secs_f64() / 10.0, suspended.as_secs_f64() / 10.0)
    }

    #[test]
    fn a_busy_machine_loses_few_slices_and_a_hiccup_is_soon_forgotten() {
        assert!(shares(1).0 < 0.02 && shares(20).0 < 0.02);
        assert!(shares(10_000).1 < 0.03);
    }
}

//! The clock that timeouts run on. It stands while this process is stopped, so a job that is
//! suspended and then continued does not take its peers for late.
//!
//! No signal tells of a frozen cgroup or a paused machine. But every wait reads the clock once a
//! [`TICK`], so a much longer gap between two readings is time in which no wait was running.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::{Duration, Instant};

use crate::TICK;

/// The most that the clock advances between two readings, in nanoseconds like all counts here.
const LONGEST_STEP: u64 = 4 * TICK.as_nanos() as u64;
/// Readings closer than this are not recorded, so that busy threads share no line that is written.
const RECORDED_STEP: u64 = 1_000_000;

/// It takes no lock, which a forked child could find held.
#[derive(Default)]
struct Clock {
    /// The real time that was left out.
    skipped: AtomicU64,
    last_reading: AtomicU64,
}

impl Clock {
    fn read(&self, real: u64) -> u64 {
        // Pairs with the Release below: whoever sees a reading sees what was skipped before it.
        let last = self.last_reading.load(Acquire);
        let mut reading = real.saturating_sub(self.skipped.load(Relaxed));
        if reading > last + LONGEST_STEP {
            reading = last + LONGEST_STEP;
            self.skipped.fetch_max(real - reading, Relaxed);
        }
        if reading > last + RECORDED_STEP {
            self.last_reading.fetch_max(reading, Release);
        }
        reading.max(last)
    }
}

/// The time that this process has run for, since the first call.
pub fn now() -> Duration {
    static CLOCK: LazyLock<(Instant, Clock)> = LazyLock::new(|| (Instant::now(), Clock::default()));
    let (start, clock) = &*CLOCK;
    Duration::from_nanos(clock.read(start.elapsed().as_nanos() as u64))
}

/// Keeps the clock running through a `wait` that cannot read it once a tick, as it calls code of
/// others that may be slow. With no thread to be had, such a wait only times out late.
pub fn keep_running<T>(wait: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (waiting, ended) = mpsc::channel::<()>();
        let tick = move || {
            while ended.recv_timeout(TICK) == Err(Timeout) {
                now();
            }
        };
        let ticker = thread::Builder::new().name("ringlet-clock".into()).spawn_scoped(scope, tick);
        let outcome = wait();
        drop(waiting);
        // The scope alone would not wait for the thread to be gone.
        let _ = ticker.map(thread::ScopedJoinHandle::join);
        outcome
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_real_time_but_for_long_gaps() {
        let (clock, tick) = (Clock::default(), TICK.as_nanos() as u64);
        (0..=100).for_each(|ticks| assert_eq!(clock.read(ticks * tick), ticks * tick));
        assert_eq!(clock.read(1_000_000 * tick), 104 * tick);
        // From a thread that was stopped with the real time in hand.
        assert_eq!(clock.read(100 * tick), 104 * tick);
        assert_eq!(clock.read(1_000_001 * tick), 105 * tick);
    }
}

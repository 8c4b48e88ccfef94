//! Timestamps that every call can afford: a raw counter, which is made a time only when it is read.
//!
//! They are for people to look at. No deadline depends on them.
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// The same moment on both clocks, from which the counter's rate is measured.
static ORIGIN: LazyLock<(Instant, Stamp)> = LazyLock::new(|| (Instant::now(), Stamp::now()));

/// A reading of the counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64);

impl Stamp {
    /// It costs a third of [`Instant::now`].
    #[cfg(target_arch = "x86_64")]
    #[inline]
    pub fn now() -> Self {
        // SAFETY: every x86-64 has the instruction, and it touches no memory.
        Self(unsafe { std::arch::x86_64::_rdtsc() })
    }

    /// Here the counter is the system's clock.
    #[cfg(not(target_arch = "x86_64"))]
    pub fn now() -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self(START.elapsed().as_nanos() as u64)
    }

    /// The counts since `earlier`, for [`Calibration::duration`].
    #[inline]
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Turns stamps into times. It is the more exact the longer ago the process made its first.
#[derive(Clone, Copy, Debug)]
pub struct Calibration {
    stamp: Stamp,
    time: i64,
    nanos_per_count: f64,
}

impl Calibration {
    /// For all stamps up to now.
    pub fn now() -> Self {
        let (origin, origin_stamp) = *ORIGIN;
        let (nanos, stamp, time) = (origin.elapsed().as_nanos(), Stamp::now(), unix_nanos());
        let nanos_per_count = nanos as f64 / stamp.since(origin_stamp).max(1) as f64;
        Self { stamp, time, nanos_per_count }
    }

    /// How long that many counts are.
    pub fn duration(&self, counts: u64) -> Duration {
        Duration::from_nanos((counts as f64 * self.nanos_per_count) as u64)
    }

    /// As [`unix_nanos`] was at `stamp`.
    pub fn time(&self, stamp: Stamp) -> i64 {
        self.time.saturating_sub_unsigned(self.duration(self.stamp.since(stamp)).as_nanos() as u64)
    }
}

/// The time of day, in nanoseconds since 1970.
pub fn unix_nanos() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_is_read_as_the_time_when_it_was_taken() {
        let pause = Duration::from_millis(100);
        Calibration::now();
        let (before, stamp, after) = (unix_nanos(), Stamp::now(), unix_nanos());
        std::thread::sleep(pause);
        let slack = pause.as_nanos() as i64 / 4;
        assert!((before - slack..after + slack).contains(&Calibration::now().time(stamp)));
    }
}

//! How many streams a connection sends on. It owns no socket or clock, and counts only the time in
//! which the network had bytes to send.
//!
//! While the thread mostly waits, more are tried, and kept if they help. While it mostly copies they
//! cannot help and do cost, so then fewer are tried.

use std::ops::RangeInclusive;

/// Enough to fill what one core can, where a flow gets 5 Gbit/s.
const MOST: usize = 16;
/// With twice as many, one slow flow would hide the gain. Three may too, so after a failure the
/// next trial has all.
const STEP: usize = 4;
/// What more streams must bring.
const GAIN: f64 = 1.15;
/// The share of its time above which a thread mostly copies.
const BUSY: f64 = 0.6;
/// The seconds over which a rate is measured, and those that streams get to start.
const MEASURING: f64 = 0.06;
const STARTING: f64 = 0.03;
/// How often more streams are measured before they have failed. Slow ones hold up the rest until
/// their rates are known.
const CHANCES: u8 = 3;
/// The seconds between trials, which double while they fail.
const FIRST_PAUSE: f64 = 0.5;
const LONGEST_PAUSE: f64 = 128.0;
/// How long a trial waits for streams that may never come.
const DIALLING: f64 = 1.0;

/// What has drained in some time, and how much of that time the thread spent on the connection.
#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    pub(super) bytes: usize,
    pub(super) seconds: f64,
    pub(super) worked: f64,
}

struct Trial {
    /// How many streams there were before.
    before: usize,
    /// The rate that it must reach.
    needed: f64,
    chances: u8,
}

pub(super) struct Growth {
    /// How many streams to use.
    pub(super) wanted: usize,
    allowed: RangeInclusive<usize>,
    trial: Option<Trial>,
    pause: f64,
    /// The seconds that are left of the wait for streams, and then of that before measuring.
    dialling: f64,
    waiting: f64,
    sum: Sample,
}

impl Growth {
    /// It has a stream for each route at least, unless the number is `fixed`.
    pub(super) fn new(fixed: Option<usize>, routes: usize) -> Self {
        let (wanted, most) = (fixed.unwrap_or(routes), fixed.unwrap_or(MOST.max(routes)));
        let (trial, dialling, waiting, sum) = Default::default();
        Self { wanted, allowed: wanted..=most, trial, pause: FIRST_PAUSE, dialling, waiting, sum }
    }

    /// Takes a sample of `open` streams.
    pub(super) fn record(&mut self, open: usize, sample: Sample) {
        if open < self.wanted && self.dialling > 0.0 {
            self.dialling -= sample.seconds;
        } else if self.waiting > 0.0 {
            self.waiting -= sample.seconds;
        } else {
            self.sum.bytes += sample.bytes;
            self.sum.seconds += sample.seconds;
            self.sum.worked += sample.worked;
            if self.sum.seconds >= MEASURING {
                self.decide();
            }
        }
    }

    fn decide(&mut self) {
        let Sample { bytes, seconds, worked } = std::mem::take(&mut self.sum);
        let rate = bytes as f64 / seconds;
        match self.trial.take().filter(|trial| rate < trial.needed) {
            Some(Trial { chances: 1, before, .. }) => {
                (self.wanted, self.waiting) = (before, self.pause);
                self.pause = (2.0 * self.pause).min(LONGEST_PAUSE);
            }
            Some(trial) => self.trial = Some(Trial { chances: trial.chances - 1, ..trial }),
            None if worked > BUSY * seconds => self.begin_trial(self.wanted / STEP, rate, 1),
            None if self.pause > FIRST_PAUSE => self.begin_trial(MOST, rate * GAIN, CHANCES),
            None => self.begin_trial(self.wanted * STEP, rate * GAIN, CHANCES),
        }
    }

    fn begin_trial(&mut self, count: usize, needed: f64, chances: u8) {
        let count = count.clamp(*self.allowed.start(), *self.allowed.end());
        if count != self.wanted {
            self.trial = Some(Trial { before: self.wanted, needed, chances });
            (self.wanted, self.dialling, self.waiting) = (count, DIALLING, STARTING);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs for a minute on a link where so many streams have that rate and keep the thread so
    /// busy. Returns the number of streams for nine tenths of the time.
    fn settle(growth: &mut Growth, link: impl Fn(usize) -> (usize, f64)) -> usize {
        let mut counts = Vec::from_iter((0..6000).map(|_| {
            let (open, (rate, busy)) = (growth.wanted, link(growth.wanted));
            growth.record(open, Sample { bytes: rate / 100, seconds: 0.01, worked: busy / 100.0 });
            open
        }));
        counts.sort_unstable();
        assert_eq!(counts[300], counts[5700]);
        counts[3000]
    }

    fn capped(flows: usize) -> impl Fn(usize) -> (usize, f64) {
        move |open| (open.min(flows) * 25_000_000, 0.1)
    }

    #[test]
    fn streams_are_added_while_they_help() {
        for (flows, streams) in [(1, 1), (3, 4), (8, 16), (100, 16)] {
            assert_eq!(settle(&mut Growth::new(None, 1), capped(flows)), streams);
        }
    }

    #[test]
    fn three_slow_flows_do_not_hide_the_gain_for_good() {
        let link = |open: usize| (open.saturating_sub(3).max(1) * 25_000_000, 0.1);
        assert_eq!(settle(&mut Growth::new(None, 1), link), 16);
    }

    #[test]
    fn they_are_given_up_where_the_core_is_the_limit() {
        let mut growth = Growth::new(None, 1);
        settle(&mut growth, capped(8));
        assert_eq!(settle(&mut growth, |open| (3_000_000_000 - open * 50_000_000, 0.8)), 1);
    }

    #[test]
    fn a_fixed_number_stays_and_each_route_keeps_a_stream() {
        assert_eq!(settle(&mut Growth::new(Some(3), 2), capped(8)), 3);
        assert_eq!(settle(&mut Growth::new(None, 2), |_| (3_000_000_000, 0.8)), 2);
    }
}

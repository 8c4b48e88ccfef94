//! The sizes at which algorithms change, and those of their pieces.

use std::fmt;

/// Must be the same on every host of a group. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// How many hosts, or blocks of hosts, meet in one round of the first step. At least 2.
    pub radix: usize,
    /// Sets how much data is piggybacked on the first step: this much for each of its rounds.
    pub eager: usize,
    /// What is received and reduced in one go: small enough to stay in cache. A multiple of
    /// [`Tuning::GRAIN`].
    pub segment: usize,
    /// The segments that a host sends before it needs an answer. They cover the link's latency.
    pub in_flight: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self::with_segment(512 << 10)
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { radix, eager, segment, in_flight } = self;
        write!(
            f,
            "algorithms between hosts: recursive doubling of radix {radix} up to \
             {eager} bytes, then rings, trees or pairs, with {in_flight} segments of {segment} in flight"
        )
    }
}

impl Tuning {
    /// Holds a whole number of elements of any type that can be reduced.
    pub const GRAIN: usize = 16;

    /// Every size in its usual proportion to `segment`. With a tiny one, small messages cross
    /// every threshold.
    pub fn with_segment(segment: usize) -> Self {
        let segment = segment.clamp(1, 16 << 20).next_multiple_of(Self::GRAIN);
        Self { radix: 4, eager: segment / 2, segment, in_flight: 4 }
    }

    /// The bytes in flight on a link.
    pub fn window(&self) -> usize {
        self.segment * self.in_flight
    }
}

//! Finds, by timing both, whether a long one-way message is best posted through the cache or past it.
//!
//! Its sender cannot write where it last read, and must take each line back from the readers. Where
//! they share a cache that is twice as fast as going through memory; between dies it can be slower.
//! Ranks move between cores, so no earlier call can tell.

use std::time::{Duration, Instant};

use ringlet_call::Cache;

/// For each way. The first still waits for readers of the round before.
const ROUNDS: usize = 6;
/// The slower way must be a small part of the message.
const FEWEST_ROUNDS: usize = 16 * ROUNDS;

pub(super) enum Autotune {
    /// With the moment at which each round began.
    Timing(Vec<Instant>),
    Settled(Cache),
}

impl Autotune {
    pub(super) fn over(rounds: usize) -> Self {
        if rounds < FEWEST_ROUNDS { Self::Settled(Cache::Keep) } else { Self::Timing(Vec::new()) }
    }

    /// The way for the round that begins now.
    #[inline]
    pub(super) fn next(&mut self, now: impl FnOnce() -> Instant) -> Cache {
        let starts = match self {
            Self::Settled(cache) => return *cache,
            Self::Timing(starts) => starts,
        };
        starts.push(now());
        if starts.len() <= 2 * ROUNDS {
            return if starts.len() <= ROUNDS { Cache::Keep } else { Cache::Bypass };
        }
        let (keeping, bypassing) = (typical(&starts[1..=ROUNDS]), typical(&starts[ROUNDS + 1..]));
        let best = if keeping <= bypassing { Cache::Keep } else { Cache::Bypass };
        *self = Self::Settled(best);
        best
    }
}

/// The median round, which a late peer does not move.
fn typical(starts: &[Instant]) -> Duration {
    let mut rounds: Vec<_> = starts.windows(2).map(|pair| pair[1] - pair[0]).collect();
    rounds.sort_unstable();
    rounds[rounds.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_way_wins_despite_a_stall() {
        for faster in [Cache::Keep, Cache::Bypass] {
            for stalled in 0..2 * ROUNDS {
                let (mut autotune, mut now) = (Autotune::over(FEWEST_ROUNDS), Instant::now());
                for round in 0..FEWEST_ROUNDS {
                    let way = autotune.next(|| now);
                    assert!(round < 2 * ROUNDS || way == faster);
                    let micros = if round == stalled { 1000 } else { 5 + u64::from(way != faster) };
                    now += Duration::from_micros(micros);
                }
            }
        }
    }
}

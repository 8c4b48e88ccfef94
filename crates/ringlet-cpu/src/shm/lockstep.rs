//! The slot protocol: every rank publishes round n, then waits until all have.
//!
//! Steps: fill slot n % 2, store n in its flag, wait for n in every peer's flag, read their slots.
//! Cost: a rank writes one flag and reads P - 1. No line is written by two ranks, but for the
//!   count of sleepers, which only a rank on its way to sleep touches.
//! Safe: a rank publishes round n + 1 only after its last read of round n. So once all have
//!   published n + 1, slot n % 2 is free for round n + 2, and no acknowledgement is needed.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use ringlet_work::{Monitor, Rank, Result, Spin};

use super::layout::Round;

/// The words that the protocol runs on: shared memory and futexes, or loom's model of them.
pub(super) trait Words {
    fn load(&self, word: Word, order: Ordering) -> u32;
    fn store(&self, word: Word, value: u32, order: Ordering);
    fn add(&self, word: Word, delta: i32, order: Ordering);
    fn fence(&self, order: Ordering);
    /// Sleeps for at most `max_sleep`, unless the word no longer holds `seen`.
    fn sleep(&self, word: Word, seen: u32, max_sleep: Duration);
    fn wake(&self, word: Word);
}

#[derive(Clone, Copy)]
pub(super) enum Word {
    /// The last round that `rank` published in `slot`.
    Flag { rank: Rank, slot: usize },
    /// How many peers sleep on a flag of `rank`.
    Sleepers { rank: Rank },
}

pub(super) struct Lockstep {
    pub(super) rank: Rank,
    pub(super) size: usize,
    pub(super) spin: Spin,
    /// The last round published.
    pub(super) round: Round,
}

impl Lockstep {
    pub(super) fn new(rank: Rank, size: usize, spin: Spin) -> Self {
        Self { rank, size, spin, round: Round(0) }
    }

    fn flag(&self, rank: Rank) -> Word {
        Word::Flag { rank, slot: self.round.slot() }
    }

    pub(super) fn publish(&mut self, words: &impl Words) {
        self.round = self.round.next();
        // PUBLISH: pairs with the Acquire in `has_published`.
        words.store(self.flag(self.rank), self.round.0, Release);
        // SLEEP: with the fence in `sleep_on`, either a sleeper sees the flag or we see it.
        words.fence(SeqCst);
        if words.load(Word::Sleepers { rank: self.rank }, Relaxed) != 0 {
            words.wake(self.flag(self.rank));
        }
    }

    pub(super) fn has_published(&self, words: &impl Words, rank: Rank) -> bool {
        // PUBLISH: pairs with the Release in `publish`.
        words.load(self.flag(rank), Acquire) == self.round.0
    }

    /// Returns once every peer has published this rank's last round.
    pub(super) fn wait(&self, words: &impl Words, monitor: &mut dyn Monitor) -> Result<()> {
        let mut spinner = self.spin.start();
        // Each rank begins with its next neighbour, so that they do not all poll one line.
        let peers = (self.rank + 1..self.size).chain(0..self.rank);
        for peer in peers {
            while !self.has_published(words, peer) {
                if !spinner.once_more() {
                    return self.wait_asleep(words, monitor);
                }
            }
        }
        Ok(())
    }

    #[cold]
    fn wait_asleep(&self, words: &impl Words, monitor: &mut dyn Monitor) -> Result<()> {
        let mut missing: Vec<Rank> = (0..self.size).filter(|&peer| peer != self.rank).collect();
        loop {
            missing.retain(|&peer| !self.has_published(words, peer));
            let Some(&last) = missing.last() else { break };
            self.sleep_on(words, last, monitor.blocked(&missing)?);
        }
        monitor.resumed();
        Ok(())
    }

    fn sleep_on(&self, words: &impl Words, rank: Rank, max_sleep: Duration) {
        words.add(Word::Sleepers { rank }, 1, Relaxed);
        // SLEEP: see `publish`.
        words.fence(SeqCst);
        let seen = words.load(self.flag(rank), Relaxed);
        if seen != self.round.0 {
            words.sleep(self.flag(rank), seen, max_sleep);
        }
        words.add(Word::Sleepers { rank }, -1, Relaxed);
    }
}

#[cfg(test)]
mod model;

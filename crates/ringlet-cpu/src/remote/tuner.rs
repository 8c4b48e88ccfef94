//! Finds, by timing both, whether private buffers move faster through the kernel or through
//! shared memory.
//!
//! The kernel copies once, but pins page by page. Which wins depends on the size of the pages, on
//! the caches that the cores share and on whether the data is fresh, and differs threefold either way.

use std::collections::BTreeMap;
use std::time::Duration;

use ringlet_call::OpType;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum CopyBy {
    /// Into shared memory and out again.
    Ranks,
    Kernel,
}

/// Each way is tried this often in a row, since its first call finds the caches set for the other.
const TRIAL: u32 = 2;
/// The slower way is tried again once the faster has run for this many times what that will lose.
const PATIENCE: f32 = 64.0;

/// For one operation and sizes within a factor of two.
#[derive(Default)]
struct Timings {
    calls: u32,
    /// The last two times a byte, for each way. The lesser counts, as a hiccup only adds.
    costs: [[f32; 2]; 2],
    /// The calls since the last trial.
    streak: u32,
    /// The way on trial, and the calls that it has left.
    trial: Option<(CopyBy, u32)>,
}

impl Timings {
    fn cost(&self, way: CopyBy) -> f32 {
        let [last, before] = self.costs[way as usize];
        last.min(before)
    }

    fn ranking(&self) -> [CopyBy; 2] {
        let kernel_wins = self.cost(CopyBy::Kernel) < self.cost(CopyBy::Ranks);
        if kernel_wins { [CopyBy::Kernel, CopyBy::Ranks] } else { [CopyBy::Ranks, CopyBy::Kernel] }
    }
}

#[derive(Default)]
pub(crate) struct Tuner(BTreeMap<(u8, u32), Timings>);

impl Tuner {
    fn timings(&mut self, op_type: OpType, bytes: usize) -> &mut Timings {
        self.0.entry((op_type as u8, bytes.max(1).ilog2())).or_default()
    }

    /// The way for the next call. A call that is made only once or twice never asks the kernel.
    pub(crate) fn choose(&mut self, op_type: OpType, bytes: usize) -> CopyBy {
        let timings = self.timings(op_type, bytes);
        match timings.trial {
            _ if timings.calls < TRIAL => CopyBy::Ranks,
            Some((way, _)) => way,
            None => timings.ranking()[0],
        }
    }

    pub(crate) fn record(&mut self, op_type: OpType, bytes: usize, way: CopyBy, took: Duration) {
        let timings = self.timings(op_type, bytes);
        let costs = &mut timings.costs[way as usize];
        *costs = [took.as_secs_f32() / bytes.max(1) as f32, costs[0]];
        (timings.calls, timings.streak) = (timings.calls.saturating_add(1), timings.streak + 1);
        let [faster, slower] = timings.ranking();
        let loss = (timings.cost(slower) / timings.cost(faster) - 1.0).clamp(0.25, 8.0);
        timings.trial = match timings.trial {
            Some((way, left)) => (left > 1).then_some((way, left - 1)),
            None if timings.streak as f32 >= PATIENCE * TRIAL as f32 * loss => {
                Some((slower, TRIAL))
            }
            None => return,
        };
        timings.streak = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time that 2,000 calls take, over what the faster way alone would.
    fn regret(tuner: &mut Tuner, micros: [u64; 2]) -> f64 {
        let call = |number: u64| {
            let way = tuner.choose(OpType::Broadcast, 1 << 20);
            let hiccup = if number.is_multiple_of(97) { 10_000 } else { 0 };
            let took = Duration::from_micros(micros[way as usize] + hiccup);
            tuner.record(OpType::Broadcast, 1 << 20, way, took);
            micros[way as usize]
        };
        (0..2000).map(call).sum::<u64>() as f64 / (2000 * micros[0].min(micros[1])) as f64
    }

    #[test]
    fn it_keeps_to_the_faster_way_despite_hiccups_and_follows_a_change() {
        for micros in [[100, 300], [300, 100], [100, 110]] {
            assert!(regret(&mut Tuner::default(), micros) < 1.03);
        }
        let mut tuner = Tuner::default();
        regret(&mut tuner, [100, 150]);
        assert!(regret(&mut tuner, [100, 50]) < 1.1);
        assert_eq!(tuner.choose(OpType::Broadcast, 4 << 20), CopyBy::Ranks);
    }
}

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

/// Each way twice, since its first call finds the caches set for the other. A call that is made
/// only once or twice never asks the kernel.
const TRIAL: [CopyBy; 4] = [CopyBy::Ranks, CopyBy::Ranks, CopyBy::Kernel, CopyBy::Kernel];
/// The calls between two trials, where the slower way takes twice as long. They grow with the
/// difference, so that trials lose about a hundredth of the time.
const BETWEEN_TRIALS: f32 = 200.0;

/// For one operation, and sizes within a factor of two.
#[derive(Default)]
struct Timings {
    /// Since the last trial began.
    calls: usize,
    /// Each way's least time a byte in it, as a hiccup only adds.
    costs: [Option<f32>; 2],
    /// Whether another rank last chose the kernel.
    follows_kernel: bool,
}

#[derive(Default)]
pub(crate) struct Tuner(BTreeMap<(u8, u32), Timings>);

impl Tuner {
    fn timings(&mut self, op_type: OpType, bytes: usize) -> &mut Timings {
        self.0.entry((op_type as u8, bytes.max(1).ilog2())).or_default()
    }

    /// The way for the next call, whose time is to be recorded. With none the ranks copy, untimed.
    pub(crate) fn next(&mut self, op_type: OpType, bytes: usize) -> Option<CopyBy> {
        let Timings { calls, costs, .. } = self.timings(op_type, bytes);
        let [ranks, kernel] = costs.map(|cost| cost.unwrap_or(f32::MAX));
        let loss = (ranks.max(kernel) / ranks.min(kernel) - 1.0).clamp(0.25, 4.0);
        if *calls as f32 >= BETWEEN_TRIALS * loss {
            (*calls, *costs) = Default::default();
        }
        *calls += 1;
        TRIAL.get(*calls - 1).copied().or((kernel < ranks).then_some(CopyBy::Kernel))
    }

    pub(crate) fn record(&mut self, op_type: OpType, bytes: usize, way: CopyBy, took: Duration) {
        let Timings { calls, costs, .. } = self.timings(op_type, bytes);
        let cost = took.as_secs_f32().max(1e-9) / bytes.max(1) as f32;
        if *calls <= TRIAL.len() || costs[way as usize].is_none() {
            costs[way as usize] = Some(costs[way as usize].map_or(cost, |least| least.min(cost)));
        }
    }

    /// Whether the rank that chooses for such calls last chose the kernel, and so likely will again.
    pub(crate) fn follows_kernel(&mut self, op_type: OpType, bytes: usize) -> &mut bool {
        &mut self.timings(op_type, bytes).follows_kernel
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time that 2,000 calls take, over what the faster way alone would.
    fn regret(tuner: &mut Tuner, micros: [u64; 2]) -> f64 {
        let call = |number: u64| {
            let way = tuner.next(OpType::Broadcast, 1 << 20).unwrap_or(CopyBy::Ranks);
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
        assert_eq!(tuner.next(OpType::Broadcast, 4 << 20), Some(CopyBy::Ranks));
    }
}

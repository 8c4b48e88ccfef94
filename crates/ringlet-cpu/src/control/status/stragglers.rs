//! Who comes last in a job that runs.
//!
//! A rank is late by what another has waited for it, but by no more than that one has spent longer
//! in calls. So a rank that only waits for a third is not blamed, and nor is one that moves its
//! host's data, since either is in calls as long as those who wait for it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Picture;
use super::wording::seconds;
use crate::control::protocol::Peer;
use crate::control::protocol::report::{Load, WaitSums};

const LEAST_SHARE: f64 = 0.05;
/// Less than the worst one's share times this is the ranks' ordinary jitter.
const LEAST_OF_WORST: f64 = 0.5;
/// One or two long waits, as at the start or for a checkpoint, make no straggler.
const FEWEST_WAITS: f64 = 2.5;
const SHORTEST_WINDOW: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Straggler {
    pub(crate) peer: Peer,
    /// Of the time.
    pub(crate) share: f64,
    /// In a typical call that waits for it.
    pub(crate) late_by: Duration,
    pub(crate) window: Duration,
}

impl Picture {
    /// The worst first: of the last seconds, or else of the last minute, for steps that are long.
    pub(crate) fn stragglers(&self) -> Vec<Straggler> {
        (0..2)
            .map(|window| self.stragglers_in(window))
            .find(|it| !it.is_empty())
            .unwrap_or_default()
    }

    fn stragglers_in(&self, window: usize) -> Vec<Straggler> {
        let load = |peer| {
            Some(&self.report(peer)?.loads[window]).filter(|it| it.window >= SHORTEST_WINDOW)
        };
        let in_calls = |load: &Load| load.in_calls.div_duration_f64(load.window).min(1.0);
        let mut worst = BTreeMap::<Peer, Straggler>::new();
        for waiter in self.answers.keys().filter_map(|&peer| load(peer)) {
            for &(peer, WaitSums(sum, squares)) in &waiter.waits {
                let Some(late) = load(peer).filter(|_| sum * sum >= FEWEST_WAITS * squares) else {
                    continue;
                };
                let waited = sum / waiter.window.as_secs_f64();
                let share = waited.min(in_calls(waiter) - in_calls(late));
                if share >= worst.get(&peer).map_or(LEAST_SHARE, |it| it.share) {
                    // Weighted by their length, so that many short waits do not hide the long ones.
                    let late_by = Duration::try_from_secs_f64(squares / sum).unwrap_or_default();
                    worst.insert(peer, Straggler { peer, share, late_by, window: waiter.window });
                }
            }
        }
        let mut stragglers = Vec::from_iter(worst.into_values());
        stragglers.sort_by(|a, b| b.share.total_cmp(&a.share));
        let least = stragglers.first().map_or(0.0, |worst| worst.share * LEAST_OF_WORST);
        stragglers.retain(|straggler| straggler.share >= least);
        stragglers
    }

    pub(crate) fn describe_straggler(&self, straggler: &Straggler) -> String {
        let &Straggler { peer, share, late_by, window } = straggler;
        format!(
            "{} is a straggler: it comes last by {}, which has cost {:.0}% of the last {:.0} s",
            self.subject(peer),
            seconds(late_by),
            100.0 * share,
            window.as_secs_f64()
        )
    }
}

//! Finds who holds up a call, by asking the members' nodes what their ranks are doing.
//!
//! On one host a waiter sees who is missing. Between hosts it sees only the neighbour that it
//! waits for, so it asks all. A missing rank may itself be waiting in this group, in an earlier
//! call or for a message, and then the fault lies further along that chain. In a large group the
//! higher ranks hold back, and use the answer that a lower one passes around.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringlet_work::{Deadline, Error, Interrupt, Rank, Result, TICK};

use crate::control::{GroupData, Message, Report, Stragglers};
use crate::membership::Membership;

/// A group with more ranks than this does not have them all ask each other.
const SMALL_GROUP: usize = 32;

/// Who holds up collective `seq`, or a message if that is `None`. The caller waits for `awaited`.
pub(super) fn stragglers(
    group: &Membership,
    seq: Option<u64>,
    awaited: &[Rank],
    interrupt: Interrupt<'_>,
) -> Result<Stragglers> {
    let one_host = group.is_on_one_host();
    let mut probe = Probe { group, one_host, interrupt, reports: BTreeMap::new() };
    let Some(seq) = seq else { return probe.trace(0, awaited.to_vec()) };
    let is_large = !one_host && group.rank_info.size > SMALL_GROUP;
    if is_large && let Some(stragglers) = probe.await_turn(seq)? {
        return Ok(stragglers);
    }
    let mut missing = if one_host { awaited.to_vec() } else { group.others().collect() };
    probe.ask(&missing)?;
    missing.retain(|rank| probe.reports[rank].entered.is_none_or(|entered| entered < seq));
    let stragglers =
        probe.trace(seq, if missing.is_empty() { awaited.to_vec() } else { missing })?;
    if is_large {
        group.node.gossip(
            group.id,
            &group.group_state,
            &Message::Stragglers(stragglers.clone()),
            false,
        );
    }
    Ok(stragglers)
}

struct Probe<'a> {
    group: &'a Membership,
    one_host: bool,
    interrupt: Interrupt<'a>,
    reports: BTreeMap<Rank, Report>,
}

impl Probe<'_> {
    /// Follows who waits for whom from `missing` on, to the ranks that wait for nobody. Where the
    /// chain ends in a circle, as in a deadlock, it is `missing` that are named.
    fn trace(&mut self, seq: u64, missing: Vec<Rank>) -> Result<Stragglers> {
        let group = self.group;
        let ranks: BTreeMap<Rank, Rank> = group.global_ranks.iter().copied().zip(0..).collect();
        let mut reached: BTreeSet<Rank> = missing.iter().copied().collect();
        let mut frontier = missing.clone();
        while !frontier.is_empty() {
            self.ask(&frontier)?;
            let next = frontier.iter().flat_map(|rank| &self.reports[rank].waits_for);
            let next = next.filter_map(|label| ranks.get(label).copied());
            frontier =
                next.filter(|&rank| rank != group.rank_info.rank && reached.insert(rank)).collect();
        }
        let is_idle = |rank: &Rank| self.reports[rank].waits_for.is_empty();
        let idle: Vec<_> = reached.into_iter().filter(is_idle).collect();
        let at_fault = if idle.is_empty() { &missing } else { &idle };
        let held_up = missing.iter().filter(|rank| at_fault.binary_search(rank).is_err());
        let line = |&rank: &Rank| {
            format!("rank {} {}", group.global_ranks[rank], self.reports[&rank].doing)
        };
        let doing = at_fault.iter().chain(held_up.filter(|_| !idle.is_empty())).map(line).collect();
        Ok(Stragglers { seq, ranks: group.to_global(at_fault), doing })
    }

    /// Gets a report of each of `ranks`, or makes one of its silence.
    fn ask(&mut self, ranks: &[Rank]) -> Result<()> {
        let group = self.group;
        let ranks: Vec<_> =
            ranks.iter().copied().filter(|rank| !self.reports.contains_key(rank)).collect();
        let number = group.group_state.update(|data| {
            data.probes += 1;
            data.probes
        });
        ranks.iter().for_each(|&rank| group.send(rank, Message::Probe { number }, None));
        let stand_in = |entered, doing: String| Report { entered, waits_for: Vec::new(), doing };
        let report = |data: &GroupData, rank: Rank| {
            let peer = group.peers[rank];
            Some(match (data.reports.get(&peer), data.left.get(&peer)) {
                (_, Some(&finished)) => stand_in(finished, "has left the group".into()),
                (Some((answers, report)), _) if *answers >= number => report.clone(),
                _ => stand_in(None, format!("is gone: {}", group.node.loss(peer)?.how)),
            })
        };
        let limit = if self.one_host { 10 * TICK } else { 30 * TICK };
        self.await_data(limit, |data| {
            ranks.iter().all(|&rank| report(data, rank).is_some()).then_some(())
        })?;
        let silence = "does not answer: its process may be stopped, or its host out of reach";
        let data = group.group_state.data();
        for rank in ranks {
            let report = report(&data, rank).unwrap_or_else(|| stand_in(None, silence.into()));
            self.reports.insert(rank, report);
        }
        Ok(())
    }

    /// Gives the lower ranks time to pass their answer around.
    fn await_turn(&self, seq: u64) -> Result<Option<Stragglers>> {
        self.await_data(4 * TICK * (self.group.rank_info.rank + 1).ilog2(), |data| {
            let (when, stragglers) = data.stragglers.as_ref()?;
            (stragglers.seq == seq && when.elapsed() < 100 * TICK).then(|| stragglers.clone())
        })
    }

    fn await_data<T>(
        &self,
        limit: Duration,
        mut find: impl FnMut(&mut GroupData) -> Option<T>,
    ) -> Result<Option<T>> {
        let deadline = Deadline::after(limit);
        loop {
            let found = self.group.group_state.find(deadline.next_sleep(), &mut find);
            if found.is_some() || deadline.expired() {
                return Ok(found);
            }
            self.group.check()?;
            if (self.interrupt)() {
                return Err(Error::Interrupted);
            }
        }
    }
}

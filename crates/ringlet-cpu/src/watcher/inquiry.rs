//! Finds who holds up a call, by asking the members' nodes what their ranks are doing.
//!
//! On one host a waiter sees who is missing. Between hosts it sees only the neighbour that it
//! waits for, so it asks all. A missing rank may itself be waiting in this group, in an earlier
//! call or for a message, and then the fault lies further along that chain. In a large group the
//! higher ranks hold back, and use the answer that a lower one passes around.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringlet_work::{Deadline, Error, Interrupt, Rank, Result, TICK};

use crate::membership::Membership;
use crate::node::{Laggards, Message, Papers, Report};

/// A group with more ranks than this does not have them all ask each other.
const SMALL_GROUP: usize = 32;

/// Who holds up collective `seq`, or a message if that is `None`. The caller waits for `awaited`.
pub(super) fn laggards(
    group: &Membership,
    seq: Option<u64>,
    awaited: &[Rank],
    interrupt: Interrupt<'_>,
) -> Result<Laggards> {
    let one_host = group.is_on_one_host();
    let mut inquiry = Inquiry { group, one_host, interrupt, reports: BTreeMap::new() };
    let Some(seq) = seq else { return inquiry.trace(0, awaited.to_vec()) };
    let is_large = !one_host && group.rank_info.size > SMALL_GROUP;
    if is_large && let Some(laggards) = inquiry.await_turn(seq)? {
        return Ok(laggards);
    }
    let mut missing = if one_host { awaited.to_vec() } else { group.others().collect() };
    inquiry.ask(&missing)?;
    missing.retain(|rank| inquiry.reports[rank].entered.is_none_or(|entered| entered < seq));
    let laggards =
        inquiry.trace(seq, if missing.is_empty() { awaited.to_vec() } else { missing })?;
    if is_large {
        group.node.gossip(group.id, &group.desk, &Message::Laggards(laggards.clone()), false);
    }
    Ok(laggards)
}

struct Inquiry<'a> {
    group: &'a Membership,
    one_host: bool,
    interrupt: Interrupt<'a>,
    reports: BTreeMap<Rank, Report>,
}

impl Inquiry<'_> {
    /// Follows who waits for whom from `missing` on, to the ranks that wait for nobody. Where the
    /// chain ends in a circle, as in a deadlock, it is `missing` that are named.
    fn trace(&mut self, seq: u64, missing: Vec<Rank>) -> Result<Laggards> {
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
        Ok(Laggards { seq, ranks: group.labels(at_fault), doing })
    }

    /// Gets a report of each of `ranks`, or makes one of its silence.
    fn ask(&mut self, ranks: &[Rank]) -> Result<()> {
        let group = self.group;
        let ranks: Vec<_> =
            ranks.iter().copied().filter(|rank| !self.reports.contains_key(rank)).collect();
        let number = group.desk.update(|papers| {
            papers.inquiries += 1;
            papers.inquiries
        });
        ranks.iter().for_each(|&rank| group.send(rank, Message::Inquiry { number }, None));
        let stand_in = |entered, doing: String| Report { entered, waits_for: Vec::new(), doing };
        let report = |papers: &Papers, rank: Rank| {
            let peer = group.peers[rank];
            Some(match (papers.reports.get(&peer), papers.left.get(&peer)) {
                (_, Some(&finished)) => stand_in(finished, "has left the group".into()),
                (Some((answers, report)), _) if *answers >= number => report.clone(),
                _ => stand_in(None, format!("is gone: {}", group.node.fate(peer)?.how)),
            })
        };
        let limit = if self.one_host { 10 * TICK } else { 30 * TICK };
        self.await_papers(limit, |papers| {
            ranks.iter().all(|&rank| report(papers, rank).is_some()).then_some(())
        })?;
        let silence = "does not answer: its process may be stopped, or its host out of reach";
        let papers = group.desk.papers();
        for rank in ranks {
            let report = report(&papers, rank).unwrap_or_else(|| stand_in(None, silence.into()));
            self.reports.insert(rank, report);
        }
        Ok(())
    }

    /// Gives the lower ranks time to pass their answer around.
    fn await_turn(&self, seq: u64) -> Result<Option<Laggards>> {
        self.await_papers(4 * TICK * (self.group.rank_info.rank + 1).ilog2(), |papers| {
            let (when, laggards) = papers.laggards.as_ref()?;
            (laggards.seq == seq && when.elapsed() < 100 * TICK).then(|| laggards.clone())
        })
    }

    fn await_papers<T>(
        &self,
        limit: Duration,
        mut find: impl FnMut(&mut Papers) -> Option<T>,
    ) -> Result<Option<T>> {
        let deadline = Deadline::after(limit);
        loop {
            let found = self.group.desk.find(deadline.next_sleep(), &mut find);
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

//! Finds who holds up a call, by asking the members' nodes what their ranks are doing.
//!
//! On one host a waiter sees who is missing. Between hosts it sees only the neighbour that it
//! waits for, so it asks all. A missing rank may itself be waiting in this group, in an earlier
//! call or for a message, and then the fault lies further along that chain. In a large group the
//! higher ranks hold back, and use the answer that a lower one passes around.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use ringlet_work::{CallSite, NamedRanks, Namer, Rank, TICK};

use super::message::Report;
use super::{Group, GroupId, Links, Message, Peer, Protocol, Stragglers};

/// A group with more ranks than this does not have them all ask each other.
const SMALL_GROUP: usize = 32;

/// A wait that has gone on for long enough to be of interest to others.
#[derive(Clone)]
pub(crate) struct Stall {
    pub(crate) site: CallSite,
    /// Those that it waits for.
    pub(crate) ranks: NamedRanks,
    pub(crate) since: Instant,
}

/// What a group keeps for its own probes and those of others.
#[derive(Default)]
pub(super) struct Probes {
    /// This rank's long waits, each under its waiter's key.
    stalls: BTreeMap<usize, Stall>,
    /// The number of the last question that this rank asked.
    asked: u64,
    /// Each peer's latest report, with the number of the question that it answers.
    reports: BTreeMap<Peer, (u64, Report)>,
    stragglers: Option<(Instant, Stragglers)>,
}

impl Probes {
    pub(super) fn hear_report(&mut self, from: Peer, number: u64, report: Report) {
        self.reports.insert(from, (number, report));
    }

    /// Tells whether they are new.
    pub(super) fn hear_stragglers(&mut self, stragglers: &Stragglers, now: Instant) -> bool {
        let is_new = self.stragglers.as_ref().is_none_or(|(_, old)| old.seq < stragglers.seq);
        if is_new {
            self.stragglers = Some((now, stragglers.clone()));
        }
        is_new
    }
}

impl Protocol {
    /// Records the long wait of the waiter with this `key`, or that it has ended.
    pub(crate) fn set_stall(&mut self, id: GroupId, key: usize, stall: Option<Stall>) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.probes.stalls.remove(&key);
        group.probes.stalls.extend(stall.map(|stall| (key, stall)));
    }

    /// This rank's long waits in a group.
    pub(crate) fn stalls(&self, id: GroupId) -> impl Iterator<Item = &Stall> {
        self.groups.get(&id).into_iter().flat_map(|group| group.probes.stalls.values())
    }

    /// What this rank last did in one group, and what it waits for in any.
    pub(super) fn report(&self, group: &Group) -> Report {
        let entered = group.is_made().then(|| group.state.entered());
        let unmade = "has not made this group, or has made it with another backend";
        let last = entered.map_or(unmade.into(), |_| group.state.last_call());
        let stalls = self.groups.keys().flat_map(|&id| self.stalls(id));
        let describe = |Stall { site, ranks, since }: &Stall| {
            let seconds = (self.links.now - *since).as_secs_f64();
            format!(", and has waited {seconds:.1}s for {ranks} in {site}")
        };
        let waits: String = stalls.take(4).map(describe).collect();
        let doing =
            last + if waits.is_empty() { ", and is not waiting in any group" } else { &waits };
        let waits_for = self.stalls(group.id).flat_map(|stall| stall.ranks.to_vec()).collect();
        Report { entered, waits_for, doing }
    }
}

/// One waiter's search. It is polled after each event, and at least once a [`TICK`].
pub(crate) struct Probe<'a> {
    group: GroupId,
    global_ranks: &'a [Rank],
    name: Namer<'a>,
    /// Absent for a message.
    seq: Option<u64>,
    awaited: &'a [Rank],
    reports: BTreeMap<Rank, Report>,
    /// The question that is out: its number, and to whom.
    asking: Option<(u64, Vec<Rank>)>,
    /// When that question was asked, or else when the search began.
    since: Option<Instant>,
}

impl<'a> Probe<'a> {
    /// Looks for who holds up collective `seq`, in which the caller waits for `awaited`.
    pub(crate) fn new(
        group: GroupId,
        global_ranks: &'a [Rank],
        name: Namer<'a>,
        seq: Option<u64>,
        awaited: &'a [Rank],
    ) -> Self {
        let (reports, asking, since) = Default::default();
        Self { group, global_ranks, name, seq, awaited, reports, asking, since }
    }

    pub(crate) fn poll(&mut self, protocol: &mut Protocol) -> Option<Stragglers> {
        let (group, links) = (protocol.groups.get_mut(&self.group)?, &mut protocol.links);
        let one_host = group.members.iter().all(|&peer| links.is_local(peer));
        let asks_all = !one_host && self.seq.is_some();
        let is_large = asks_all && group.members.len() > SMALL_GROUP;
        let waited = links.now - *self.since.get_or_insert(links.now);
        if self.asking.is_some() {
            self.collect(group, links, waited >= if one_host { 10 * TICK } else { 30 * TICK })?;
        } else if is_large {
            // Gives the lower ranks time to pass their answer around.
            match &group.probes.stragglers {
                Some((when, heard))
                    if Some(heard.seq) == self.seq && links.now - *when < 100 * TICK =>
                {
                    return Some(heard.clone());
                }
                _ if waited < 4 * TICK * (group.rank + 1).ilog2() => return None,
                _ => {}
            }
        }
        let missing =
            self.missing(if asks_all { group.others().collect() } else { self.awaited.to_vec() });
        let reached = self.trace(&missing, group.rank);
        let unasked: Vec<_> =
            reached.iter().copied().filter(|r| !self.reports.contains_key(r)).collect();
        if !unasked.is_empty() {
            group.probes.asked += 1;
            let number = group.probes.asked;
            unasked.iter().for_each(|&rank| group.send(rank, Message::Probe { number }, links));
            (self.asking, self.since) = (Some((number, unasked)), Some(links.now));
            // No event will come of a rank that is known to be gone.
            return self.poll(protocol);
        }
        let stragglers = self.verdict(&missing, reached);
        if is_large {
            group.gossip(&Message::Stragglers(stragglers.clone()), false, links);
        }
        Some(stragglers)
    }

    /// Takes a report of each rank that was asked, or makes one of its silence if `time_is_up`.
    fn collect(&mut self, group: &Group, links: &Links, time_is_up: bool) -> Option<()> {
        let (number, ranks) = self.asking.as_ref()?;
        let stand_in =
            |entered, doing: &str| Report { entered, waits_for: vec![], doing: doing.into() };
        let silence = "does not answer: its process may be stopped, or its host out of reach";
        let report = |&rank: &Rank| {
            let peer = group.members[rank];
            let answer = group.probes.reports.get(&peer).filter(|(answers, _)| answers >= number);
            let report = match (group.left.get(&peer), answer, links.loss(peer)) {
                (Some(&finished), ..) => stand_in(finished, "has left the group"),
                (_, Some((_, report)), _) => report.clone(),
                (.., Some(loss)) => stand_in(None, &format!("is gone: {}", loss.how)),
                _ => time_is_up.then(|| stand_in(None, silence))?,
            };
            Some((rank, report))
        };
        self.reports.extend(ranks.iter().map(report).collect::<Option<Vec<_>>>()?);
        Some(())
    }

    /// Those of `ranks` that are not known to have entered the collective; if none, the awaited.
    fn missing(&self, mut ranks: Vec<Rank>) -> Vec<Rank> {
        let entered = |rank: &Rank| self.reports.get(rank).and_then(|report| report.entered);
        ranks.retain(|rank| entered(rank) < self.seq);
        if ranks.is_empty() { self.awaited.to_vec() } else { ranks }
    }

    /// Follows who waits for whom from `missing` on, as far as the reports go.
    fn trace(&self, missing: &[Rank], me: Rank) -> BTreeSet<Rank> {
        let ranks: BTreeMap<Rank, Rank> = self.global_ranks.iter().copied().zip(0..).collect();
        let mut reached: BTreeSet<Rank> = missing.iter().copied().collect();
        let mut frontier = missing.to_vec();
        while let Some(rank) = frontier.pop() {
            let labels = self.reports.get(&rank).into_iter().flat_map(|report| &report.waits_for);
            let next = labels.filter_map(|label| ranks.get(label).copied());
            frontier.extend(next.filter(|&rank| rank != me && reached.insert(rank)));
        }
        reached
    }

    /// Names the ranks that wait for nobody. Where the chains end in a circle, as in a deadlock,
    /// it is `missing` that are named.
    fn verdict(&self, missing: &[Rank], reached: BTreeSet<Rank>) -> Stragglers {
        let is_idle = |rank: &Rank| self.reports[rank].waits_for.is_empty();
        let idle: Vec<_> = reached.into_iter().filter(is_idle).collect();
        let at_fault = if idle.is_empty() { missing } else { &idle };
        let held_up = missing.iter().filter(|rank| !idle.is_empty() && !is_idle(rank));
        let line = |&rank: &Rank| {
            // The message's first line says where a lone straggler runs.
            let name = (self.name)(&[rank]);
            let name = if at_fault == [rank] { name.numbers() } else { name };
            format!("{name} {}", self.reports[&rank].doing)
        };
        Stragglers {
            seq: self.seq.unwrap_or(0),
            ranks: (self.name)(at_fault),
            doing: at_fault.iter().chain(held_up).map(line).collect(),
        }
    }
}

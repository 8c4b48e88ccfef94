//! Who holds up whom: the one verdict of `ringlet status`, the warning and the timeout error.
//!
//! A rank in a collective waits for the members that have not entered it, or if all have, for those
//! that its transport names. Waits are followed from rank to rank, in any group, to those that wait
//! for nobody. If there are none the waits form a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use super::Picture;
use crate::control::protocol::report::{Answer, Finding, GroupReport, HeldUp, Wait};
use crate::control::protocol::{GroupId, Peer};

/// A rank that has waited for less is busy, and not held up.
pub(crate) const LONG_WAIT: Duration = Duration::from_millis(500);
/// A call on a GPU may only be behind a long computation.
pub(crate) const LONG_ON_GPU: Duration = Duration::from_secs(10);

/// One wait, and the ranks that could end it.
pub(super) struct Edge<'a> {
    pub(super) waiter: Peer,
    pub(super) wait: &'a Wait,
    /// Shared by all who wait in one collective.
    pub(super) targets: Rc<[Peer]>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Cause {
    is_cycle: bool,
    culprits: Vec<Peer>,
}

struct Graph<'a> {
    picture: &'a Picture,
    edges: BTreeMap<Peer, Vec<Edge<'a>>>,
    missing: BTreeMap<(GroupId, u64), Rc<[Peer]>>,
}

impl Picture {
    /// What holds up the waits of `least` and longer, the one that holds up most first. `own` is
    /// the asker's wait: it counts however short it is, and only what holds it up is given.
    pub(crate) fn findings(&self, least: Duration, own: Option<(Peer, &Wait)>) -> Vec<Finding> {
        let waits = self.reports().flat_map(|(peer, it)| it.waits.iter().map(move |w| (peer, w)));
        let is_own =
            |peer, wait: &Wait| own.is_some_and(|it| (it.0, &it.1.site) == (peer, &wait.site));
        let waits = waits.filter(|&(peer, wait)| wait.waited >= least && !is_own(peer, wait));
        let mut graph = Graph { picture: self, edges: BTreeMap::new(), missing: BTreeMap::new() };
        own.into_iter().chain(waits).for_each(|(waiter, wait)| graph.add(waiter, wait));

        let (mut causes, mut held_up) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for edge in graph.edges.values().flatten() {
            let cause = causes.entry(edge.targets.clone()).or_insert_with(|| graph.cause(edge));
            held_up.entry(cause.clone()).or_default().push(edge);
        }
        let may_be_busy = |edge: &&Edge<'_>| edge.wait.is_cuda && edge.wait.waited < LONG_ON_GPU;
        held_up.retain(|cause, edges| match own {
            Some((_, own)) => edges.iter().any(|edge| std::ptr::eq(edge.wait, own)),
            None => !(cause.is_cycle && edges.iter().any(may_be_busy)),
        });
        let mut held_up = Vec::from_iter(held_up);
        held_up.sort_by_key(|(_, edges)| std::cmp::Reverse(edges.len()));
        let mut findings =
            Vec::from_iter(held_up.iter().map(|(it, edges)| graph.finding(it, edges)));
        findings.extend(self.ended_unnoticed(&findings).filter(|_| own.is_none()));
        findings
    }

    /// The ranks that have ended, unless they are named already or the job has gone on without them.
    fn ended_unnoticed(&self, findings: &[Finding]) -> Option<Finding> {
        let is_named = |peer| findings.iter().any(|finding| finding.culprits.contains(peer));
        let ended =
            self.answers.iter().filter(|(it, how)| matches!(how, Answer::Ended) && !is_named(it));
        let culprits = Vec::from_iter(ended.map(|(peer, _)| *peer));
        let line = match culprits[..] {
            _ if self.reports().any(|(_, report)| report.has_recovered) => return None,
            [] => return None,
            [one] => format!("{} has ended", self.subject(one)),
            _ => format!("{} have ended", self.named(&culprits)),
        };
        Some(Finding { culprits, is_deadlock: false, held_up: Vec::new(), lines: vec![line] })
    }

    pub(super) fn group_report(&self, peer: Peer, id: GroupId) -> Option<&GroupReport> {
        self.report(peer)?.groups.iter().find(|group| group.id == id)
    }
}

impl<'a> Graph<'a> {
    fn add(&mut self, waiter: Peer, wait: &'a Wait) {
        let picture = self.picture;
        let missing = |seq| {
            let entered = |peer| picture.group_report(peer, wait.group).map(|group| group.entered);
            // That a rank could not be asked is nothing against it.
            let is_known =
                |peer| picture.answers.get(&peer).is_some_and(|it| !matches!(it, Answer::Unknown));
            wait.members
                .iter()
                .filter(|&peer| is_known(peer) && entered(peer) < Some(seq))
                .collect()
        };
        let key = wait.seq.filter(|_| !wait.is_cuda).map(|seq| (wait.group, seq));
        let missing =
            key.map(|key| self.missing.entry(key).or_insert_with(|| missing(key.1)).clone());
        // A call that is still queued has not been entered by its own rank.
        let is_empty = |missing: &Rc<[Peer]>| missing.iter().all(|&peer| peer == waiter);
        let targets =
            missing.filter(|it| !is_empty(it)).unwrap_or_else(|| wait.awaited.iter().collect());
        self.edges.entry(waiter).or_default().push(Edge { waiter, wait, targets });
    }

    fn edges_of(&self, peer: Peer, group: Option<GroupId>) -> impl Iterator<Item = &Edge<'a>> {
        let edges = self.edges.get(&peer).into_iter().flatten();
        edges.filter(move |edge| group.is_none_or(|group| edge.wait.group == group))
    }

    /// All whom `targets` lead to, themselves included; with a `group`, through waits in it alone.
    fn reach(&self, targets: &[Peer], group: Option<GroupId>) -> BTreeSet<Peer> {
        let (mut reached, mut followed) = (BTreeSet::from_iter(targets.to_vec()), BTreeSet::new());
        let mut frontier = targets.to_vec();
        while let Some(peer) = frontier.pop() {
            let edges = self.edges_of(peer, group);
            for edge in edges.filter(|edge| followed.insert(Rc::as_ptr(&edge.targets).addr())) {
                frontier.extend(edge.targets.iter().filter(|&&next| reached.insert(next)));
            }
        }
        reached
    }

    /// Those of them that wait for nobody.
    fn ends(&self, targets: &[Peer], group: Option<GroupId>) -> Vec<Peer> {
        let reached = self.reach(targets, group).into_iter();
        reached.filter(|&peer| self.edges_of(peer, group).next().is_none()).collect()
    }

    fn cause(&self, edge: &Edge<'_>) -> Cause {
        match self.ends(&edge.targets, None) {
            culprits if culprits.is_empty() => {
                let cycle = Vec::from_iter(self.cycle(edge.waiter).iter().map(|edge| edge.waiter));
                Cause { is_cycle: true, culprits: self.reach(&cycle, None).into_iter().collect() }
            }
            culprits => Cause { is_cycle: false, culprits },
        }
    }

    /// Follows first waits from `peer` until they come round, and returns that round.
    fn cycle(&self, mut peer: Peer) -> Vec<&Edge<'a>> {
        let (mut path, mut places) = (Vec::new(), BTreeMap::new());
        while let Some(edge) = self.edges.get(&peer).and_then(|edges| edges.first())
            && *places.entry(peer).or_insert(path.len()) == path.len()
        {
            path.push(edge);
            peer = edge.targets.iter().copied().find(|&next| next != peer).unwrap_or(peer);
        }
        path.split_off(places.get(&peer).copied().unwrap_or(0))
    }

    fn finding(&self, cause: &Cause, edges: &[&Edge<'_>]) -> Finding {
        let (mut ends, mut alike) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for Edge { waiter, wait, targets } in edges {
            let find = || Rc::<[Peer]>::from(self.ends(targets, Some(wait.group)));
            let ends = ends.entry((wait.group, targets)).or_insert_with(find);
            let at_fault = if ends.is_empty() { targets.clone() } else { ends.clone() };
            alike.entry((wait.group, wait.seq, at_fault)).or_default().push(*waiter);
        }
        let held_up = alike.into_iter().map(|((group, seq, at_fault), waiters)| {
            let (waiters, at_fault) =
                (waiters.into_iter().collect(), at_fault.iter().copied().collect());
            HeldUp { group, seq, waiters, at_fault }
        });
        let (is_deadlock, lines) = match cause.is_cycle {
            true => {
                let cycle = cause.culprits.first().map(|&first| self.cycle(first));
                self.picture.describe_cycle(&cause.culprits, &cycle.unwrap_or_default(), edges)
            }
            false => (false, self.picture.describe_culprits(&cause.culprits, edges)),
        };
        Finding { culprits: cause.culprits.clone(), is_deadlock, held_up: held_up.collect(), lines }
    }
}

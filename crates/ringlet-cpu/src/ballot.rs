//! How the survivors of a fault agree on who is left. It owns no socket and no clock.
//!
//! Steps: each rank follows the lowest rank that it has not itself seen lost, and sends it the
//!   losses that it has seen. A rank that follows itself asks everyone, and decides once each has
//!   either joined it or been reported lost. A rank that has decided answers any question with
//!   the verdict, so a successor to a dead chair adopts what that chair had begun to announce.
//! Cost: 3(P - 1) messages for each chair that is tried.
//! Safe: a verdict only counts once all its survivors have passed a barrier in the new group.
//!   Each rank accepts one verdict, so two groups that pass are disjoint, and cannot both hold
//!   more than half of the ranks.

use std::collections::{BTreeMap, BTreeSet};

use ringlet_work::Rank;
use serde::{Deserialize, Serialize};

/// For each rank that is gone, whether its death is certain.
type Losses = BTreeMap<Rank, bool>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    Ask,
    Join(Losses),
    Decided(Verdict),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    /// `unreachable` are the ranks that are left out but may still be alive.
    Survivors { ranks: Vec<Rank>, unreachable: Vec<Rank> },
    /// These ranks are alive, but did not join in time.
    Absent(Vec<Rank>),
}

/// One rank's part.
pub(crate) struct Ballot {
    me: Rank,
    size: usize,
    /// What this rank has seen for itself. Hearsay could leave two ranks each deaf to the other.
    seen: Losses,
    /// What those who joined this rank have seen.
    reported: Losses,
    joined: BTreeSet<Rank>,
    /// Who is owed the verdict.
    audience: BTreeSet<Rank>,
    chair: Option<Rank>,
    verdict: Option<Verdict>,
    outgoing: Vec<(Rank, Note)>,
}

impl Ballot {
    pub(crate) fn new(me: Rank, size: usize) -> Self {
        Self {
            me,
            size,
            seen: Losses::new(),
            reported: Losses::new(),
            joined: BTreeSet::from([me]),
            audience: BTreeSet::new(),
            chair: None,
            verdict: None,
            outgoing: Vec::new(),
        }
    }

    pub(crate) fn saw_lost(&mut self, rank: Rank, certain: bool) {
        *self.seen.entry(rank).or_default() |= certain;
    }

    pub(crate) fn heard(&mut self, from: Rank, note: Note) {
        match note {
            _ if self.seen.contains_key(&from) => {}
            Note::Decided(verdict) => self.decide(verdict),
            Note::Ask => self.owe(from),
            Note::Join(losses) => {
                self.owe(from);
                // Of the two ends of a cut, the one that speaks first stays.
                if !self.reported.contains_key(&from) {
                    self.joined.insert(from);
                    for (rank, certain) in losses.into_iter().filter(|(rank, _)| *rank != self.me) {
                        *self.reported.entry(rank).or_default() |= certain;
                    }
                }
            }
        }
    }

    /// Ends the ballot, naming those who are still awaited.
    pub(crate) fn time_is_up(&mut self) {
        self.decide(Verdict::Absent(self.awaited()));
    }

    /// Acts on all that was seen and heard, and returns the notes to send.
    pub(crate) fn step(&mut self) -> Vec<(Rank, Note)> {
        let chair = (0..self.me).find(|rank| !self.seen.contains_key(rank)).unwrap_or(self.me);
        if self.verdict.is_none() && self.chair.replace(chair) != Some(chair) {
            if chair == self.me {
                self.audience.extend((0..self.size).filter(|&rank| rank != self.me));
                self.outgoing.extend(self.audience.iter().map(|&rank| (rank, Note::Ask)));
            } else {
                self.outgoing.push((chair, Note::Join(self.seen.clone())));
            }
        }
        if self.is_chair() && self.awaited().is_empty() {
            let (ranks, gone): (Vec<_>, Vec<_>) = (0..self.size).partition(|&r| !self.is_gone(r));
            let is_dead =
                |rank| [&self.seen, &self.reported].iter().any(|l| l.get(&rank) == Some(&true));
            let unreachable = gone.into_iter().filter(|&rank| !is_dead(rank)).collect();
            self.decide(Verdict::Survivors { ranks, unreachable });
        }
        std::mem::take(&mut self.outgoing)
    }

    pub(crate) fn is_chair(&self) -> bool {
        self.chair == Some(self.me)
    }

    /// The ranks whose word or death this rank waits for.
    pub(crate) fn awaited(&self) -> Vec<Rank> {
        if !self.is_chair() {
            return self.chair.into_iter().collect();
        }
        (0..self.size).filter(|rank| !self.joined.contains(rank) && !self.is_gone(*rank)).collect()
    }

    pub(crate) fn verdict(&self) -> Option<&Verdict> {
        self.verdict.as_ref()
    }

    fn is_gone(&self, rank: Rank) -> bool {
        self.seen.contains_key(&rank) || self.reported.contains_key(&rank)
    }

    fn owe(&mut self, rank: Rank) {
        match &self.verdict {
            Some(verdict) => self.outgoing.push((rank, Note::Decided(verdict.clone()))),
            None => drop(self.audience.insert(rank)),
        }
    }

    fn decide(&mut self, verdict: Verdict) {
        if self.verdict.is_none() {
            self.verdict = Some(verdict);
            std::mem::take(&mut self.audience).into_iter().for_each(|rank| self.owe(rank));
        }
    }
}

#[cfg(test)]
mod simulation;

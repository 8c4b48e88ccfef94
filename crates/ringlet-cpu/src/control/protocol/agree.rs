//! How the survivors of a fault agree on who is left. It owns no socket and no clock.
//!
//! Steps: each rank follows the lowest rank that it has not itself seen lost, and sends it the
//!   losses that it has seen. A rank that follows itself asks everyone, and decides once each has
//!   either joined it or been reported lost. A rank that has decided answers any question with
//!   the decision, so a successor to a dead leader adopts what that leader had begun to announce.
//! Cost: 3(P - 1) messages for each leader that is tried.
//! Safe: a decision only counts once all its survivors have passed a barrier in the new group.
//!   Each rank accepts one decision, so two groups that pass are disjoint, and cannot both hold
//!   more than half of the ranks.

use std::collections::{BTreeMap, BTreeSet};

use ringlet_work::Rank;
use serde::{Deserialize, Serialize};

/// For each rank that is gone, whether its death is certain.
type Losses = BTreeMap<Rank, bool>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum AgreeMessage {
    Ask,
    Join(Losses),
    Decided(Decision),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Decision {
    /// `unreachable` are the ranks that are left out but may still be alive.
    Survivors { ranks: Vec<Rank>, unreachable: Vec<Rank> },
    /// These ranks are alive, but did not join in time.
    Absent(Vec<Rank>),
}

/// One rank's part.
pub(crate) struct Agreement {
    me: Rank,
    size: usize,
    /// What this rank has seen for itself. Hearsay could leave two ranks each deaf to the other.
    seen: Losses,
    /// What those who joined this rank have seen.
    reported: Losses,
    joined: BTreeSet<Rank>,
    /// Who is owed the decision.
    recipients: BTreeSet<Rank>,
    leader: Option<Rank>,
    decision: Option<Decision>,
    /// What a rank that this one has given up on decided, if that let it go on without this one.
    rival: Option<(Rank, Decision)>,
    outgoing: Vec<(Rank, AgreeMessage)>,
}

impl Agreement {
    pub(crate) fn new(me: Rank, size: usize) -> Self {
        Self {
            me,
            size,
            seen: Losses::new(),
            reported: Losses::new(),
            joined: BTreeSet::from([me]),
            recipients: BTreeSet::new(),
            leader: None,
            decision: None,
            rival: None,
            outgoing: Vec::new(),
        }
    }

    pub(crate) fn saw_lost(&mut self, rank: Rank, certain: bool) {
        *self.seen.entry(rank).or_default() |= certain;
    }

    pub(crate) fn heard(&mut self, from: Rank, message: AgreeMessage) {
        match message {
            AgreeMessage::Decided(decision) if self.seen.contains_key(&from) => {
                if let Decision::Survivors { ranks, unreachable } = &decision
                    && !ranks.contains(&self.me)
                    && ranks.len() >= unreachable.len()
                {
                    self.rival = Some((from, decision));
                }
            }
            AgreeMessage::Decided(decision) => self.decide(decision),
            // A rank that was excluded may wake and ask, too.
            AgreeMessage::Ask => self.owe(from),
            AgreeMessage::Join(losses) => {
                self.owe(from);
                // Of the two ends of a cut, the one that speaks first stays.
                if !self.is_gone(from) {
                    self.joined.insert(from);
                    for (rank, certain) in losses.into_iter().filter(|(rank, _)| *rank != self.me) {
                        *self.reported.entry(rank).or_default() |= certain;
                    }
                }
            }
        }
    }

    /// Ends the agreement, naming those who are still awaited.
    pub(crate) fn time_is_up(&mut self) {
        self.decide(Decision::Absent(self.awaited()));
    }

    /// Acts on all that was seen and heard, and returns the messages to send.
    pub(crate) fn step(&mut self) -> Vec<(Rank, AgreeMessage)> {
        let leader = (0..self.me).find(|rank| !self.seen.contains_key(rank)).unwrap_or(self.me);
        if self.decision.is_none() && self.leader.replace(leader) != Some(leader) {
            if leader == self.me {
                self.recipients.extend((0..self.size).filter(|&rank| rank != self.me));
                self.outgoing.extend(self.recipients.iter().map(|&rank| (rank, AgreeMessage::Ask)));
            } else {
                self.outgoing.push((leader, AgreeMessage::Join(self.seen.clone())));
            }
        }
        if self.is_leader() && self.awaited().is_empty() {
            let (ranks, gone): (Vec<_>, Vec<_>) = (0..self.size).partition(|&r| !self.is_gone(r));
            let is_dead =
                |rank| [&self.seen, &self.reported].iter().any(|l| l.get(&rank) == Some(&true));
            let unreachable = gone.into_iter().filter(|&rank| !is_dead(rank)).collect();
            // Rivals that have ended may have finished the job, which must not go on twice.
            let ended = self.rival.take().filter(|&(rank, _)| is_dead(rank)).map(|(_, it)| it);
            self.decide(ended.unwrap_or(Decision::Survivors { ranks, unreachable }));
        }
        std::mem::take(&mut self.outgoing)
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.leader == Some(self.me)
    }

    /// The ranks whose word or death this rank waits for.
    pub(crate) fn awaited(&self) -> Vec<Rank> {
        if !self.is_leader() {
            return self.leader.into_iter().collect();
        }
        (0..self.size).filter(|rank| !self.joined.contains(rank) && !self.is_gone(*rank)).collect()
    }

    pub(crate) fn decision(&self) -> Option<&Decision> {
        self.decision.as_ref()
    }

    fn is_gone(&self, rank: Rank) -> bool {
        self.seen.contains_key(&rank) || self.reported.contains_key(&rank)
    }

    fn owe(&mut self, rank: Rank) {
        match &self.decision {
            Some(decision) => self.outgoing.push((rank, AgreeMessage::Decided(decision.clone()))),
            None => drop(self.recipients.insert(rank)),
        }
    }

    fn decide(&mut self, decision: Decision) {
        if self.decision.is_none() {
            self.decision = Some(decision);
            std::mem::take(&mut self.recipients).into_iter().for_each(|rank| self.owe(rank));
        }
    }
}

#[cfg(test)]
mod simulation;

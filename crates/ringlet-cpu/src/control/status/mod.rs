//! Seeing into a job: who holds up whom, who is slow, and what each rank has done. It owns no
//! socket, clock or thread.
//!
//! A survey asks every rank for its report along a tree (`fan_out`), on connections that last for
//! that one question, so asking changes nothing in the job. The rest reads the answers.

mod fan_out;
mod flight_recorder;
mod json;
#[cfg(test)]
mod simulation;
mod stragglers;
mod verdict;
mod wording;

use std::collections::BTreeMap;

use ringlet_work::{NamedRanks, Process, Rank};

pub(crate) use self::fan_out::{BUDGET, FanOut, GREETING_TIME};
pub use self::flight_recorder::RECORDED_CALLS;
pub(crate) use self::flight_recorder::{RecordedGroup, flight_record};
pub(crate) use self::verdict::{LONG_ON_GPU, LONG_WAIT};
use super::protocol::Peer;
use super::protocol::report::{Answer, Report};

/// The answers to one survey.
#[derive(Default)]
pub(crate) struct Picture {
    /// The global rank and the process of each peer that was asked.
    pub(crate) names: BTreeMap<Peer, (Rank, Process)>,
    pub(crate) answers: BTreeMap<Peer, Answer>,
}

impl Picture {
    fn reports(&self) -> impl Iterator<Item = (Peer, &Report)> {
        self.answers.keys().filter_map(|&peer| Some((peer, self.report(peer)?)))
    }

    fn report(&self, peer: Peer) -> Option<&Report> {
        match self.answers.get(&peer)? {
            Answer::Report(report) => Some(report),
            _ => None,
        }
    }

    fn rank(&self, peer: Peer) -> Rank {
        self.names.get(&peer).map_or(peer, |(rank, _)| *rank)
    }

    fn named(&self, peers: &[Peer]) -> NamedRanks {
        let known = peers.iter().filter_map(|peer| self.names.get(peer));
        NamedRanks::new(known.map(|(rank, process)| (*rank, process)))
    }

    /// As a verdict begins: `rank 2 (node3, pid 4121)`.
    fn subject(&self, peer: Peer) -> String {
        let place = self
            .names
            .get(&peer)
            .map(|(_, Process { host, pid })| format!(" ({}, pid {pid})", host.escape_debug()));
        format!("rank {}{}", self.rank(peer), place.unwrap_or_default())
    }
}

//! One rank's part in a survey: whom it asks, for whom, and when it stops waiting.
//!
//! Steps: the peers are cut into [`FAN`] runs, and the first of each is asked for its whole run. One
//!   that has not greeted by [`HEDGE_TIME`] loses its run, which is cut again and given to others.
//! Cost: a rank opens about [`FAN`] connections, and an answer passes log P ranks.
//! Bounded: a rank is given less time than its asker has, so a late part does not lose the whole.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::{Duration, Instant};

use crate::control::protocol::Peer;
use crate::control::protocol::report::Answer;

/// The time of a whole survey.
pub(crate) const BUDGET: Duration = Duration::from_millis(1400);
/// A peer that has not greeted by now is stopped or silent.
pub(crate) const GREETING_TIME: Duration = Duration::from_millis(600);
const HEDGE_TIME: Duration = Duration::from_millis(120);
/// For an answer's way back.
const MARGIN: Duration = Duration::from_millis(100);
const FAN: usize = 16;
const HEDGE_FAN: usize = 4;

struct Branch {
    /// Those that its head is to answer for.
    others: Vec<Peer>,
    since: Instant,
    /// What the head is taken to be if nothing more comes. Absent once it has greeted.
    silence: Option<Answer>,
}

pub(crate) struct FanOut {
    deadline: Instant,
    branches: BTreeMap<Peer, Branch>,
    /// For the driver to take, and to dial.
    pub(crate) dials: Vec<Peer>,
    answers: Vec<(Peer, Answer)>,
}

impl FanOut {
    pub(crate) fn new(peers: Vec<Peer>, budget: Duration, now: Instant) -> Self {
        let (branches, dials, answers) = Default::default();
        let mut this = Self { deadline: now + budget.min(BUDGET), branches, dials, answers };
        this.divide(peers, FAN, now);
        this
    }

    fn divide(&mut self, peers: Vec<Peer>, fan: usize, now: Instant) {
        for run in peers.chunks(peers.len().div_ceil(fan).max(1)) {
            let (others, silence) = (run[1..].to_vec(), Some(Answer::Silent));
            self.branches.insert(run[0], Branch { others, since: now, silence });
            self.dials.push(run[0]);
        }
    }

    /// The connection to `peer` was an old one, and has ended.
    pub(crate) fn dial_again(&mut self, peer: Peer) {
        if let Some(branch) = self.branches.get_mut(&peer) {
            branch.silence = Some(Answer::Silent);
            self.dials.push(peer);
        }
    }

    /// The host of `peer` has taken the connection.
    pub(crate) fn connected(&mut self, peer: Peer) {
        let silence = self.branches.get_mut(&peer).and_then(|branch| branch.silence.as_mut());
        silence.into_iter().for_each(|silence| *silence = Answer::Stopped);
    }

    /// Returns whom `peer` is to answer for, and in what time.
    pub(crate) fn greeted(&mut self, peer: Peer, now: Instant) -> (Vec<Peer>, Duration) {
        let Some(branch) = self.branches.get_mut(&peer) else { return Default::default() };
        branch.silence = None;
        (branch.others.clone(), (self.deadline - now).saturating_sub(MARGIN))
    }

    pub(crate) fn answered(&mut self, peer: Peer, mut answers: Vec<(Peer, Answer)>) {
        let Some(branch) = self.branches.remove(&peer) else { return };
        answers.retain(|(about, _)| *about == peer || branch.others.binary_search(about).is_ok());
        self.answers.append(&mut answers);
    }

    /// `peer` will not answer, as `how` says.
    pub(crate) fn failed(&mut self, peer: Peer, how: Answer, now: Instant) {
        let Some(branch) = self.branches.remove(&peer) else { return };
        self.answers.push((peer, how));
        self.divide(branch.others, HEDGE_FAN, now);
    }

    /// Does what is due. Returns the answers once there is nobody left to wait for; those of
    /// whom there is no word are left out.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Vec<(Peer, Answer)>> {
        for peer in Vec::from_iter(self.branches.keys().copied()) {
            let Some(Branch { others, since, silence: Some(silence) }) =
                self.branches.get_mut(&peer)
            else {
                continue;
            };
            let (waited, silence) = (now - *since, silence.clone());
            if waited >= HEDGE_TIME {
                let others = take(others);
                self.divide(others, HEDGE_FAN, now);
            }
            if waited >= GREETING_TIME || (waited >= HEDGE_TIME && now >= self.deadline) {
                self.failed(peer, silence, now);
            }
        }
        (self.branches.is_empty() || now >= self.deadline).then(|| take(&mut self.answers))
    }
}

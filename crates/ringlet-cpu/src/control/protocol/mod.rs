//! What a node knows and decides once its ranks have met: who is alive, which groups are broken
//! and why, how it spends its time, and who is left. It owns no socket, clock, thread or lock.
//!
//! A driver sets the time, gives the [`Protocol`] a message or a [`LinkEvent`] or calls one of its
//! commands, and carries out the [`Action`]s that result. Any event may end a wait, so the driver
//! then wakes the threads that poll [`Protocol::poll_shrink`].

mod agree;
mod detector;
mod group;
mod group_state;
mod links;
mod message;
pub(crate) mod report;
mod shrink;
#[cfg(test)]
mod simulation;
mod usage;

use std::collections::BTreeMap;
use std::sync::Arc;

use ringlet_work::{Error, NamedRanks, Rank, Result};

pub(crate) use self::agree::Decision;
pub(crate) use self::detector::FailureDetector;
use self::group::Group;
pub(crate) use self::group_state::GroupState;
pub(crate) use self::links::{Action, LinkEvent, Links, Loss, Purpose, Target};
use self::message::Fault;
pub(crate) use self::message::{Channel, Message, Parser, VERSION, encode, version_mismatch};
use self::usage::Usage;
pub(crate) use self::usage::{SAMPLE_INTERVAL, Stall};

/// A rank in the group that made the node. Later groups map their own ranks to these.
pub(crate) type Peer = usize;

/// Names a group among those of a node, alike on all its members.
pub(crate) type GroupId = u64;

pub(crate) struct Protocol {
    pub(crate) links: Links,
    /// What errors call this rank.
    me: NamedRanks,
    /// Peers may speak of a group before this rank has made it, so it is here from the first word.
    groups: BTreeMap<GroupId, Group>,
    /// All that is kept of a group that closed with no fault: the collectives that it finished.
    closed: BTreeMap<GroupId, Option<u64>>,
    /// How many groups this rank has made.
    made: u64,
    /// How many had broken when it last asked the others for dumps.
    dumps_asked: usize,
    usage: Usage,
    /// Whether this rank is done for good, and so has left even groups that it never made.
    pub(crate) retired: bool,
    /// What breaks every group, those not yet made included.
    aborted: Option<Error>,
}

impl Protocol {
    pub(crate) fn new(links: Links, me: NamedRanks) -> Self {
        let (groups, closed, usage) = Default::default();
        Self {
            links,
            me,
            groups,
            closed,
            made: 0,
            dumps_asked: 0,
            usage,
            retired: false,
            aborted: None,
        }
    }

    pub(crate) fn handle(&mut self, event: LinkEvent) {
        self.links.handle(event);
        self.groups.values_mut().for_each(|group| group.advance_shrink(&mut self.links));
    }

    pub(crate) fn receive(&mut self, from: Peer, id: GroupId, message: Message) {
        self.hear_of(id);
        let reply = match (self.groups.get_mut(&id), message) {
            (Some(group), message) => return group.receive(from, message, &mut self.links),
            (None, Message::Subscribe) => {
                Message::Left { finished: self.closed.get(&id).copied().flatten() }
            }
            (None, _) => return,
        };
        self.links.send(from, id, reply);
    }

    fn hear_of(&mut self, id: GroupId) {
        if !self.retired && !self.closed.contains_key(&id) {
            self.groups.entry(id).or_insert_with(|| Group::new(id));
        }
    }

    /// Makes the next group with this `seed`. Every member gets the same id, since each has made
    /// as many such groups before.
    pub(crate) fn open(
        &mut self,
        seed: u64,
        name: &str,
        members: Arc<[Peer]>,
        rank: Rank,
        me: NamedRanks,
    ) -> (GroupId, Arc<GroupState>) {
        let mut id = seed;
        while self.closed.contains_key(&id) || self.groups.get(&id).is_some_and(Group::is_made) {
            id = id.wrapping_add(1);
        }
        let group = self.groups.entry(id).or_insert_with(|| Group::new(id));
        (group.name, group.members, group.rank, self.me) = (name.into(), members, rank, me);
        self.made += 1;
        (group.serial, group.made_at) = (self.made, Some(self.links.now));
        self.aborted.iter().for_each(|error| group.state.shut(error.clone()));
        (id, group.state.clone())
    }

    /// Leaves a group. With its last, a rank leaves those that it has not made too.
    pub(crate) fn leave(&mut self, id: GroupId) {
        self.close(id);
        if self.groups.values().all(|group| group.closed || !group.is_made()) {
            self.retired = true;
            let ids: Vec<_> = self.groups.keys().copied().collect();
            ids.into_iter().for_each(|id| self.close(id));
        }
    }

    fn close(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        group.close(&mut self.links);
        if group.fault.is_none() && group.decision().is_none() {
            self.closed.insert(id, group.progress());
            self.groups.remove(&id);
        }
    }

    pub(crate) fn has_left(&self, id: GroupId) -> bool {
        self.retired
            || self.closed.contains_key(&id)
            || self.groups.get(&id).is_some_and(|group| group.closed)
    }

    /// Breaks a group and tells the other members, unless this rank's calls have ended already.
    pub(crate) fn fail(&mut self, id: GroupId, error: Error) {
        self.hear_of(id);
        if let Some(group) = self.groups.get_mut(&id).filter(|group| group.state.fault().is_none())
        {
            let error = error.on_rank(&group.name, self.me.clone());
            let finished = group.state.finished();
            group.fail(Fault { error, finished }, false, &mut self.links);
        }
    }

    /// Breaks every group of this rank, and tells their members.
    pub(crate) fn fail_all(&mut self, error: &Error) {
        let ids: Vec<_> = self.groups.keys().copied().collect();
        ids.into_iter().for_each(|id| self.fail(id, error.clone()));
    }

    /// What has broken this group and those that were made after it, in that order.
    pub(crate) fn faults_since(&self, id: GroupId) -> Vec<Error> {
        let first = self.groups.get(&id).map_or(u64::MAX, |group| group.serial);
        let mut later = Vec::from_iter(self.groups.values().filter(|group| group.serial >= first));
        later.sort_by_key(|group| group.serial);
        later.into_iter().filter_map(|group| Some(group.fault.as_ref()?.error.clone())).collect()
    }

    /// Grows with each group that breaks, here or elsewhere in the job.
    pub(crate) fn reasons_to_dump(&self) -> usize {
        let reasons = |group: &Group| group.dumps.saturating_add(group.fault.is_some().into());
        self.groups
            .values()
            .filter(|group| group.is_made())
            .map(reasons)
            .fold(0, usize::saturating_add)
    }

    /// After a fault in a small group, has the ranks outside it dump too: the culprit may be one.
    pub(crate) fn ask_for_dumps(&mut self) {
        let broken = self.groups.values().filter(|it| it.is_made() && it.fault.is_some()).count();
        let open = self.groups.values_mut().filter(|group| !group.closed);
        let largest = open.max_by_key(|group| group.members.len()).filter(|it| it.fault.is_none());
        if let Some(group) =
            largest.filter(|_| std::mem::replace(&mut self.dumps_asked, broken) < broken)
        {
            group.ask_for_dumps(group.dumps.saturating_add(1), false, &mut self.links);
        }
    }

    /// Breaks every group of this rank, and tells nobody.
    pub(crate) fn abort(&mut self, error: &Error) {
        self.aborted.get_or_insert_with(|| error.clone());
        self.groups.values().for_each(|group| group.state.shut(error.clone()));
    }

    /// Whether a group can still make others, as one that is only broken can.
    pub(crate) fn check_open(&self, id: GroupId, state: &GroupState) -> Result<()> {
        self.aborted.clone().map_or(Ok(()), Err)?;
        if self.has_left(id) { state.check() } else { Ok(()) }
    }

    /// Makes sure of hearing if any of `ranks` dies, leaves or meets a fault.
    pub(crate) fn subscribe(&mut self, id: GroupId, ranks: &[Rank]) {
        if let Some(group) = self.groups.get_mut(&id) {
            group.subscribe(ranks, &mut self.links);
        }
    }

    /// Why `rank` will never do its part of collective `seq`, or of anything if that is `None`.
    pub(crate) fn loss(&self, id: GroupId, rank: Rank, seq: Option<u64>) -> Option<Loss> {
        self.groups.get(&id)?.loss(rank, seq, &self.links)
    }
}

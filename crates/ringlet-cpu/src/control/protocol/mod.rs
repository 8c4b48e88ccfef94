//! What a node knows and decides once its ranks have met: who is alive, which groups are broken
//! and why, who holds up a call, and who is left. It owns no socket, clock, thread or lock.
//!
//! A driver sets the time, gives the [`Protocol`] a message or a [`LinkEvent`] or calls one of its
//! commands, and carries out the [`Action`]s that result. Any event may end a wait, so the driver
//! then wakes the threads that poll a [`Probe`] or [`Protocol::poll_shrink`].

mod agree;
mod detector;
mod group;
mod group_state;
mod links;
mod message;
mod probe;
mod shrink;
#[cfg(test)]
mod simulation;

use std::collections::BTreeMap;
use std::sync::Arc;

use ringlet_work::{Error, NamedRanks, Rank, Result};

pub(crate) use self::agree::Decision;
pub(crate) use self::detector::FailureDetector;
use self::group::Group;
pub(crate) use self::group_state::GroupState;
pub(crate) use self::links::{Action, LinkEvent, Links, Loss, Purpose, Target};
use self::message::Fault;
pub(crate) use self::message::{
    Channel, Message, Parser, Stragglers, VERSION, encode, version_mismatch,
};
pub(crate) use self::probe::{Probe, Stall};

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
    /// Whether this rank is done for good, and so has left even groups that it never made.
    pub(crate) retired: bool,
    /// What breaks every group, those not yet made included.
    aborted: Option<Error>,
}

impl Protocol {
    pub(crate) fn new(links: Links, me: NamedRanks) -> Self {
        let (groups, closed) = Default::default();
        Self { links, me, groups, closed, retired: false, aborted: None }
    }

    pub(crate) fn handle(&mut self, event: LinkEvent) {
        self.links.handle(event);
        self.groups.values_mut().for_each(|group| group.advance_shrink(&mut self.links));
    }

    pub(crate) fn receive(&mut self, from: Peer, id: GroupId, message: Message) {
        self.hear_of(id);
        let reply = match (self.groups.get_mut(&id), message) {
            (Some(_), Message::Probe { number }) => {
                Message::Report { number, report: self.report(&self.groups[&id]) }
            }
            (Some(group), message) => return group.receive(from, message, &mut self.links),
            (None, Message::Subscribe | Message::Probe { .. }) => {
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

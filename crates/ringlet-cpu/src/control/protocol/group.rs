//! What a node knows of one group, and its gossip with the members.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use ringlet_work::Rank;

use super::agree::AgreeMessage;
use super::shrink::Shrink;
use super::{Fault, GroupId, GroupState, Links, Loss, Message, Peer, Stall};

#[derive(Default)]
pub(super) struct Group {
    pub(super) id: GroupId,
    pub(super) name: String,
    /// Empty until this rank makes the group.
    pub(super) members: Arc<[Peer]>,
    pub(super) rank: Rank,
    /// Its place among the groups that this rank has made, from 1.
    pub(super) serial: u64,
    pub(super) closed: bool,
    pub(super) state: Arc<GroupState>,
    /// What breaks the group for all its members.
    pub(super) fault: Option<Fault>,
    /// Those who have asked to hear if this rank leaves or meets a fault.
    subscribers: BTreeSet<Peer>,
    /// Those whom this rank has asked the same.
    subscriptions: BTreeSet<Rank>,
    /// Those who left, with the collectives that each had finished.
    pub(super) left: BTreeMap<Peer, Option<u64>>,
    /// This rank's long waits, each under its waiter's key.
    pub(super) stalls: BTreeMap<usize, Stall>,
    /// How often its members have been asked to dump their records.
    pub(super) dumps: usize,
    pub(super) made_at: Option<Instant>,
    pub(super) broke_at: Option<Instant>,
    pub(super) shrink: Shrink,
}

impl Group {
    pub(super) fn new(id: GroupId) -> Self {
        Self { id, name: "(being made)".into(), ..Self::default() }
    }

    pub(super) fn is_made(&self) -> bool {
        !self.members.is_empty()
    }

    /// The collectives that this rank has finished, if it has made the group.
    pub(super) fn progress(&self) -> Option<u64> {
        self.is_made().then(|| self.state.finished())
    }

    pub(super) fn others(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.rank).chain(self.rank + 1..self.members.len())
    }

    pub(super) fn send(&self, rank: Rank, message: Message, links: &mut Links) {
        links.send(self.members[rank], self.id, message);
    }

    pub(super) fn receive(&mut self, from: Peer, message: Message, links: &mut Links) {
        match message {
            Message::Subscribe => {
                self.subscribers.insert(from);
                self.notify(from, links);
            }
            Message::Left { finished } => _ = self.left.insert(from, finished),
            Message::Fault(fault) => self.fail(fault, true, links),
            Message::Dump(number) => self.ask_for_dumps(number, true, links),
            Message::Shrink(message) => self.shrink.unread.push((from, message)),
            // These are the driver's.
            Message::Survey(_) | Message::Memory { .. } => {}
        }
        self.advance_shrink(links);
    }

    /// `heard` is whether the fault came from another member.
    pub(super) fn fail(&mut self, fault: Fault, heard: bool, links: &mut Links) {
        if self.fault.is_none() {
            self.state.fault.get_or_init(|| fault.clone());
            (self.fault, self.broke_at) = (Some(fault.clone()), Some(links.now));
            self.gossip(&Message::Fault(fault), heard, links);
        }
    }

    pub(super) fn ask_for_dumps(&mut self, number: usize, heard: bool, links: &mut Links) {
        if number > self.dumps {
            self.dumps = number;
            self.gossip(&Message::Dump(number), heard, links);
        }
    }

    /// Passes `message` to those who wait for this rank and to the members 1, 2, 4, .. places to
    /// either side, who do the same. That reaches all in log P steps with log P links each, and
    /// goes around any few dead ranks. Among threads the first to know tells all, and those who
    /// have only `heard` tell nobody.
    fn gossip(&self, message: &Message, heard: bool, links: &mut Links) {
        let (rank, size) = (self.rank, self.members.len());
        let mut recipients = self.subscribers.clone();
        if !links.are_direct() {
            let distances = (0..usize::BITS).map(|bit| 1 << bit).take_while(|&d| d < size);
            let around = distances.flat_map(|d| [rank + d, rank + size - d]);
            recipients.extend(around.map(|rank| self.members[rank % size]));
        } else if heard {
            return;
        } else {
            recipients.extend(self.others().map(|rank| self.members[rank]));
        }
        recipients.into_iter().for_each(|peer| links.send(peer, self.id, message.clone()));
    }

    pub(super) fn subscribe(&mut self, ranks: &[Rank], links: &mut Links) {
        for &rank in ranks {
            if rank != self.rank && self.subscriptions.insert(rank) {
                self.send(rank, Message::Subscribe, links);
            }
        }
    }

    /// Tells those who wait for this rank, and keeps only what a latecomer has to know.
    pub(super) fn close(&mut self, links: &mut Links) {
        self.closed = true;
        if self.decision().is_none() {
            self.shrink = Shrink::default();
        }
        self.stalls.clear();
        std::mem::take(&mut self.subscribers).into_iter().for_each(|peer| self.notify(peer, links));
    }

    /// Tells a subscriber what it has to know, the cause before its effects.
    fn notify(&self, subscriber: Peer, links: &mut Links) {
        let messages = [
            self.fault.clone().map(Message::Fault),
            self.decision().cloned().map(AgreeMessage::Decided).map(Message::Shrink),
            self.closed.then(|| Message::Left { finished: self.progress() }),
        ];
        messages.into_iter().flatten().for_each(|message| links.send(subscriber, self.id, message));
    }

    pub(super) fn loss(&self, rank: Rank, seq: Option<u64>, links: &Links) -> Option<Loss> {
        let peer = self.members[rank];
        match self.left.get(&peer) {
            // It did its part before it left, and what it sent is on its way.
            Some(&Some(finished)) if seq.is_some_and(|seq| seq <= finished) => None,
            Some(_) => {
                let how = "it has destroyed the group, or has ended, without making this call";
                Some(Loss { how: how.into(), certain: true })
            }
            None => links.loss(peer).cloned(),
        }
    }
}

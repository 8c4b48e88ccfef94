//! What a node does with each message, and how it spreads news. It is the same whether messages
//! come over sockets or from another thread.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use ringlet_work::fork::Guarded;
use ringlet_work::{Error, RankList};

use super::GroupId;
use super::directory::Peer;
use super::group_state::{GroupState, Incoming};
use super::handshake::Purpose;
use super::message::{Fault, Message, Report, Stragglers};
use super::registry::Registry;
use crate::agree::AgreeMessage;
use crate::region::Region;

impl Registry {
    /// Breaks a group, unless it is broken already, and tells the other members. `heard` is
    /// whether the fault came from one of them.
    pub(crate) fn break_group(
        &self,
        group: GroupId,
        group_state: &GroupState,
        fault: Fault,
        heard: bool,
    ) {
        if group_state.break_with(&fault) {
            self.gossip(group, group_state, &Message::Fault(fault), heard);
        }
    }

    /// Passes news to those who wait for this rank and to the members 1, 2, 4, .. places to
    /// either side, who do the same. That reaches all in log P steps with log P links each, and
    /// goes around any few dead ranks. Among threads the first to know tells all, and those who
    /// have only `heard` tell nobody.
    pub(crate) fn gossip(
        &self,
        group: GroupId,
        group_state: &GroupState,
        update: &Message,
        heard: bool,
    ) {
        let (members, mut recipients) = {
            let data = group_state.data();
            (data.members.clone().unwrap_or_default(), data.subscribers.clone())
        };
        let (size, place) = (members.len(), members.iter().position(|&peer| peer == self.me));
        match place {
            Some(_) if self.is_thread() && heard => recipients = BTreeSet::new(),
            Some(_) if self.is_thread() => recipients.extend(members.iter()),
            Some(place) => {
                let distances = (0..usize::BITS).map(|bit| 1 << bit).take_while(|&d| d < size);
                let around = distances.flat_map(|d| [place + d, place + size - d]);
                recipients.extend(around.map(|place| members[place % size]));
            }
            None => {}
        }
        for peer in recipients.into_iter().filter(|&peer| peer != self.me) {
            self.send(peer, group, update.clone(), None);
        }
    }

    /// Acts on a message. `memory` is what came with it, or why that could not be mapped.
    pub(super) fn deliver(
        &self,
        from: Peer,
        group: GroupId,
        message: Message,
        memory: Option<Result<Arc<Region>, Error>>,
    ) {
        let reply = |message| self.send(from, group, message, None);
        let group_state = match self.group_state(group) {
            Ok(group_state) => group_state,
            Err(finished) => {
                if matches!(message, Message::Subscribe | Message::Probe { .. }) {
                    reply(Message::Left { finished });
                }
                return;
            }
        };
        match (message, memory) {
            (_, Some(Err(error))) => {
                self.break_group(group, &group_state, Fault { error, finished: 0 }, false);
            }
            (Message::Slots, Some(Ok(region))) => group_state.receive(|p| p.slots = Some(region)),
            (Message::Ring, Some(Ok(region))) => {
                group_state.receive(|data| data.incoming.push((from, Incoming::Ring(region))));
            }
            (Message::Slots | Message::Ring, None) => {}
            (Message::Subscribe, _) => {
                group_state.data().subscribers.insert(from);
                self.notify_subscriber(from, group, &group_state);
            }
            (Message::Left { finished }, _) => {
                group_state.update(|p| p.left.insert(from, finished));
            }
            (Message::Fault(fault), _) => self.break_group(group, &group_state, fault, true),
            (Message::Probe { number }, _) => {
                reply(Message::Report { number, report: self.report(&group_state) });
            }
            (Message::Report { number, report }, _) => {
                group_state.update(|data| data.reports.insert(from, (number, report)));
            }
            (Message::Stragglers(stragglers), _) => {
                let known = |(_, old): &(_, Stragglers)| old.seq >= stragglers.seq;
                if !group_state.data().stragglers.as_ref().is_some_and(known) {
                    group_state.update(|data| {
                        data.stragglers = Some((Instant::now(), stragglers.clone()))
                    });
                    self.gossip(group, &group_state, &Message::Stragglers(stragglers), true);
                }
            }
            (Message::Shrink(message), _) => {
                let is_question = !matches!(message, AgreeMessage::Decided(_));
                let decision = group_state.update(|data| {
                    data.agree_messages.extend(data.decision.is_none().then_some((from, message)));
                    data.decision.clone()
                });
                if let Some(decision) = decision.filter(|_| is_question) {
                    reply(Message::Shrink(AgreeMessage::Decided(decision)));
                }
            }
        }
    }

    /// Files a stream that has passed its handshake.
    pub(super) fn deliver_stream(
        &self,
        peer: Peer,
        purpose: Purpose,
        dialled: bool,
        stream: Guarded<TcpStream>,
    ) {
        let (Purpose::Collectives(group) | Purpose::P2p(group)) = purpose else { return };
        let Ok(group_state) = self.group_state(group) else { return };
        group_state.receive(|data| match purpose {
            Purpose::P2p(_) if dialled => data.outgoing.push((peer, stream)),
            Purpose::P2p(_) => data.incoming.push((peer, Incoming::Socket(stream))),
            _ => drop(data.collective_streams.insert(peer, stream)),
        });
    }

    /// Tells a watcher what it has to know, the cause before its effects.
    pub(super) fn notify_subscriber(
        &self,
        subscriber: Peer,
        group: GroupId,
        group_state: &GroupState,
    ) {
        let finished = group_state.progress();
        let update = {
            let data = group_state.data();
            [
                data.fault.clone().map(Message::Fault),
                data.decision
                    .clone()
                    .map(|decision| Message::Shrink(AgreeMessage::Decided(decision))),
                data.closed.then_some(Message::Left { finished }),
            ]
        };
        for message in update.into_iter().flatten() {
            self.send(subscriber, group, message, None);
        }
    }

    /// What this rank last did in one group, and what it waits for in any.
    fn report(&self, group_state: &GroupState) -> Report {
        let states = self.states();
        let mut doing = group_state.last_call();
        let stalls =
            states.iter().flat_map(|group_state| group_state.data().stalls.clone().into_values());
        let mut waiting = false;
        for stall in stalls.take(4) {
            let (ranks, seconds) = (RankList(&stall.ranks), stall.since.elapsed().as_secs_f64());
            doing += &format!(", and has waited {seconds:.1}s for {ranks} in {}", stall.site);
            waiting = true;
        }
        if !waiting {
            doing += ", and is not waiting in any group";
        }
        let has_made_group = group_state.data().members.is_some();
        let waits_for =
            group_state.data().stalls.values().flat_map(|stall| stall.ranks.clone()).collect();
        Report { entered: has_made_group.then(|| group_state.entered()), waits_for, doing }
    }
}

//! What a node does with each message, and how it spreads news. It is the same whether messages
//! come over sockets or from another thread.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use ringlet_work::fork::Guarded;
use ringlet_work::{Error, RankList};

use super::GroupId;
use super::desk::{Desk, Lane};
use super::directory::Peer;
use super::handshake::Purpose;
use super::hub::Hub;
use super::message::{Fault, Laggards, Message, Report};
use crate::ballot::Note;
use crate::region::Region;

impl Hub {
    /// Breaks a group, unless it is broken already, and tells the other members. `heard` is
    /// whether the fault came from one of them.
    pub(crate) fn break_group(&self, group: GroupId, desk: &Desk, fault: Fault, heard: bool) {
        if desk.break_with(&fault) {
            self.gossip(group, desk, &Message::Fault(fault), heard);
        }
    }

    /// Passes news to those who wait for this rank and to the members 1, 2, 4, .. places to
    /// either side, who do the same. That reaches all in log P steps with log P links each, and
    /// goes around any few dead ranks. Among threads the first to know tells all, and those who
    /// have only `heard` tell nobody.
    pub(crate) fn gossip(&self, group: GroupId, desk: &Desk, news: &Message, heard: bool) {
        let (members, mut audience) = {
            let papers = desk.papers();
            (papers.members.clone().unwrap_or_default(), papers.watchers.clone())
        };
        let (size, place) = (members.len(), members.iter().position(|&peer| peer == self.me));
        match place {
            Some(_) if self.is_thread() && heard => audience = BTreeSet::new(),
            Some(_) if self.is_thread() => audience.extend(members.iter()),
            Some(place) => {
                let distances = (0..usize::BITS).map(|bit| 1 << bit).take_while(|&d| d < size);
                let around = distances.flat_map(|d| [place + d, place + size - d]);
                audience.extend(around.map(|place| members[place % size]));
            }
            None => {}
        }
        for peer in audience.into_iter().filter(|&peer| peer != self.me) {
            self.send(peer, group, news.clone(), None);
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
        let desk = match self.desk(group) {
            Ok(desk) => desk,
            Err(finished) => {
                if matches!(message, Message::Subscribe | Message::Inquiry { .. }) {
                    reply(Message::Left { finished });
                }
                return;
            }
        };
        match (message, memory) {
            (_, Some(Err(error))) => {
                self.break_group(group, &desk, Fault { error, finished: 0 }, false);
            }
            (Message::Outboxes, Some(Ok(region))) => desk.receive(|p| p.outboxes = Some(region)),
            (Message::Lane, Some(Ok(region))) => {
                desk.receive(|papers| papers.incoming_lanes.push((from, Lane::Ring(region))));
            }
            (Message::Outboxes | Message::Lane, None) => {}
            (Message::Subscribe, _) => {
                desk.papers().watchers.insert(from);
                self.answer_watch(from, group, &desk);
            }
            (Message::Left { finished }, _) => drop(desk.update(|p| p.left.insert(from, finished))),
            (Message::Fault(fault), _) => self.break_group(group, &desk, fault, true),
            (Message::Inquiry { number }, _) => {
                reply(Message::Report { number, report: self.report(&desk) });
            }
            (Message::Report { number, report }, _) => {
                desk.update(|papers| papers.reports.insert(from, (number, report)));
            }
            (Message::Laggards(laggards), _) => {
                let known = |(_, old): &(_, Laggards)| old.seq >= laggards.seq;
                if !desk.papers().laggards.as_ref().is_some_and(known) {
                    desk.update(|papers| {
                        papers.laggards = Some((Instant::now(), laggards.clone()))
                    });
                    self.gossip(group, &desk, &Message::Laggards(laggards), true);
                }
            }
            (Message::Shrink(note), _) => {
                let is_question = !matches!(note, Note::Decided(_));
                let verdict = desk.update(|papers| {
                    papers.notes.extend(papers.verdict.is_none().then_some((from, note)));
                    papers.verdict.clone()
                });
                if let Some(verdict) = verdict.filter(|_| is_question) {
                    reply(Message::Shrink(Note::Decided(verdict)));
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
        let (Purpose::Collectives(group) | Purpose::Mail(group)) = purpose else { return };
        let Ok(desk) = self.desk(group) else { return };
        desk.receive(|papers| match purpose {
            Purpose::Mail(_) if dialled => papers.outgoing_lanes.push((peer, stream)),
            Purpose::Mail(_) => papers.incoming_lanes.push((peer, Lane::Socket(stream))),
            _ => drop(papers.collective_streams.insert(peer, stream)),
        });
    }

    /// Tells a watcher what it has to know, the cause before its effects.
    pub(super) fn answer_watch(&self, watcher: Peer, group: GroupId, desk: &Desk) {
        let finished = desk.progress();
        let news = {
            let papers = desk.papers();
            [
                papers.fault.clone().map(Message::Fault),
                papers.verdict.clone().map(|verdict| Message::Shrink(Note::Decided(verdict))),
                papers.closed.then_some(Message::Left { finished }),
            ]
        };
        for message in news.into_iter().flatten() {
            self.send(watcher, group, message, None);
        }
    }

    /// What this rank last did in one group, and what it waits for in any.
    fn report(&self, desk: &Desk) -> Report {
        let desks = self.desks();
        let mut doing = desk.last_deed();
        let stalls = desks.iter().flat_map(|desk| desk.papers().stalls.clone().into_values());
        let mut waiting = false;
        for stall in stalls.take(4) {
            let (ranks, seconds) = (RankList(&stall.ranks), stall.since.elapsed().as_secs_f64());
            doing += &format!(", and has waited {seconds:.1}s for {ranks} in {}", stall.site);
            waiting = true;
        }
        if !waiting {
            doing += ", and is not waiting in any group";
        }
        let has_made_group = desk.papers().members.is_some();
        let waits_for =
            desk.papers().stalls.values().flat_map(|stall| stall.ranks.clone()).collect();
        Report { entered: has_made_group.then(|| desk.entered()), waits_for, doing }
    }
}

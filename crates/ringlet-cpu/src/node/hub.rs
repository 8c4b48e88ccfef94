//! What a node knows, and what it does with each message. It is the same whether messages come
//! over sockets or from another thread.

use std::collections::{BTreeSet, HashMap};
use std::net::TcpStream;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use ringlet_work::fork::Guarded;
use ringlet_work::{Error, RankList};

use super::GroupId;
use super::desk::{Desk, Lane, Papers};
use super::directory::{Directory, Peer};
use super::handshake::Purpose;
use super::message::{Fault, Message, Report};
use super::service::{Command, Commands};
use crate::ballot::Note;
use crate::region::{Parcel, Region};

/// How messages reach the other nodes.
pub(super) enum Carrier {
    Sockets(Arc<Commands>),
    Threads(Arc<OnceLock<Vec<Weak<Hub>>>>),
}

/// Why a peer is taken to be gone.
#[derive(Clone, Debug)]
pub(crate) struct Fate {
    pub(crate) how: String,
    /// Whether its own host said so. A peer that is merely out of reach may live on.
    pub(crate) certain: bool,
}

#[derive(Default)]
struct Groups {
    desks: HashMap<GroupId, Arc<Desk>>,
    /// All that is kept of a group that closed with no fault: the collectives that it finished.
    closed: HashMap<GroupId, Option<u64>>,
    /// Whether this rank is done for good, and so has left even groups that it never made.
    retired: bool,
    /// What breaks every group, those not yet made included.
    doom: Option<Fault>,
}

pub(crate) struct Hub {
    pub(crate) me: Peer,
    pub(crate) directory: Arc<Directory>,
    pub(super) carrier: Carrier,
    groups: Mutex<Groups>,
    fates: Mutex<HashMap<Peer, Fate>>,
}

impl Hub {
    pub(super) fn new(me: Peer, directory: Arc<Directory>, carrier: Carrier) -> Self {
        Self { me, directory, carrier, groups: Mutex::default(), fates: Mutex::default() }
    }

    /// The lowest peer that `peer` shares memory with.
    pub(crate) fn host_of(&self, peer: Peer) -> Peer {
        self.directory.entries[peer].host
    }

    pub(crate) fn shares_host_with(&self, peer: Peer) -> bool {
        self.host_of(peer) == self.host_of(self.me)
    }

    pub(crate) fn is_thread(&self) -> bool {
        matches!(self.carrier, Carrier::Threads(_))
    }

    /// Fresh memory to share with peers on this host.
    pub(crate) fn allocate(&self, len: usize) -> Result<Parcel, Error> {
        let allocate = if self.is_thread() { Parcel::for_threads } else { Parcel::for_processes };
        allocate(len).map_err(|cause| Error::system(format!("map {len} bytes to share"), cause))
    }

    /// Claims the desk of the next group with this `seed`. Every member gets the same id, since
    /// each has made as many such groups before.
    pub(crate) fn open_desk(&self, seed: u64, members: Arc<[Peer]>) -> (GroupId, Arc<Desk>) {
        let mut groups = self.groups.lock();
        let mut id = seed;
        while groups.closed.contains_key(&id)
            || groups.desks.get(&id).is_some_and(|desk| desk.papers().members.is_some())
        {
            id = id.wrapping_add(1);
        }
        let desk = groups.desks.entry(id).or_default().clone();
        desk.papers().members = Some(members);
        if let Some(doom) = &groups.doom {
            desk.break_with(doom);
        }
        (id, desk)
    }

    /// Leaves a group, and tells those who wait for this rank in it.
    pub(crate) fn close_desk(&self, group: GroupId, desk: &Desk) {
        let papers = desk.update(|papers| {
            let (fault, verdict) = (papers.fault.clone(), papers.verdict.clone());
            let members = papers.members.as_ref().map(|_| Arc::default());
            let kept = Papers { members, closed: true, fault, verdict, ..Papers::default() };
            std::mem::replace(papers, kept)
        });
        if papers.fault.is_none() && papers.verdict.is_none() {
            let mut groups = self.groups.lock();
            groups.desks.remove(&group);
            groups.closed.insert(group, desk.progress());
        }
        for &watcher in &papers.watchers {
            self.answer_watch(watcher, group, desk);
        }
    }

    /// Leaves every group, those not yet made included.
    pub(super) fn retire(&self) {
        let desks: Vec<_> = {
            let mut groups = self.groups.lock();
            groups.retired = true;
            groups.desks.iter().map(|(&id, desk)| (id, desk.clone())).collect()
        };
        for (id, desk) in desks {
            self.close_desk(id, &desk);
        }
    }

    /// Breaks every group of this node and, among threads, of all the others.
    pub(crate) fn doom_all(&self, error: Error) {
        let fault = Fault { error, finished: 0 };
        self.doom(&fault);
        if let Carrier::Threads(hubs) = &self.carrier {
            let hubs = hubs.get().into_iter().flatten().filter_map(Weak::upgrade);
            hubs.for_each(|hub| hub.doom(&fault));
        }
    }

    fn doom(&self, fault: &Fault) {
        let desks: Vec<_> = {
            let mut groups = self.groups.lock();
            groups.doom.get_or_insert_with(|| fault.clone());
            groups.desks.values().cloned().collect()
        };
        for desk in desks {
            desk.break_with(fault);
        }
    }

    /// For a wait that goes on in a broken group.
    pub(crate) fn check_doom(&self) -> Result<(), Error> {
        self.groups.lock().doom.as_ref().map_or(Ok(()), |doom| Err(doom.error.clone()))
    }

    /// `Err` holds the collectives finished in a group that this rank has left.
    fn desk(&self, group: GroupId) -> Result<Arc<Desk>, Option<u64>> {
        let mut groups = self.groups.lock();
        match groups.closed.get(&group) {
            Some(&finished) => Err(finished),
            None if groups.retired => groups.desks.get(&group).cloned().ok_or(None),
            None => Ok(groups.desks.entry(group).or_default().clone()),
        }
    }

    pub(crate) fn fate(&self, peer: Peer) -> Option<Fate> {
        self.fates.lock().get(&peer).cloned()
    }

    pub(super) fn lose(&self, peer: Peer, how: String, certain: bool) {
        self.fates.lock().entry(peer).or_insert(Fate { how, certain });
    }

    /// Must not be called with a desk's papers locked: a thread's hub may answer at once.
    pub(crate) fn send(
        &self,
        peer: Peer,
        group: GroupId,
        message: Message,
        memory: Option<Parcel>,
    ) {
        match &self.carrier {
            Carrier::Sockets(commands) => {
                commands.push(Command::Send {
                    peer,
                    group,
                    message,
                    file: memory.and_then(|m| m.file),
                });
            }
            Carrier::Threads(hubs) => match hubs.get().and_then(|hubs| hubs[peer].upgrade()) {
                Some(hub) => hub.deliver(self.me, group, message, memory.map(|m| Ok(m.region))),
                None => self.lose(peer, "its thread has ended".into(), true),
            },
        }
    }

    /// Starts to connect a stream, which arrives on the group's desk at both ends.
    pub(crate) fn dial(&self, peer: Peer, purpose: Purpose) {
        if let Carrier::Sockets(commands) = &self.carrier {
            commands.push(Command::Dial { peer, purpose });
        }
    }

    /// Breaks a group, unless it is broken already, and tells the other members.
    pub(crate) fn break_group(&self, group: GroupId, desk: &Desk, fault: Fault, heard: bool) {
        if desk.break_with(&fault) {
            self.gossip(group, desk, &Message::Fault(fault), heard);
        }
    }

    /// Passes news to those who wait for this rank and to the members 1, 2, 4, .. places to
    /// either side, who do the same. That reaches all in log P steps with log P links each, and
    /// goes around any few dead ranks.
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
                if matches!(message, Message::Watch | Message::Inquiry { .. }) {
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
            (Message::Watch, _) => {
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
                let known = |(_, old): &(_, super::Laggards)| old.seq >= laggards.seq;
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
    fn answer_watch(&self, watcher: Peer, group: GroupId, desk: &Desk) {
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
        let desks: Vec<_> = self.groups.lock().desks.values().cloned().collect();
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

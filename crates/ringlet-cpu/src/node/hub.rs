//! What a node knows: a desk for each group, the peers that are gone, and the way to the others.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use ringlet_work::Error;

use super::GroupId;
use super::commands::{Command, Commands};
use super::desk::{Desk, Papers};
use super::directory::{Directory, Peer};
use super::handshake::Purpose;
use super::message::{Fault, Message};
use crate::region::Parcel;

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
    pub(super) fn desk(&self, group: GroupId) -> Result<Arc<Desk>, Option<u64>> {
        let mut groups = self.groups.lock();
        match groups.closed.get(&group) {
            Some(&finished) => Err(finished),
            None if groups.retired => groups.desks.get(&group).cloned().ok_or(None),
            None => Ok(groups.desks.entry(group).or_default().clone()),
        }
    }

    pub(super) fn desks(&self) -> Vec<Arc<Desk>> {
        self.groups.lock().desks.values().cloned().collect()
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
}

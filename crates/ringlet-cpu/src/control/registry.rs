//! What a node knows: a group state for each group, the peers that are gone, and the way to the others.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use ringlet_work::Error;

use super::GroupId;
use super::commands::{Command, Commands};
use super::directory::{Directory, Peer};
use super::group_state::{GroupData, GroupState};
use super::handshake::Purpose;
use super::message::{Fault, Message};
use crate::region::SharedMemory;

/// How messages reach the other nodes.
pub(super) enum Channel {
    Sockets(Arc<Commands>),
    Threads(Arc<OnceLock<Vec<Weak<Registry>>>>),
}

/// Why a peer is taken to be gone.
#[derive(Clone, Debug)]
pub(crate) struct Loss {
    pub(crate) how: String,
    /// Whether its own host said so. A peer that is merely out of reach may live on.
    pub(crate) certain: bool,
}

#[derive(Default)]
struct Groups {
    states: HashMap<GroupId, Arc<GroupState>>,
    /// All that is kept of a group that closed with no fault: the collectives that it finished.
    closed: HashMap<GroupId, Option<u64>>,
    /// Whether this rank is done for good, and so has left even groups that it never made.
    retired: bool,
    /// What breaks every group, those not yet made included.
    abort_error: Option<Fault>,
}

pub(crate) struct Registry {
    pub(crate) me: Peer,
    pub(crate) directory: Arc<Directory>,
    pub(super) channel: Channel,
    groups: Mutex<Groups>,
    losses: Mutex<HashMap<Peer, Loss>>,
}

impl Registry {
    pub(super) fn new(me: Peer, directory: Arc<Directory>, channel: Channel) -> Self {
        Self { me, directory, channel, groups: Mutex::default(), losses: Mutex::default() }
    }

    /// The lowest peer that `peer` shares memory with.
    pub(crate) fn host_of(&self, peer: Peer) -> Peer {
        self.directory.entries[peer].host
    }

    pub(crate) fn shares_host_with(&self, peer: Peer) -> bool {
        self.host_of(peer) == self.host_of(self.me)
    }

    pub(crate) fn is_thread(&self) -> bool {
        matches!(self.channel, Channel::Threads(_))
    }

    /// Fresh memory to share with peers on this host.
    pub(crate) fn allocate(&self, len: usize) -> Result<SharedMemory, Error> {
        let allocate =
            if self.is_thread() { SharedMemory::for_threads } else { SharedMemory::for_processes };
        allocate(len).map_err(|cause| Error::system(format!("map {len} bytes to share"), cause))
    }

    /// Claims the group state of the next group with this `seed`. Every member gets the same id, since
    /// each has made as many such groups before.
    pub(crate) fn open_group(&self, seed: u64, members: Arc<[Peer]>) -> (GroupId, Arc<GroupState>) {
        let mut groups = self.groups.lock();
        let mut id = seed;
        while groups.closed.contains_key(&id)
            || groups
                .states
                .get(&id)
                .is_some_and(|group_state| group_state.data().members.is_some())
        {
            id = id.wrapping_add(1);
        }
        let group_state = groups.states.entry(id).or_default().clone();
        group_state.data().members = Some(members);
        if let Some(abort_error) = &groups.abort_error {
            group_state.break_with(abort_error);
        }
        (id, group_state)
    }

    /// Leaves a group, and tells those who wait for this rank in it.
    pub(crate) fn close_group(&self, group: GroupId, group_state: &GroupState) {
        let data = group_state.update(|data| {
            let (fault, decision) = (data.fault.clone(), data.decision.clone());
            let members = data.members.as_ref().map(|_| Arc::default());
            let kept = GroupData { members, closed: true, fault, decision, ..GroupData::default() };
            std::mem::replace(data, kept)
        });
        if data.fault.is_none() && data.decision.is_none() {
            let mut groups = self.groups.lock();
            groups.states.remove(&group);
            groups.closed.insert(group, group_state.progress());
        }
        for &subscriber in &data.subscribers {
            self.notify_subscriber(subscriber, group, group_state);
        }
    }

    /// Leaves every group, those not yet made included.
    pub(super) fn retire(&self) {
        let states: Vec<_> = {
            let mut groups = self.groups.lock();
            groups.retired = true;
            groups.states.iter().map(|(&id, group_state)| (id, group_state.clone())).collect()
        };
        for (id, group_state) in states {
            self.close_group(id, &group_state);
        }
    }

    /// Breaks every group of this node and, among threads, of all the others.
    pub(crate) fn abort_all(&self, error: Error) {
        let fault = Fault { error, finished: 0 };
        self.abort_groups(&fault);
        if let Channel::Threads(registries) = &self.channel {
            let registries = registries.get().into_iter().flatten().filter_map(Weak::upgrade);
            registries.for_each(|registry| registry.abort_groups(&fault));
        }
    }

    fn abort_groups(&self, fault: &Fault) {
        let states: Vec<_> = {
            let mut groups = self.groups.lock();
            groups.abort_error.get_or_insert_with(|| fault.clone());
            groups.states.values().cloned().collect()
        };
        for group_state in states {
            group_state.break_with(fault);
        }
    }

    /// For a wait that goes on in a broken group.
    pub(crate) fn check_aborted(&self) -> Result<(), Error> {
        self.groups
            .lock()
            .abort_error
            .as_ref()
            .map_or(Ok(()), |abort_error| Err(abort_error.error.clone()))
    }

    /// `Err` holds the collectives finished in a group that this rank has left.
    pub(super) fn group_state(&self, group: GroupId) -> Result<Arc<GroupState>, Option<u64>> {
        let mut groups = self.groups.lock();
        match groups.closed.get(&group) {
            Some(&finished) => Err(finished),
            None if groups.retired => groups.states.get(&group).cloned().ok_or(None),
            None => Ok(groups.states.entry(group).or_default().clone()),
        }
    }

    pub(super) fn states(&self) -> Vec<Arc<GroupState>> {
        self.groups.lock().states.values().cloned().collect()
    }

    pub(crate) fn loss(&self, peer: Peer) -> Option<Loss> {
        self.losses.lock().get(&peer).cloned()
    }

    pub(super) fn lose(&self, peer: Peer, how: String, certain: bool) {
        self.losses.lock().entry(peer).or_insert(Loss { how, certain });
    }

    /// Must not be called with a group state's data locked: a thread's registry may answer at once.
    pub(crate) fn send(
        &self,
        peer: Peer,
        group: GroupId,
        message: Message,
        memory: Option<SharedMemory>,
    ) {
        match &self.channel {
            Channel::Sockets(commands) => {
                commands.push(Command::Send {
                    peer,
                    group,
                    message,
                    file: memory.and_then(|m| m.file),
                });
            }
            Channel::Threads(registries) => {
                match registries.get().and_then(|registries| registries[peer].upgrade()) {
                    Some(registry) => {
                        registry.deliver(self.me, group, message, memory.map(|m| Ok(m.region)))
                    }
                    None => self.lose(peer, "its thread has ended".into(), true),
                }
            }
        }
    }

    /// Starts to connect a stream, which arrives on the group's group state at both ends.
    pub(crate) fn dial(&self, peer: Peer, purpose: Purpose) {
        if let Channel::Sockets(commands) = &self.channel {
            commands.push(Command::Dial { peer, purpose });
        }
    }
}

//! How a group gets streams and shared memory to its members.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use ringlet_net::{Connection, Extras, Route, Stream, Striping};
use ringlet_sys::memory::{Region, SharedMemory};
use ringlet_work::{Error, Rank, Result, Work};

use super::extras::ExtraRequest;
use super::{Node, State};
use crate::control::protocol::{Channel, GroupId, Message, Peer, Purpose};

/// This rank's end of something that joins it to a member. Streams are non-blocking, and their
/// other end has proved that it is that member.
pub(crate) enum Endpoint {
    Dialled(Stream),
    Accepted(Stream),
    Memory(Arc<Region>),
}

/// What has come for a channel, perhaps before this rank has made the group.
#[derive(Default)]
pub(super) struct Inbox {
    endpoints: Vec<(Peer, Endpoint)>,
    /// Whether there are any, to be read without the lock.
    is_filled: Arc<AtomicBool>,
    on_arrival: Option<Box<dyn Fn() + Send>>,
    extras: BTreeMap<Peer, Arc<Extras>>,
}

impl State {
    /// A group that this rank has left has none.
    fn inbox(&mut self, group: GroupId, channel: Channel) -> Option<&mut Inbox> {
        (!self.protocol.has_left(group)).then(|| self.inboxes.entry((group, channel)).or_default())
    }

    pub(super) fn extras(
        &mut self,
        peer: Peer,
        group: GroupId,
        channel: Channel,
    ) -> Option<Arc<Extras>> {
        Some(self.inbox(group, channel)?.extras.entry(peer).or_default().clone())
    }

    pub(super) fn all_extras(&self) -> impl Iterator<Item = &Arc<Extras>> {
        self.inboxes.values().flat_map(|inbox| inbox.extras.values())
    }

    pub(super) fn deliver(&mut self, from: Peer, group: GroupId, channel: Channel, end: Endpoint) {
        let Some(inbox) = self.inbox(group, channel) else { return };
        inbox.endpoints.push((from, end));
        inbox.is_filled.store(true, SeqCst);
        inbox.on_arrival.iter().for_each(|wake| wake());
    }
}

/// One channel of one group. Only [`Connector::wait`] blocks.
pub(crate) struct Connector {
    node: Arc<Node>,
    group: GroupId,
    peers: Arc<[Peer]>,
    channel: Channel,
    is_filled: Arc<AtomicBool>,
}

impl Connector {
    pub(crate) fn new(
        node: Arc<Node>,
        group: GroupId,
        peers: Arc<[Peer]>,
        channel: Channel,
    ) -> Self {
        let is_filled = node.update(|state| Some(state.inbox(group, channel)?.is_filled.clone()));
        Self { node, group, peers, channel, is_filled: is_filled.unwrap_or_default() }
    }

    /// Starts to connect a stream to `rank`, on another host; both ends then [`take`](Self::take)
    /// it. If that fails for good, `rank` is lost. Ask for each stream once.
    pub(crate) fn dial(&self, rank: Rank) {
        let target = (self.peers[rank], Purpose::Data(self.group, self.channel));
        self.node.with(|protocol| protocol.links.dial(target));
    }

    /// The connection to `rank` that begins with `primary`, and sends on `count` streams if given.
    pub(crate) fn open(&self, rank: Rank, primary: Stream, count: Option<usize>) -> Connection {
        let (node, of) = (self.node.clone(), (self.peers[rank], self.group, self.channel));
        let extras = node.state.lock().extras(of.0, of.1, of.2).unwrap_or_default();
        let theirs = &node.directory.entries[of.0].addresses;
        let from = primary.socket().peer_address().ok().map(|address| address.ip());
        let first = theirs.iter().position(|address| Some(address.ip()) == from);
        let first = first.unwrap_or_else(|| node.failovers[of.0].in_use());
        let routes = Route::all(&node.directory.own_ips, theirs, first);
        let len = routes.len();
        let dial = Box::new(move |id, number: usize| {
            let mut state = node.state.lock();
            state.extra_requests.push(ExtraRequest { of, id, route: (number, routes[number]) });
            state.wake_service();
        });
        Connection::open(primary, Striping { extras, dial, routes: len, count })
    }

    /// Maps fresh memory and sends it to `ranks`, on this host.
    pub(crate) fn share(&self, len: usize, ranks: &[Rank]) -> Result<Arc<Region>> {
        let allocate = if self.node.is_thread() {
            SharedMemory::for_threads
        } else {
            SharedMemory::for_processes
        };
        let memory =
            allocate(len).map_err(|e| Error::system(format!("map {len} bytes to share"), e))?;
        self.send(&memory, ranks.iter().copied());
        Ok(memory.region)
    }

    /// Sends `memory` to `ranks`, on this host.
    pub(crate) fn send(&self, memory: &SharedMemory, ranks: impl Iterator<Item = Rank>) {
        for rank in ranks {
            let message = Message::Memory { channel: self.channel, memory: Some(memory.clone()) };
            self.node.with(|protocol| protocol.links.send(self.peers[rank], self.group, message));
        }
    }

    /// Ends once what was shared with `rank` would reach it even if this process ended.
    pub(crate) fn flush(&self, rank: Rank) -> Arc<Work> {
        self.node.start_flush(Some(self.peers[rank]))
    }

    /// Has `wake` called, on any thread and under a lock, whenever there is more to take.
    pub(crate) fn on_arrival(&self, wake: impl Fn() + Send + 'static) {
        if let Some(inbox) = self.node.state.lock().inbox(self.group, self.channel) {
            inbox.on_arrival = Some(Box::new(wake));
        }
    }

    /// What has arrived since the last call. If nothing has, this is one atomic load.
    pub(crate) fn take(&mut self) -> Vec<(Rank, Endpoint)> {
        if self.is_filled.load(SeqCst) { self.wait(Duration::ZERO) } else { Vec::new() }
    }

    /// Like `take`, but if nothing has arrived it may sleep for up to `max_sleep`.
    pub(crate) fn wait(&mut self, max_sleep: Duration) -> Vec<(Rank, Endpoint)> {
        let arrivals = self.node.find(max_sleep, |state| {
            let inbox = state.inbox(self.group, self.channel);
            self.is_filled.swap(false, SeqCst).then_some(std::mem::take(&mut inbox?.endpoints))
        });
        let rank_of = |peer| self.peers.iter().position(|&member| member == peer);
        arrivals
            .into_iter()
            .flatten()
            .filter_map(|(peer, end)| Some((rank_of(peer)?, end)))
            .collect()
    }
}

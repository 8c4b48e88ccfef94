//! Drives a rank's [`Protocol`]: holds it under a lock, gives it the time and carries its messages.
//!
//! Between processes a service thread does that, over sockets. Threads as ranks each have a node
//! of their own, with no socket or thread, and hand their messages straight to each other's.

mod connection;
mod connector;
mod console;
mod explain;
mod extras;
mod failover;
mod reporter;
mod send_queue;
mod service;
mod survey;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use ringlet_sys::socket::{Address, Socket};
use ringlet_work::{
    Calibration, Deadline, Error, Interrupt, NamedRanks, Result, UNINTERRUPTED, Work, clock,
};

use self::connector::Inbox;
pub(crate) use self::connector::{Connector, Endpoint};
use self::extras::ExtraRequest;
use self::failover::Failover;
pub(crate) use self::reporter::GroupEntry;
use self::reporter::Reporter;
pub use self::reporter::{CallSource, read_stacks_with};
use self::survey::Surveys;
use super::protocol::{Action, Channel, GroupId, LinkEvent, Links, Loss, Message, Peer, Protocol};
use super::setup::{self, Directory, JoinRequest};

pub(crate) struct Node {
    pub(crate) me: Peer,
    pub(crate) directory: Arc<Directory>,
    /// How long a host may be silent.
    silence_limit: Duration,
    /// One for each peer.
    failovers: Box<[Failover]>,
    /// Among threads, the nodes of all.
    thread_nodes: OnceLock<Arc<[Weak<Self>]>>,
    /// To which a rank's number is added, if its record is to be written at a fault.
    dump_prefix: Option<PathBuf>,
    pub(crate) reporter: Reporter,
    surveys: Surveys,
    state: Mutex<State>,
    changed: Condvar,
}

pub(crate) struct State {
    pub(crate) protocol: Protocol,
    /// Counts events, so that a waiter cannot sleep through one.
    events: u64,
    inboxes: BTreeMap<(GroupId, Channel), Inbox>,
    extra_requests: Vec<ExtraRequest>,
    /// See [`Node::claim`].
    claims: BTreeMap<String, Socket>,
    /// See [`Node::start_flush`].
    flushes: Vec<(Option<Peer>, Arc<Work>)>,
    /// The service thread, and what wakes it. It stops when it finds the first gone.
    thread: Option<JoinHandle<()>>,
    waker: Option<mio::Waker>,
}

impl Node {
    /// Meets the other processes of a job.
    pub(crate) fn join(request: &JoinRequest<'_>, interrupt: Interrupt<'_>) -> Result<Arc<Self>> {
        let reserved = service::reserved_descriptors(request.global_ranks.len());
        // One call to the store may take many ticks.
        let (directory, listeners) =
            clock::keep_running(|| setup::meet(request, reserved, interrupt))?;
        // Leaves time for the last probe and for the gossip to reach all.
        let limit = request.settings.host_timeout.saturating_sub(Duration::from_secs(2));
        let dump_prefix = request.settings.dump_prefix.clone();
        let node = Self::new(request.rank, Arc::new(directory), limit.mul_f32(0.9), dump_prefix);
        let started = service::start(&node, listeners, request.warn_after);
        started.map(|()| node).map_err(|cause| Error::system("start the service thread", cause))
    }

    /// A node for each of `size` threads.
    pub(crate) fn for_threads(size: usize) -> Result<Vec<Arc<Self>>> {
        let directory = Arc::new(setup::for_threads(size)?);
        let nodes = Vec::from_iter(
            (0..size).map(|me| Self::new(me, directory.clone(), Duration::ZERO, None)),
        );
        let thread_nodes: Arc<[_]> = nodes.iter().map(Arc::downgrade).collect();
        nodes.iter().for_each(|node| _ = node.thread_nodes.set(thread_nodes.clone()));
        Ok(nodes)
    }

    /// One of `size` nodes, of which the others do not exist.
    pub(crate) fn unconnected(me: Peer, size: usize) -> Result<Arc<Self>> {
        let node = Self::new(me, Arc::new(setup::for_threads(size)?), Duration::ZERO, None);
        let own = |peer| if peer == me { Arc::downgrade(&node) } else { Weak::new() };
        _ = node.thread_nodes.set((0..size).map(own).collect());
        Ok(node)
    }

    fn new(
        me: Peer,
        directory: Arc<Directory>,
        silence_limit: Duration,
        dump_prefix: Option<PathBuf>,
    ) -> Arc<Self> {
        // The first, so that later ones have a while to measure over.
        Calibration::now();
        let addresses =
            directory.entries.iter().map(|entry| entry.addresses.first().copied()).collect();
        let name = NamedRanks::new([(me, &directory.entries[me].process)]);
        let protocol = Protocol::new(Links::new(addresses, silence_limit, Instant::now()), name);
        let (events, inboxes, extra_requests, claims, flushes, thread, waker) = Default::default();
        let (thread_nodes, reporter, surveys, changed) = Default::default();
        let state = Mutex::new(State {
            protocol,
            events,
            inboxes,
            extra_requests,
            claims,
            flushes,
            thread,
            waker,
        });
        Arc::new(Self {
            me,
            failovers: directory.entries.iter().map(|_| Failover::default()).collect(),
            directory,
            silence_limit,
            thread_nodes,
            dump_prefix,
            reporter,
            surveys,
            state,
            changed,
        })
    }

    pub(crate) fn is_thread(&self) -> bool {
        self.thread_nodes.get().is_some()
    }

    /// The lowest peer that `peer` shares memory with.
    pub(crate) fn host_of(&self, peer: Peer) -> Peer {
        self.directory.entries[peer].host
    }

    pub(crate) fn loss(&self, peer: Peer) -> Option<Loss> {
        self.with(|protocol| protocol.links.loss(peer).cloned())
    }

    /// Takes `name` for as long as this node runs, unless another on this host has it.
    pub(crate) fn claim(&self, name: String) -> bool {
        let mut state = self.state.lock();
        let Entry::Vacant(claim) = state.claims.entry(name.clone()) else { return true };
        Socket::listen(&Address::Local(name)).map(|socket| claim.insert(socket)).is_ok()
    }

    /// Gives the protocol a command or a question. `command` must not call the node.
    pub(crate) fn with<T>(&self, command: impl FnOnce(&mut Protocol) -> T) -> T {
        self.update(|state| command(&mut state.protocol))
    }

    /// Sets the time, makes a change, and sees to the actions that result.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        state.protocol.links.now = Instant::now();
        let result = change(&mut state);
        let Some(thread_nodes) = self.thread_nodes.get() else {
            if !state.protocol.links.actions.is_empty() {
                state.wake_service();
            }
            return result;
        };
        let actions = std::mem::take(&mut state.protocol.links.actions);
        // Its node may answer at once.
        drop(state);
        for action in actions {
            let Action::Send(peer, group, message) = action else { continue };
            match thread_nodes[peer].upgrade() {
                Some(node) => node.receive(self.me, group, message),
                None => self.handle(LinkEvent::ThreadEnded(peer)),
            }
        }
        result
    }

    /// Makes a change that may end a wait.
    fn announce(&self, change: impl FnOnce(&mut State)) {
        self.update(|state| {
            change(state);
            state.events += 1;
            self.changed.notify_all();
        });
    }

    fn handle(&self, event: LinkEvent) {
        self.announce(|state| state.protocol.handle(event));
    }

    fn receive(&self, from: Peer, group: GroupId, message: Message) {
        self.announce(|state| match message {
            Message::Memory { channel, memory: Some(memory) } => {
                state.deliver(from, group, channel, Endpoint::Memory(memory.region));
            }
            message => state.protocol.receive(from, group, message),
        });
    }

    /// Asks `find`, and if it finds nothing, asks again after the next event or `max_sleep`.
    pub(crate) fn find<T>(
        &self,
        max_sleep: Duration,
        mut find: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let (found, seen) = self.update(|state| (find(state), state.events));
        found.or_else(|| {
            self.changed.wait_while_for(&mut self.state.lock(), |s| s.events == seen, max_sleep);
            self.update(find)
        })
    }

    /// Waits, for at most `limit`, until what was sent so far would survive this process.
    pub(crate) fn flush(&self, limit: Duration) {
        self.start_flush(None).wait(Deadline::after(limit), UNINTERRUPTED);
    }

    /// Ends once what was sent so far, to one peer or to all, has been handed to the kernel.
    fn start_flush(&self, peer: Option<Peer>) -> Arc<Work> {
        let (flushed, mut state) = (Arc::new(Work::default()), self.state.lock());
        if state.thread.is_some() {
            state.flushes.push((peer, flushed.clone()));
            state.wake_service();
        } else {
            flushed.finish(Ok(()));
        }
        flushed
    }

    /// Breaks every group of this node and, among threads, of all the others.
    pub(crate) fn abort_all(&self, error: Error) {
        let thread_nodes = self.thread_nodes.get().into_iter().flat_map(|all| all.iter());
        self.with(|protocol| protocol.abort(&error));
        thread_nodes.filter_map(Weak::upgrade).for_each(|node| node.with(|it| it.abort(&error)));
    }

    /// Leaves a group. The node stops with its last, and keeps no descriptor.
    pub(crate) fn leave(&self, group: GroupId) {
        self.dump();
        self.reporter.remove(group);
        let retired = self.update(|State { protocol, inboxes, .. }| {
            protocol.leave(group);
            inboxes.retain(|&(group, _), _| !protocol.has_left(group));
            protocol.retired
        });
        if retired {
            self.flush(Duration::from_secs(1));
            self.state.lock().claims.clear();
            let Some(thread) = self.state.lock().thread.take() else { return };
            self.state.lock().wake_service();
            let _ = thread.join();
            self.state.lock().waker = None;
            self.surveys.unanswered.lock().clear();
        }
    }
}

impl State {
    fn wake_service(&self) {
        // Writing to an eventfd that is open cannot fail.
        self.waker.iter().for_each(|waker| _ = waker.wake());
    }
}

//! A group of ranks: what the engine offers to a communicator.

mod collect;
mod executor;
mod pending;
mod queue;
mod scan;
mod shrink;
mod topology;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::{Call, CallMetadata, Device, RankInfo};
use ringlet_work::{
    Backoff, CallSite, Deadline, Error, Interrupt, NamedRanks, Rank, Result, UNINTERRUPTED, Waiter,
};

pub use self::pending::Pending;
use self::queue::{Queue, Task};
pub use self::shrink::ShrinkOptions;
use crate::control::{CallSource, JoinRequest, KeyValueStore, Node, Peer};
pub use crate::membership::GroupConfig;
use crate::membership::{FailureDetector, Membership};
use crate::p2p::P2p;
pub use crate::work_state::{Matched, WaitOptions};

/// How long closing a group waits for its calls and sends, after the last sign of progress.
const FLUSH_TIME: Duration = Duration::from_secs(5);

/// Tells, without waiting, whether a GPU has finished copying a call's inputs.
pub type Readiness = Box<dyn Fn() -> Result<bool> + Send>;

/// One rank's handle on a group. Dropping it closes the group.
pub struct Group {
    membership: Arc<Membership>,
    queue: Arc<Queue>,
    p2p: Arc<P2p>,
    closed: AtomicBool,
    /// For [`Group::lost_among`].
    detector: Mutex<FailureDetector>,
}

impl Group {
    /// Makes a group on a new node, whose ranks meet through `store`. Returns when all have come.
    /// Ranks that name different jobs do not meet.
    pub fn join(
        store: &dyn KeyValueStore,
        job: Option<&str>,
        rank: Rank,
        config: GroupConfig,
        interrupt: Interrupt<'_>,
    ) -> Result<Self> {
        let GroupConfig { name, global_ranks, timeout, settings } = &config;
        let size = global_ranks.len();
        check_rank(rank, size)?;
        let (warn_after, settings, timeout) = (settings.warn_after, &settings.node, *timeout);
        let request = JoinRequest {
            store,
            job,
            rank,
            group: name,
            global_ranks,
            settings,
            timeout,
            warn_after,
        };
        let node = Node::join(&request, interrupt)?;
        Self::new(node, (0..size).collect(), config, 0)?.init_barrier(interrupt)
    }

    /// Makes a group for every rank at once, for threads of this process to take.
    pub fn for_threads(config: &GroupConfig) -> Result<Vec<Self>> {
        let peers: Arc<[Peer]> = (0..config.global_ranks.len()).collect();
        let nodes = Node::for_threads(peers.len())?;
        nodes.into_iter().map(|node| Self::new(node, peers.clone(), config.clone(), 0)).collect()
    }

    /// Makes a group that has no peers yet, and in which every call fails with `why`.
    pub fn unconnected(rank: Rank, config: GroupConfig, why: &str) -> Result<Self> {
        let peers: Arc<[Peer]> = (0..config.global_ranks.len()).collect();
        check_rank(rank, peers.len())?;
        let node = Node::unconnected(rank, peers.len())?;
        node.abort_all(Error::System(why.into()));
        Self::new(node, peers, config, 0)
    }

    /// Makes a group of `ranks` of this one, in that order. Only they call it. It needs no store,
    /// and works even if this group is broken. Returns when all have come.
    pub fn split(
        &self,
        ranks: &[Rank],
        config: GroupConfig,
        interrupt: Interrupt<'_>,
    ) -> Result<Self> {
        self.new_subgroup(ranks, config, "split")?.init_barrier(interrupt)
    }

    /// Whether a group with `config` can be a child of this one: it must find its peers alike.
    /// Threads have no other way to find them.
    pub fn can_split(&self, config: &GroupConfig) -> bool {
        self.membership.node.is_thread() || self.membership.settings.node == config.settings.node
    }

    /// Makes a group with the same members and its own order of calls, without waiting for them.
    pub fn dup(&self, purpose: &str) -> Result<Self> {
        let ranks: Vec<_> = (0..self.rank_info().size).collect();
        self.new_subgroup(&ranks, self.config(), purpose)
    }

    fn new_subgroup(&self, ranks: &[Rank], config: GroupConfig, purpose: &str) -> Result<Self> {
        self.membership.check_open()?;
        // A group that only some ranks got to make is not taken for a later parent's.
        let salt = ringlet_call::stable_hash((self.membership.id, purpose));
        let peers: Option<Arc<[Peer]>> =
            ranks.iter().map(|&r| self.membership.peers.get(r).copied()).collect();
        let distinct: std::collections::HashSet<_> = ranks.iter().collect();
        match peers {
            Some(peers)
                if distinct.len() == ranks.len() && ranks.len() == config.global_ranks.len() =>
            {
                Self::new(self.membership.node.clone(), peers, config, salt)
            }
            _ => Err(Error::Value(format!(
                "`ranks` is {ranks:?}, but must be distinct ranks from 0 to {}",
                self.rank_info().size - 1
            ))),
        }
    }

    fn new(node: Arc<Node>, peers: Arc<[Peer]>, config: GroupConfig, salt: u64) -> Result<Self> {
        let membership = Arc::new(Membership::new(node, peers, config, salt)?);
        let (queue, p2p) = (Queue::new(membership.clone()), P2p::new(membership.clone()));
        let (closed, detector) = Default::default();
        Ok(Self { membership, queue, p2p, closed, detector })
    }

    fn init_barrier(self, interrupt: Interrupt<'_>) -> Result<Self> {
        self.queue.init_barrier(interrupt).map(|()| self)
    }

    /// Has the node tell of the calls in `source` when it is asked what this rank is doing.
    pub fn report_calls_from(&self, source: Weak<dyn CallSource>) {
        self.membership.node.reporter.set_source(self.membership.id, source);
    }

    /// For another engine, whose call has waited for `awaited` in vain: the verdict in words.
    pub fn explain(&self, site: CallSite, awaited: &[Rank], waited: Duration) -> Vec<String> {
        let (group, seq) = (&self.membership, site.seq);
        let verdict = group.explain(&group.stall(site, seq, awaited, waited), true, UNINTERRUPTED);
        verdict.map(|(_, lines)| lines).unwrap_or_default()
    }

    /// Names the thread whose stack stands for this rank.
    pub fn set_thread(&self, thread: u64) {
        self.membership.node.reporter.thread.store(thread, Relaxed);
    }

    /// Counts the time of a call that [`Group::run_now`] ran, in the counts of a `Stamp`.
    #[inline]
    pub fn add_busy(&self, counts: u64) {
        self.membership.group_state.add_busy(counts);
    }

    /// This rank and the number of ranks.
    pub fn rank_info(&self) -> RankInfo {
        self.membership.rank_info
    }

    /// What the group was made with, and its timeout now.
    pub fn config(&self) -> GroupConfig {
        let Membership { name, global_ranks, settings, .. } = &*self.membership;
        let (name, global_ranks, settings) = (name.clone(), global_ranks.clone(), settings.clone());
        GroupConfig { name, global_ranks, timeout: self.timeout(), settings }
    }

    /// What errors call `ranks` of this group.
    pub fn named(&self, ranks: &[Rank]) -> NamedRanks {
        self.membership.named(ranks)
    }

    /// How long a call waits for a peer.
    pub fn timeout(&self) -> Duration {
        self.membership.timeout()
    }

    /// Applies to the calls that are waiting, too.
    pub fn set_timeout(&self, timeout: Duration) {
        self.membership.set_timeout(timeout);
    }

    /// Runs a call on this thread, and tells `on_start` a collective's number. Does nothing if
    /// another is ahead of it, or for a message that has to be queued.
    #[inline]
    pub fn run_now(
        &self,
        call: &mut Call,
        options: WaitOptions<'_>,
        on_start: impl FnOnce(&Call, u64),
    ) -> Option<Result<()>> {
        match self.check_call(call) {
            Ok(()) if call.op_type().is_message() => self.p2p.run_now(call),
            Ok(()) => self.queue.run_now(call, options, on_start),
            refused => Some(refused),
        }
    }

    /// Starts one message, or collectives that end together. `timeout` replaces the group's.
    /// A probe that has found nothing by then succeeds, with no match.
    pub fn start(&self, calls: Vec<Call>, timeout: Option<Duration>) -> Result<Pending> {
        self.start_when(None, calls, WaitOptions { timeout, interrupt: UNINTERRUPTED })
    }

    /// As [`Group::start`], for calls that may not be `ready` yet. Collectives wait for
    /// that in their turn, and a message here.
    pub fn start_when(
        &self,
        ready: Option<Readiness>,
        mut calls: Vec<Call>,
        options: WaitOptions<'_>,
    ) -> Result<Pending> {
        calls.iter().try_for_each(|call| self.check_call(call))?;
        if !calls.iter().any(|call| call.op_type().is_message()) {
            return self.queue.start(Task::Run(calls, ready), options.timeout);
        }
        let Some(message) = calls.pop().filter(|_| calls.is_empty()) else {
            return Err(Error::Value("a message cannot be coalesced; start it alone".into()));
        };
        self.queue.await_ready(ready, options).map_err(|error| self.fail(error))?;
        Pending::post(&self.p2p, message, options.timeout)
    }

    /// Starts to check that every rank made the same collective, which another engine runs.
    pub fn compare(&self, call: CallMetadata, timeout: Duration) -> Result<Pending> {
        self.membership.check_process()?;
        self.queue.start(Task::Compare(call.into()), Some(timeout))
    }

    #[inline]
    fn check_call(&self, call: &Call) -> Result<()> {
        self.membership.check_process()?;
        if call.rank_info() != self.rank_info() {
            return Err(Error::Value("the call was described for another group".into()));
        }
        if call.device() != Device::Cpu {
            let (op_type, device) = (call.op_type(), call.device());
            return Err(Error::Value(format!("{op_type}: the CPU engine cannot reach {device}")));
        }
        // A thread that keeps calling would keep `close` waiting.
        self.membership
            .check()
            .and_then(|()| if self.closed.load(Relaxed) { Err(self.destroyed()) } else { Ok(()) })
    }

    #[cold]
    fn destroyed(&self) -> Error {
        self.membership.aborted("it has been destroyed")
    }

    /// Refuses a forked child, in which the group's locks may be held for ever.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        self.membership.check_process()
    }

    /// The first cause, if the group is broken or closed.
    pub fn fault(&self) -> Option<Error> {
        self.membership.check_process().and_then(|()| self.membership.check()).err()
    }

    /// Breaks the group for all its members, and returns the first cause.
    pub fn fail(&self, error: Error) -> Error {
        self.membership
            .check_process()
            .map_or_else(|forked| forked, |()| self.membership.fail(error))
    }

    /// Ends every call of the group, pending or later, on all its members.
    pub fn abort(&self, why: &str) {
        self.fail(self.membership.aborted(why));
    }

    /// What has broken this group, and any that this rank has made on its node since.
    pub fn faults(&self) -> Vec<Error> {
        let group = &self.membership;
        match group.check_process() {
            Ok(()) => group.node.with(|protocol| protocol.faults_since(group.id)),
            Err(forked) => vec![forked],
        }
    }

    /// Breaks every group on this one's node, so that no peer goes on waiting for this rank: with
    /// an abort for `why`, or else with the first of [`Group::faults`].
    pub fn fail_all(&self, why: Option<&str>) {
        let group = &self.membership;
        let cause = why.map(|why| group.aborted(why)).or_else(|| self.faults().into_iter().next());
        if let Some(error) = cause.filter(|_| !group.is_inherited()) {
            group.node.with(|protocol| protocol.fail_all(&error));
            group.fail(error);
        }
    }

    /// Among threads, aborts every group of every rank, those made later too. It works even if
    /// this group is closed.
    pub fn abort_world(&self, why: &str) {
        if !self.membership.is_inherited() {
            self.membership.node.abort_all(self.membership.aborted(why));
        }
    }

    /// For another engine that waits for `ranks`: asked about once a tick, it tells when some
    /// have died. One that has left the group is taken to have done its part.
    pub fn lost_among(&self, ranks: &[Rank]) -> Option<Error> {
        self.detector.lock().check(&self.membership, ranks, "a call", Some(0)).err()
    }

    /// As [`Group::lost_among`], but one that has left counts.
    pub fn gone_among(&self, ranks: &[Rank]) -> Option<Error> {
        self.detector.lock().check(&self.membership, ranks, "a call", None).err()
    }

    /// Whether `rank` is reached through shared memory.
    pub fn shares_host_with(&self, rank: Rank) -> bool {
        self.membership.shares_host_with(rank)
    }

    /// The time that this rank has spent asleep, waiting for `rank`.
    pub fn waited_for(&self, rank: Rank) -> Duration {
        Duration::from_micros(self.membership.waited_micros[rank].load(Relaxed))
    }

    /// The long waits that are going on: the global ranks that each is for, and its length.
    pub fn waits(&self) -> Vec<(Vec<Rank>, Duration)> {
        let stalls = self.membership.stalls().into_iter();
        stalls.map(|stall| (stall.ranks.to_vec(), stall.since.elapsed())).collect()
    }

    /// Lets pending collectives and sends end, for a bounded time, and then leaves the group.
    pub fn close(&self, interrupt: Interrupt<'_>) {
        if self.membership.is_inherited() || self.closed.swap(true, AcqRel) {
            return;
        }
        self.flush(interrupt);
        self.membership.group_state.shut(self.destroyed());
        self.queue.stop();
        self.p2p.stop();
        self.membership.leave();
    }

    fn flush(&self, interrupt: Interrupt<'_>) {
        let limit = FLUSH_TIME.min(self.timeout());
        let backlog = || (self.queue.backlog(), self.p2p.backlog());
        let (mut last, mut stalled) = (backlog(), Deadline::after(limit));
        let is_over = || {
            if std::mem::replace(&mut last, backlog()) != last {
                stalled = Deadline::after(limit);
            }
            (last == (0, 0) || stalled.expired() || self.fault().is_some()).then_some(Ok(()))
        };
        Waiter::new(interrupt).poll(Deadline::after(Duration::MAX), Backoff::PROMPT, is_over);
    }
}

fn check_rank(rank: Rank, size: usize) -> Result<()> {
    if rank < size {
        return Ok(());
    }
    Err(Error::Value(format!("`rank` is {rank}, but must be less than the world size, {size}")))
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.membership.is_inherited() {
            // What these hold belongs to threads that a forked child does not have.
            std::mem::forget((self.queue.clone(), self.p2p.clone()));
        }
        self.close(UNINTERRUPTED);
    }
}

//! A rank's place in one group: who the members are, and whether the group still works.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringlet_call::{RankInfo, stable_hash};
use ringlet_sys::fork;
use ringlet_work::{
    CallSite, Deadline, Error, Interrupt, NamedRanks, Rank, Result, Spin, TICK, Waiter, clock,
};

pub(crate) use crate::control::FailureDetector;
use crate::control::{
    Channel, Connector, GroupEntry, GroupId, GroupState, Loss, Node, Peer, Protocol, Stall, Wait,
};
use crate::settings::Settings;
use crate::threads;

/// What a new group is made with.
#[derive(Clone, Debug)]
pub struct GroupConfig {
    /// The same on every member.
    pub name: String,
    /// What errors call each of the group's ranks.
    pub global_ranks: Vec<Rank>,
    /// How long a call waits for a peer.
    pub timeout: Duration,
    /// See [`Settings`].
    pub settings: Settings,
}

pub(crate) struct Membership {
    pub(crate) node: Arc<Node>,
    pub(crate) group_state: Arc<GroupState>,
    pub(crate) id: GroupId,
    pub(crate) name: String,
    pub(crate) rank_info: RankInfo,
    /// Each rank's number in the node.
    pub(crate) peers: Arc<[Peer]>,
    pub(crate) global_ranks: Vec<Rank>,
    pub(crate) settings: Settings,
    timeout_micros: AtomicU64,
    /// Time spent waiting for each rank, in microseconds.
    pub(crate) waited_micros: Box<[AtomicU64]>,
    /// How often a call has moved again after a wait.
    pub(crate) resumptions: AtomicU64,
    generation: u64,
}

impl Membership {
    /// `salt` tells apart groups that have the same name and members.
    pub(crate) fn new(
        node: Arc<Node>,
        peers: Arc<[Peer]>,
        config: GroupConfig,
        salt: u64,
    ) -> Result<Self> {
        let GroupConfig { name, global_ranks, timeout, settings } = config;
        let Some(rank) = peers.iter().position(|&peer| peer == node.me) else {
            return Err(Error::Value(format!("this rank is not a member of group {name:?}")));
        };
        let seed = stable_hash((&name, &peers, salt));
        let me = NamedRanks::new([(global_ranks[rank], &node.directory.entries[node.me].process)]);
        let (id, group_state) =
            node.with(|protocol| protocol.open(seed, &name, peers.clone(), rank, me));
        let (labels, members) = (global_ranks[..].into(), peers.clone());
        let entry = GroupEntry {
            id,
            name: name.clone(),
            peers: members,
            global_ranks: labels,
            rank,
            source: None,
        };
        node.reporter.add(entry);
        Ok(Self {
            node,
            group_state,
            id,
            name,
            rank_info: RankInfo { rank, size: peers.len() },
            waited_micros: peers.iter().map(|_| AtomicU64::new(0)).collect(),
            peers,
            global_ranks,
            settings,
            timeout_micros: AtomicU64::new(micros(timeout)),
            resumptions: AtomicU64::new(0),
            generation: fork::generation(),
        })
    }

    /// Called once.
    pub(crate) fn leave(&self) {
        self.node.leave(self.id);
    }

    /// Whether new groups may be made from this one. A fault in it does not forbid that.
    pub(crate) fn check_open(&self) -> Result<()> {
        self.check_process()?;
        self.node.with(|protocol| protocol.check_open(self.id, &self.group_state))
    }

    pub(crate) fn connector(&self, channel: Channel) -> Connector {
        Connector::new(self.node.clone(), self.id, self.peers.clone(), channel)
    }

    /// A name for an abstract Unix socket of `rank` in this group, which no other socket has.
    pub(crate) fn socket_name(&self, rank: Rank) -> String {
        format!("ringlet-{}-{:x}", self.node.directory.entries[self.peers[rank]].token, self.id)
    }

    /// This rank's long waits in the group.
    pub(crate) fn stalls(&self) -> Vec<Stall> {
        self.node.with(|protocol| protocol.stalls(self.id).cloned().collect())
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_micros(self.timeout_micros.load(Relaxed))
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.timeout_micros.store(micros(timeout), Relaxed);
    }

    pub(crate) fn spin(&self) -> Spin {
        if self.node.directory.cores == 0 { Spin::Oversubscribed } else { Spin::Dedicated }
    }

    pub(crate) fn shares_host_with(&self, rank: Rank) -> bool {
        self.node.directory.entries[self.peers[rank]].is_local()
    }

    pub(crate) fn is_on_one_host(&self) -> bool {
        (0..self.rank_info.size).all(|rank| self.shares_host_with(rank))
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.rank_info.rank).chain(self.rank_info.rank + 1..self.rank_info.size)
    }

    /// The members that have these global ranks.
    pub(crate) fn ranks_of(&self, labels: &[Rank]) -> Vec<Rank> {
        (0..self.rank_info.size).filter(|&r| labels.contains(&self.global_ranks[r])).collect()
    }

    /// The global ranks of those of `ranks` that are members.
    pub(crate) fn labels_of(&self, ranks: &[Rank]) -> Vec<Rank> {
        ranks.iter().filter_map(|&rank| self.global_ranks.get(rank).copied()).collect()
    }

    /// Of the members on one host that ask, true for the first only.
    pub(crate) fn wins_tie(&self) -> bool {
        self.node.claim(format!("{}-tie", self.socket_name(0)))
    }

    /// What errors call `ranks`.
    pub(crate) fn named(&self, ranks: &[Rank]) -> NamedRanks {
        let process = |rank: Rank| &self.node.directory.entries[self.peers[rank]].process;
        NamedRanks::new(ranks.iter().map(|&rank| (self.global_ranks[rank], process(rank))))
    }

    pub(crate) fn site(&self, call: &str, seq: Option<u64>) -> CallSite {
        CallSite { group: self.name.clone(), call: call.into(), seq: seq.filter(|&seq| seq > 0) }
    }

    /// Polls the protocol after each event, and once a tick, until it answers. `poll` keeps its own
    /// deadline, by the protocol's time.
    pub(crate) fn wait<T>(
        &self,
        interrupt: Interrupt<'_>,
        mut poll: impl FnMut(&mut Protocol) -> Result<Option<T>>,
    ) -> Result<T> {
        let attempt = |max_sleep| self.node.find(max_sleep, |s| poll(&mut s.protocol).transpose());
        let answer = Waiter::new(interrupt).block(Deadline::after(Duration::MAX), attempt);
        answer.unwrap_or_else(|| Err(Error::bug()))
    }

    /// In a forked child the group's threads and memory are gone, and its locks may be held.
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        if !self.is_inherited() {
            return Ok(());
        }
        Err(Error::System(format!(
            "group {:?} belongs to the process that this one was forked from; make a new group here",
            self.name
        )))
    }

    /// The first cause, if the group is broken.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.group_state.check()
    }

    pub(crate) fn aborted(&self, why: &str) -> Error {
        let rank = self.named(&[self.rank_info.rank]);
        Error::Aborted { group: self.name.clone(), rank, why: why.into() }
    }

    /// Breaks the group for all its members. Returns the first cause, which may be another.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let interrupted = error == Error::Interrupted;
        let error = if interrupted { self.aborted("a call was interrupted") } else { error };
        self.node.with(|protocol| protocol.fail(self.id, error.clone()));
        // The caller may well exit now, and its peers should hear why before they see that.
        self.node.dump();
        self.node.flush(2 * TICK);
        if interrupted { Error::Interrupted } else { self.check().err().unwrap_or(error) }
    }

    /// The members that are at fault for `stall`, and the verdict in words.
    pub(crate) fn explain(
        &self,
        stall: &Stall,
        is_cuda: bool,
        interrupt: Interrupt<'_>,
    ) -> Result<(NamedRanks, Vec<String>)> {
        let own = Wait { is_cuda, ..stall.to_wait(self.id, &self.peers, Instant::now()) };
        let check = || {
            // The timeout runs on while the others are asked.
            clock::now();
            if interrupt() { Err(Error::Interrupted) } else { self.check() }
        };
        let (at_fault, lines) = self.node.explain(&own, &check)?.unwrap_or_default();
        let ranks =
            Vec::from_iter(self.others().filter(|&rank| at_fault.contains(self.peers[rank])));
        Ok((self.named(if ranks.is_empty() { &stall.awaited } else { &ranks }), lines))
    }

    /// The wait of this thread, in collective `seq` or for a message, that has lasted for `waited`.
    pub(crate) fn stall(
        &self,
        site: CallSite,
        seq: Option<u64>,
        awaited: &[Rank],
        waited: Duration,
    ) -> Stall {
        let (ranks, awaited, now) = (self.named(awaited), awaited.to_vec(), Instant::now());
        let (since, is_background) = (now.checked_sub(waited).unwrap_or(now), threads::is_worker());
        Stall { site, seq, ranks, awaited, since, is_background }
    }

    /// Makes sure of hearing if any of `ranks` dies, leaves or meets a fault.
    pub(crate) fn subscribe(&self, ranks: &[Rank]) {
        self.node.with(|protocol| protocol.subscribe(self.id, ranks));
    }

    /// Why `rank` will never do its part of collective `seq`, or of anything if that is `None`.
    pub(crate) fn loss(&self, rank: Rank, seq: Option<u64>) -> Option<Loss> {
        self.node.with(|protocol| protocol.loss(self.id, rank, seq))
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

impl FailureDetector {
    /// Watches `ranks`, and fails if some are lost.
    pub(crate) fn check(
        &mut self,
        group: &Membership,
        ranks: &[Rank],
        call: &str,
        seq: Option<u64>,
    ) -> Result<()> {
        let lost = group.node.with(|protocol| self.poll(protocol, group.id, ranks, seq));
        let Some((lost, how)) = lost else { return Ok(()) };
        let (site, ranks) = (group.site(call, seq).into(), group.named(&lost));
        Err(Error::PeerLost { site, ranks, how })
    }
}

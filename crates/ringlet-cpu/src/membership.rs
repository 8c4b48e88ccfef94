//! A rank's place in one group: who the members are, and whether the group still works.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ringlet_call::{RankInfo, stable_hash};
use ringlet_work::{CallSite, Error, Rank, Result, TICK, fork};

use crate::control::{
    Channel, Connector, Fault, GroupId, GroupState, Loss, Message, Node, Peer, Stall,
};
use crate::region::SharedMemory;
use crate::settings::Settings;
use crate::spin::Spin;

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
        let (id, group_state) = node.open_group(stable_hash((&name, &peers, salt)), peers.clone());
        node.group_opened();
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
        self.node.close_group(self.id, &self.group_state);
        self.node.group_closed();
    }

    /// Whether new groups may be made from this one. A fault in it does not forbid that.
    pub(crate) fn check_open(&self) -> Result<()> {
        self.check_process()?;
        self.node.check_aborted()?;
        if self.group_state.data().closed { self.check() } else { Ok(()) }
    }

    pub(crate) fn connector(&self, channel: Channel) -> Connector {
        let (node, group_state) = (self.node.clone(), self.group_state.clone());
        let (group, peers) = (self.id, self.peers.clone());
        Connector { node, group_state, group, peers, channel, arrivals_seen: 0 }
    }

    /// A name for an abstract Unix socket of `rank` in this group, which no other socket has.
    pub(crate) fn socket_name(&self, rank: Rank) -> String {
        let token = self.node.directory.entries[self.peers[rank]].token;
        format!("{}-{:x}", token.socket_name(), self.id)
    }

    /// This rank's long waits in the group.
    pub(crate) fn stalls(&self) -> Vec<Stall> {
        self.group_state.data().stalls.values().cloned().collect()
    }

    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_micros(self.timeout_micros.load(Relaxed))
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.timeout_micros.store(micros(timeout), Relaxed);
    }

    pub(crate) fn spin(&self) -> Spin {
        self.node.directory.spin
    }

    pub(crate) fn shares_host_with(&self, rank: Rank) -> bool {
        self.node.shares_host_with(self.peers[rank])
    }

    pub(crate) fn is_on_one_host(&self) -> bool {
        (0..self.rank_info.size).all(|rank| self.shares_host_with(rank))
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = Rank> + use<> {
        (0..self.rank_info.rank).chain(self.rank_info.rank + 1..self.rank_info.size)
    }

    pub(crate) fn rank_of(&self, peer: Peer) -> Option<Rank> {
        self.peers.iter().position(|&member| member == peer)
    }

    pub(crate) fn to_global(&self, ranks: &[Rank]) -> Vec<Rank> {
        ranks.iter().map(|&rank| self.global_ranks[rank]).collect()
    }

    pub(crate) fn site(&self, call: &str, seq: Option<u64>) -> CallSite {
        CallSite { group: self.name.clone(), call: call.into(), seq: seq.filter(|&seq| seq > 0) }
    }

    pub(crate) fn send(&self, rank: Rank, message: Message, memory: Option<SharedMemory>) {
        self.node.send(self.peers[rank], self.id, message, memory);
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
        self.group_state.fault().map_or(Ok(()), |fault| Err(fault.error))
    }

    pub(crate) fn aborted(&self, why: &str) -> Error {
        let rank = self.global_ranks[self.rank_info.rank];
        Error::Aborted { group: self.name.clone(), rank, why: why.into() }
    }

    /// Breaks the group for all its members. Returns the first cause, which may be another.
    pub(crate) fn fail(&self, error: Error) -> Error {
        let interrupted = error == Error::Interrupted;
        let error = if interrupted { self.aborted("a call was interrupted") } else { error };
        let fault = Fault { error: error.clone(), finished: self.group_state.finished() };
        // To its peers, a rank that destroys the group has simply left.
        if !self.group_state.is_shut() {
            self.node.break_group(self.id, &self.group_state, fault, false);
            // The caller may well exit now, and its peers should hear why before they see that.
            self.node.flush(2 * TICK);
        }
        if interrupted { Error::Interrupted } else { self.check().err().unwrap_or(error) }
    }

    /// Makes sure of hearing if any of `ranks` dies, leaves or meets a fault.
    pub(crate) fn subscribe(&self, ranks: &[Rank]) {
        let fresh: Vec<_> = {
            let mut data = self.group_state.data();
            let is_fresh = |&rank: &Rank| {
                rank != self.rank_info.rank && data.subscriptions.insert(self.peers[rank])
            };
            ranks.iter().copied().filter(is_fresh).collect()
        };
        fresh.into_iter().for_each(|rank| self.send(rank, Message::Subscribe, None));
    }

    /// Why `rank` will never do its part of collective `seq`, or of anything if that is `None`.
    pub(crate) fn loss(&self, rank: Rank, seq: Option<u64>) -> Option<Loss> {
        let peer = self.peers[rank];
        let left = self.group_state.data().left.get(&peer).copied();
        match left {
            // It did its part before it left, and what it sent is on its way.
            Some(Some(finished)) if seq.is_some_and(|seq| seq <= finished) => None,
            Some(_) => {
                let how = "it has destroyed the group, or has ended, without making this call";
                Some(Loss { how: how.into(), certain: true })
            }
            None => self.node.loss(peer),
        }
    }
}

fn micros(duration: Duration) -> u64 {
    duration.as_micros().try_into().unwrap_or(u64::MAX)
}

/// The peers that one waiter has found gone, and since when.
///
/// A peer counts as lost only a little later. By then the waiter has looked for its data once
/// more, data in flight has come, and so has word of an earlier cause that made the peer give up.
#[derive(Default)]
pub(crate) struct FailureDetector(Vec<(Rank, Instant)>);

impl FailureDetector {
    /// Watches `ranks`, and fails if some are lost.
    pub(crate) fn check(
        &mut self,
        group: &Membership,
        ranks: &[Rank],
        call: &str,
        seq: Option<u64>,
    ) -> Result<()> {
        group.subscribe(ranks);
        let mut lost = Vec::new();
        let mut reason = None;
        for (rank, loss) in ranks.iter().filter_map(|&rank| Some((rank, group.loss(rank, seq)?))) {
            let grace = if group.shares_host_with(rank) { TICK / 2 } else { 6 * TICK };
            match self.0.iter().find(|(suspect, _)| *suspect == rank) {
                Some((_, since)) if since.elapsed() >= grace => {
                    lost.push(rank);
                    reason.get_or_insert(loss.how);
                }
                Some(_) => {}
                None => self.0.push((rank, Instant::now())),
            }
        }
        let Some(how) = reason else { return Ok(()) };
        Err(Error::PeerLost {
            site: group.site(call, seq).into(),
            ranks: group.to_global(&lost),
            how,
        })
    }
}

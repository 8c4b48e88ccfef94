//! How a group gets streams and shared memory to its members.

use std::net::TcpStream;
use std::sync::Arc;

use ringlet_work::fork::Guarded;
use ringlet_work::{Rank, Result, Work};

use super::{GroupId, GroupState, Incoming, Message, Node, Peer, Purpose};
use crate::region::{Region, SharedMemory};

/// What a stream or a region is for, within its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    Collectives,
    P2p,
}

/// This rank's end of something that joins it to a member. Streams are non-blocking, and their
/// other end has proved that it is that member.
pub(crate) enum Endpoint {
    Dialled(Guarded<TcpStream>),
    Accepted(Guarded<TcpStream>),
    Memory(Arc<Region>),
}

/// One channel of one group. None of its methods blocks.
pub(crate) struct Connector {
    pub(crate) node: Arc<Node>,
    pub(crate) group_state: Arc<GroupState>,
    pub(crate) group: GroupId,
    pub(crate) peers: Arc<[Peer]>,
    pub(crate) channel: Channel,
    pub(crate) arrivals_seen: u64,
}

impl Connector {
    /// Starts to connect a stream to `rank`, on another host; both ends then [`take`](Self::take)
    /// it. If that fails for good, `rank` is lost. Ask for each stream once.
    pub(crate) fn dial(&self, rank: Rank) {
        let purpose = match self.channel {
            Channel::Collectives => Purpose::Collectives(self.group),
            Channel::P2p => Purpose::P2p(self.group),
        };
        self.node.dial(self.peers[rank], purpose);
    }

    /// Maps fresh memory and sends it to `ranks`, on this host.
    pub(crate) fn share(&self, len: usize, ranks: &[Rank]) -> Result<Arc<Region>> {
        let shared: SharedMemory = self.node.allocate(len)?;
        for &rank in ranks {
            self.node.send(self.peers[rank], self.group, Message::Ring, Some(shared.clone()));
        }
        Ok(shared.region)
    }

    /// Ends once what was shared with `rank` would reach it even if this process ended.
    pub(crate) fn flush(&self, rank: Rank) -> Arc<Work> {
        self.node.start_flush(Some(self.peers[rank]))
    }

    /// Has `wake` called, on any thread and under a lock, whenever there is more to take.
    pub(crate) fn on_arrival(&self, wake: impl Fn() + Send + 'static) {
        self.group_state.data().on_arrival.push(Box::new(wake));
    }

    /// What has arrived since the last call. If nothing has, this is one atomic load.
    pub(crate) fn take(&mut self) -> Vec<(Rank, Endpoint)> {
        let arrivals = self.group_state.arrivals();
        if std::mem::replace(&mut self.arrivals_seen, arrivals) == arrivals {
            return Vec::new();
        }
        let mut data = self.group_state.data();
        let mut taken = Vec::new();
        if self.channel == Channel::P2p {
            taken.extend(data.incoming.drain(..).map(|(peer, incoming)| match incoming {
                Incoming::Ring(region) => (peer, Endpoint::Memory(region)),
                Incoming::Socket(stream) => (peer, Endpoint::Accepted(stream)),
            }));
            taken.extend(data.outgoing.drain(..).map(|(peer, s)| (peer, Endpoint::Dialled(s))));
        } else {
            taken.extend(data.collective_streams.drain().map(|(peer, stream)| {
                let end = if self.node.me < peer { Endpoint::Dialled } else { Endpoint::Accepted };
                (peer, end(stream))
            }));
        }
        let rank_of = |peer| self.peers.iter().position(|&member| member == peer);
        taken.into_iter().filter_map(|(peer, end)| Some((rank_of(peer)?, end))).collect()
    }
}

//! Gets a group's streams from the node, whose thread connects them. Of two ranks the lower dials.

use std::collections::HashSet;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use ringlet_net::Dialer;
use ringlet_work::fork::Guarded;
use ringlet_work::{Error, Rank, Result};
use rustix::event::{EventfdFlags, eventfd};

use crate::control::{GroupId, GroupState, Node, Peer, Purpose};
use crate::membership::Membership;

pub(super) struct NodeDialer {
    node: Arc<Node>,
    group_state: Arc<GroupState>,
    group: GroupId,
    peers: Arc<[Peer]>,
    dialled: HashSet<Peer>,
    readiness: Arc<OwnedFd>,
}

impl NodeDialer {
    pub(super) fn new(group: &Membership) -> Result<Self> {
        let readiness = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let readiness =
            Arc::new(readiness.map_err(|cause| Error::system("open an eventfd", cause))?);
        let doorbell = readiness.clone();
        // A write fails only if the count is at its limit, and then the doorbell rings already.
        let ring = move || _ = rustix::io::write(&doorbell, &1u64.to_ne_bytes());
        group.group_state.data().on_arrival.push(Box::new(ring));
        let (node, group_state, peers) =
            (group.node.clone(), group.group_state.clone(), group.peers.clone());
        Ok(Self { node, group_state, group: group.id, peers, dialled: HashSet::new(), readiness })
    }
}

impl Dialer for NodeDialer {
    fn stream(&mut self, rank: Rank) -> Result<Option<Guarded<TcpStream>>> {
        let peer = self.peers[rank];
        if self.node.me < peer && self.dialled.insert(peer) {
            self.node.dial(peer, Purpose::Collectives(self.group));
        }
        // Drained before the look, so that a stream that comes after it rings again.
        let _ = rustix::io::read(&self.readiness, &mut [0; 8]);
        Ok(self.group_state.data().collective_streams.remove(&peer))
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}

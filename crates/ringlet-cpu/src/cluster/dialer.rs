//! Gets a group's streams from the node, whose thread connects them. Of two ranks the lower dials.

use std::collections::HashSet;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use ringlet_net::Dialer;
use ringlet_work::fork::Guarded;
use ringlet_work::{Error, Rank, Result};
use rustix::event::{EventfdFlags, eventfd};

use crate::membership::Membership;
use crate::node::{Desk, GroupId, Node, Peer, Purpose};

pub(super) struct NodeDialer {
    node: Arc<Node>,
    desk: Arc<Desk>,
    group: GroupId,
    peers: Arc<[Peer]>,
    dialled: HashSet<Peer>,
    news: Arc<OwnedFd>,
}

impl NodeDialer {
    pub(super) fn new(group: &Membership) -> Result<Self> {
        let news = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let news = Arc::new(news.map_err(|cause| Error::system("open an eventfd", cause))?);
        let bell = news.clone();
        // A write fails only if the count is at its limit, and then the bell rings already.
        let ring = move || _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
        group.desk.papers().on_arrival.push(Box::new(ring));
        let (node, desk, peers) = (group.node.clone(), group.desk.clone(), group.peers.clone());
        Ok(Self { node, desk, group: group.id, peers, dialled: HashSet::new(), news })
    }
}

impl Dialer for NodeDialer {
    fn stream(&mut self, rank: Rank) -> Result<Option<Guarded<TcpStream>>> {
        let peer = self.peers[rank];
        if self.node.me < peer && self.dialled.insert(peer) {
            self.node.dial(peer, Purpose::Collectives(self.group));
        }
        // Drained before the look, so that a stream that comes after it rings again.
        let _ = rustix::io::read(&self.news, &mut [0; 8]);
        Ok(self.desk.papers().collective_streams.remove(&peer))
    }

    fn news(&self) -> BorrowedFd<'_> {
        self.news.as_fd()
    }
}

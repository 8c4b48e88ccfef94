//! Gets a group's streams from the node, whose thread connects them. Of two ranks the lower dials.

use std::collections::{HashMap, HashSet};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use ringlet_net::Dialer;
use ringlet_sys::event::EventFd;
use ringlet_sys::socket::Socket;
use ringlet_work::fork::Guarded;
use ringlet_work::{Error, Rank, Result};

use crate::control::{Channel, Connector, Endpoint};
use crate::membership::Membership;

pub(super) struct NodeDialer {
    connector: Connector,
    rank: Rank,
    dialled: HashSet<Rank>,
    arrived: HashMap<Rank, Socket>,
    readiness: Arc<EventFd>,
}

impl NodeDialer {
    pub(super) fn new(group: &Membership) -> Result<Self> {
        let readiness = EventFd::new().map_err(|cause| Error::system("open an eventfd", cause))?;
        let (readiness, connector) = (Arc::new(readiness), group.connector(Channel::Collectives));
        let doorbell = readiness.clone();
        connector.on_arrival(move || doorbell.ring());
        let (dialled, arrived) = Default::default();
        Ok(Self { connector, rank: group.rank_info.rank, dialled, arrived, readiness })
    }
}

impl Dialer for NodeDialer {
    fn stream(&mut self, rank: Rank) -> Result<Option<Guarded<TcpStream>>> {
        if self.rank < rank && self.dialled.insert(rank) {
            self.connector.dial(rank);
        }
        // Drained before the look, so that a stream that comes after it rings again.
        self.readiness.drain();
        for (peer, endpoint) in self.connector.take() {
            if let Endpoint::Dialled(socket) | Endpoint::Accepted(socket) = endpoint {
                self.arrived.insert(peer, socket);
            }
        }
        Ok(self.arrived.remove(&rank).map(Into::into))
    }

    fn readiness(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}

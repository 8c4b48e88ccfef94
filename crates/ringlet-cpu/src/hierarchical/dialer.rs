//! Gets a group's connections from the node, whose thread makes them. Of two ranks the lower dials.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ringlet_net::Dialer;
use ringlet_sys::event::EventFd;
use ringlet_work::{Error, Rank, Result};

use crate::control::{Channel, Endpoint};
use crate::membership::Membership;

pub(super) fn open(group: &Membership) -> Result<Dialer> {
    let connected =
        Arc::new(EventFd::new().map_err(|cause| Error::system("open an eventfd", cause))?);
    let (mut connector, ringer) = (group.connector(Channel::Collectives), connected.clone());
    connector.on_arrival(move || ringer.ring());
    let (me, mut dialled, mut arrived) = (group.rank_info.rank, HashSet::new(), HashMap::new());
    let streams = group.settings.streams;
    let connect = move |rank: Rank| {
        if me < rank && dialled.insert(rank) {
            connector.dial(rank);
        }
        arrived.extend(connector.take());
        match arrived.remove(&rank)? {
            Endpoint::Dialled(stream) | Endpoint::Accepted(stream) => {
                Some(connector.open(rank, stream, streams))
            }
            Endpoint::Memory(_) => None,
        }
    };
    Ok(Dialer { connect: Box::new(connect), connected })
}

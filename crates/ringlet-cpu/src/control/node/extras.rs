//! The extra streams of all of a node's connections, and the limit on how many there are.
//!
//! They are only ever a help. One that cannot be dialled, or that either end has no room for, is
//! left out, and nobody is blamed.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlet_net::piece::StreamId;
use ringlet_net::{Extras, Permit, Route};
use ringlet_sys::descriptors::hard_limit;

use super::Node;
use super::connection::Connection;
use crate::control::protocol::{Channel, GroupId, Peer, Purpose};

/// The most that a node dials, and the most that it accepts.
const MOST: usize = 128;
/// And each at most this share of the descriptors, so that they starve nothing that is needed.
const SHARE: usize = 16;
/// How long a stream may be idle while another is wanted, and otherwise.
const BRIEFLY: Duration = Duration::from_millis(200);
const LONG: Duration = Duration::from_secs(60);

/// A connection's wish for one more stream.
pub(super) struct ExtraRequest {
    pub(super) of: (Peer, GroupId, Channel),
    pub(super) id: StreamId,
    /// With its number among the connection's.
    pub(super) route: (usize, Route),
}

/// What a dial needs to know when it is through.
pub(super) struct DialledExtra {
    route: usize,
    permit: Permit,
}

pub(super) struct ExtraStreams {
    node: Arc<Node>,
    most: usize,
    dialled: Permit,
    accepted: Permit,
    swept: Instant,
}

impl ExtraStreams {
    pub(super) fn new(node: Arc<Node>) -> Self {
        let (dialled, accepted) = Default::default();
        Self {
            node,
            most: MOST.min(hard_limit() / SHARE),
            dialled,
            accepted,
            swept: Instant::now(),
        }
    }

    pub(super) fn dial(&mut self, request: ExtraRequest) -> Option<Connection> {
        let ExtraRequest { of: (peer, group, channel), id, route: (number, route) } = request;
        let permit = self.permit(|this| &this.dialled)?;
        let target = (peer, Purpose::Extra(group, channel, id));
        let mut connection = Connection::try_route(&self.node, target, route).ok()?;
        connection.extra = Some(DialledExtra { route: number, permit });
        Some(connection)
    }

    /// Hands a stream whose caller has proved itself to its connection, or drops it.
    pub(super) fn establish(
        &mut self,
        mut connection: Connection,
        (peer, group, channel): (Peer, GroupId, Channel),
        id: StreamId,
    ) -> io::Result<()> {
        let extras = self.node.state.lock().extras(peer, group, channel);
        let Some(extras) = extras else { return Ok(()) };
        if let Some(DialledExtra { route, permit }) = connection.extra.take() {
            connection.limit_silence(None)?;
            extras.add_dialled(id, route, connection.stream, permit);
        } else if let Some(permit) = self.permit(|this| &this.accepted) {
            // It keeps its limit on silence, since it sends nothing that the peer must read. So
            // a cut is noticed on an interface that no control link takes.
            extras.add_accepted(id, permit, || connection.welcome().map(|()| connection.stream))?;
        }
        Ok(())
    }

    fn permit(&mut self, kind: fn(&Self) -> &Permit) -> Option<Permit> {
        let has_room = |this: &Self| Arc::strong_count(kind(this)) <= this.most;
        if !has_room(self) {
            self.close_idle(BRIEFLY);
        }
        has_room(self).then(|| kind(self).clone())
    }

    /// Closes what has long been idle. It looks once a second, however often it is called.
    pub(super) fn tidy(&mut self, now: Instant) {
        let is_any = [&self.dialled, &self.accepted].iter().any(|it| Arc::strong_count(it) > 1);
        if is_any && now - self.swept >= Duration::from_secs(1) {
            self.close_idle(LONG);
        }
    }

    fn close_idle(&mut self, idle: Duration) {
        // Not under the node's lock: a connection holds its own while it writes.
        let all: Vec<Arc<Extras>> = self.node.state.lock().all_extras().cloned().collect();
        all.iter().for_each(|extras| extras.close_idle(idle));
        self.swept = Instant::now();
    }
}

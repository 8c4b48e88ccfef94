//! A connection's extra streams. Each carries bytes one way, from the end that dialled it.
//!
//! The connection shares them with the thread that makes them, which also closes those that are
//! idle. Only the sender knows when that is safe, so the receiver's end goes once it has been read
//! to its end.
//!
//! One-way streams take twice the descriptors, but each sender decides alone how many it has.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::piece::StreamId;
use super::striper::UNSENT;
use crate::Stream;

/// Held for as long as a stream is open, so that whoever hands them out can count the streams.
pub type Permit = Arc<()>;

/// The extra streams to and from one peer.
#[derive(Default)]
pub struct Extras {
    pub(super) outgoing: Mutex<Outgoing>,
    pub(super) incoming: Mutex<BTreeMap<StreamId, (Stream, Permit)>>,
}

#[derive(Default)]
pub(super) struct Outgoing {
    pub(super) streams: BTreeMap<StreamId, Extra>,
    /// Whether one has come or gone since the sender last looked.
    pub(super) has_changed: bool,
    /// Those of the piece that is being written, and of the next.
    pub(super) named: [StreamId; 2],
}

pub(super) struct Extra {
    pub(super) stream: Stream,
    pub(super) route: usize,
    pub(super) used: Instant,
    _permit: Permit,
}

impl Extras {
    /// Adds a stream that [`Striping::dial`](super::Striping::dial) was asked for.
    pub fn add_dialled(&self, id: StreamId, route: usize, stream: Stream, permit: Permit) {
        let _ = stream.socket().limit_unsent(UNSENT);
        let mut outgoing = self.outgoing.lock();
        outgoing.streams.insert(id, Extra { stream, route, used: Instant::now(), _permit: permit });
        outgoing.has_changed = true;
    }

    /// Adds a stream that the peer has dialled. `welcome` ends its handshake, after which a piece
    /// may name it at any moment.
    pub fn add_accepted(
        &self,
        id: StreamId,
        permit: Permit,
        welcome: impl FnOnce() -> io::Result<Stream>,
    ) -> io::Result<()> {
        let mut incoming = self.incoming.lock();
        welcome().map(|stream| _ = incoming.insert(id, (stream, permit)))
    }

    /// Closes the streams that have sent nothing for `idle`, and those that the peer has closed.
    pub fn close_idle(&self, idle: Duration) {
        self.incoming.lock().retain(|_, (stream, _)| !stream.is_at_end());
        let Outgoing { streams, has_changed, named } = &mut *self.outgoing.lock();
        // The kernel would give up on a closed socket's bytes if the peer were long in reading them.
        let is_idle = |id: &StreamId, extra: &mut Extra| {
            extra.used.elapsed() >= idle
                && !named.contains(id)
                && extra.stream.socket().unacknowledged().is_ok_and(|bytes| bytes == 0)
        };
        let before = streams.len();
        streams.retain(|id, extra| !is_idle(id, extra));
        *has_changed |= streams.len() < before;
    }
}

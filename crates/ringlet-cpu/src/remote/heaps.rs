//! The heaps of a group's ranks on this host. Each is sent when a peer first needs it, and again
//! when it has grown.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ringlet_sys::heap;
use ringlet_sys::memory::Region;
use ringlet_work::{Error, Rank, Result};

use super::Remote;
use crate::control::{Connector, Endpoint};

pub(crate) struct Heaps {
    connector: Connector,
    /// How much of this rank's heap each peer has been sent.
    sent: BTreeMap<Rank, usize>,
    mapped: BTreeMap<Rank, Arc<Region>>,
}

impl Heaps {
    pub(crate) fn new(connector: Connector) -> Self {
        Self { connector, sent: BTreeMap::new(), mapped: BTreeMap::new() }
    }

    /// Sees to it that `peer` will get this rank's heap, up to `end`.
    pub(crate) fn share(&mut self, peer: Rank, end: usize) -> Result<()> {
        let sent = self.sent.entry(peer).or_default();
        if *sent < end {
            let heap = heap::share().map_err(|cause| Error::system("share a tensor", cause))?;
            *sent = heap.region.len();
            self.connector.send(&heap, [peer].into_iter());
        }
        Ok(())
    }

    /// Takes the heaps that have come. If none has, it may sleep for up to `max_sleep`.
    pub(crate) fn receive(&mut self, max_sleep: Duration) {
        let connector = &mut self.connector;
        let arrivals =
            if max_sleep.is_zero() { connector.take() } else { connector.wait(max_sleep) };
        for (peer, endpoint) in arrivals {
            if let Endpoint::Memory(heap) = endpoint {
                self.mapped.insert(peer, heap);
            }
        }
    }

    /// For a broken group, which may be kept for long: a dead peer's memory lasts while it is mapped.
    pub(crate) fn close(&mut self) {
        self.receive(Duration::ZERO);
        self.mapped.clear();
    }

    /// Bytes of the heap of `peer`, once it has come.
    pub(crate) fn find(&self, peer: Rank, offset: usize, len: usize) -> Option<Remote<'_>> {
        let heap = self.mapped.get(&peer)?;
        (offset.checked_add(len)? <= heap.len()).then_some(Remote::Mapped { heap, offset, len })
    }
}

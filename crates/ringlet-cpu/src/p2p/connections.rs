//! A group's pipes to and from its peers, each made at first use.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use ringlet_call::OpType;
use ringlet_net::Connection;
use ringlet_sys::event::Interest;
use ringlet_sys::process::Identity;
use ringlet_sys::socket::Socket;
use ringlet_work::{Error, Rank, Result, Work};

use super::Request;
use super::inbound::{Arrival, Inbound};
use super::outbound::Outbound;
use super::pipe::{Doorbell, Pipe};
use super::ring::{self, End, Ring};
use crate::control::{Channel, Connector, Endpoint};
use crate::membership::Membership;
use crate::remote::{Heaps, Tuner};

pub(super) struct Connections {
    group: Arc<Membership>,
    pub(super) doorbell: Arc<Doorbell>,
    pub(super) outbound: BTreeMap<Rank, Outbound>,
    pub(super) inbound: BTreeMap<Rank, Inbound>,
    connector: Connector,
    pub(super) heaps: Heaps,
    /// Absent if the kernel may not copy, or has refused to.
    pub(super) tuner: Option<Tuner>,
    pub(super) identity: Identity,
}

impl Connections {
    pub(super) fn open(group: Arc<Membership>) -> Result<Self> {
        let doorbell =
            Doorbell::new(&group).map_err(|cause| Error::system("open a Unix socket", cause))?;
        let doorbell = Arc::new(doorbell);
        let [connector, for_heaps] = [Channel::P2p, Channel::P2pHeap].map(|channel| {
            let (connector, ringer) = (group.connector(channel), doorbell.clone());
            connector.on_arrival(move || ringer.ring_own());
            connector
        });
        let (outbound, inbound) = Default::default();
        let (heaps, identity) = (Heaps::new(for_heaps), Identity::own());
        let tuner = group.settings.kernel_copy.then(Tuner::default);
        Ok(Self { group, doorbell, outbound, inbound, connector, heaps, tuner, identity })
    }

    /// The way to `rank`, opened at first use.
    pub(super) fn outbound_to(&mut self, rank: Rank) -> Result<&mut Outbound> {
        let group = &self.group;
        let entry = match self.outbound.entry(rank) {
            Entry::Occupied(open) => return Ok(open.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        if !group.shares_host_with(rank) {
            self.connector.dial(rank);
            return Ok(entry.insert(Outbound::new(Pipe::Network(Connection::default()))));
        }
        let region = self.connector.share(ring::BYTES, &[rank])?;
        let ring = Ring::new(region, End::Writer)?;
        ring.owner.introduce(self.identity);
        // A small send ends once it is in the ring, and the process may end right after. So
        // nothing goes in before the ring itself is on its way.
        let (handed_over, doorbell) = (self.connector.flush(rank), self.doorbell.clone());
        handed_over.on_finish(move || doorbell.ring_own());
        let outbound = entry.insert(Outbound::new(Pipe::Ring(ring)));
        outbound.held_for = Some(handed_over);
        Ok(outbound)
    }

    /// Takes over the pipes that the node has filed since the last call.
    pub(super) fn adopt_arrivals(&mut self) -> Result<()> {
        for (rank, endpoint) in self.connector.take() {
            let streams = self.group.settings.streams;
            let open = |stream| Pipe::Network(self.connector.open(rank, stream, streams));
            let pipe = match endpoint {
                Endpoint::Memory(region) => Pipe::Ring(Ring::new(region, End::Reader)?),
                Endpoint::Accepted(stream) => open(stream),
                Endpoint::Dialled(stream) => {
                    let pipe = open(stream);
                    self.outbound.entry(rank).and_modify(|to| to.pipe = pipe);
                    continue;
                }
            };
            self.inbound.insert(rank, Inbound::new(pipe));
        }
        Ok(())
    }

    /// The lowest rank, from `rank` up, that has a pipe to this one.
    pub(super) fn first_source_from(&self, rank: Rank) -> Option<Rank> {
        self.inbound.range(rank..).next().map(|(&source, _)| source)
    }

    /// The next whole thing from `source`. Sets `moved` if any byte came.
    pub(super) fn read(&mut self, source: Rank, moved: &mut bool) -> Option<Arrival> {
        let from = self.inbound.get_mut(&source)?;
        let before = from.moved;
        let arrival = from.read();
        *moved |= from.moved != before;
        if from.pipe.must_wake_peer() {
            self.doorbell.ring(&self.group, source);
        }
        arrival
    }

    /// Writes to every peer, hands `sent` the sends that are done, and tells whether any byte went.
    pub(super) fn write(&mut self, mut sent: impl FnMut(Request)) -> bool {
        let mut moved = false;
        for (&rank, to) in &mut self.outbound {
            moved |= to.write(&mut sent) > 0;
            if to.pipe.must_wake_peer() {
                self.doorbell.ring(&self.group, rank);
            }
        }
        moved
    }

    /// The sends that have not ended, and the receives whose messages are on their way.
    pub(super) fn requests(&self) -> impl Iterator<Item = &Request> {
        let sends = self.outbound.values().flat_map(Outbound::sends);
        sends.chain(self.inbound.values().flat_map(Inbound::receives))
    }

    /// The peers of those, without a look at each request.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (OpType, Rank)> {
        let to = self.outbound.iter().filter(|(_, to)| to.unfinished > 0);
        let from = self.inbound.iter().filter(|(_, from)| !from.accepted.is_empty());
        to.map(|(&rank, _)| (OpType::Send, rank)).chain(from.map(|(&rank, _)| (OpType::Recv, rank)))
    }

    pub(super) fn is_sending(&self) -> bool {
        self.outbound.values().any(|to| to.unfinished > 0)
    }

    /// The bytes so far on the pipe that carries `work`'s message, once that needs no more from its
    /// peer than room in the pipe. Until then, other traffic is no sign that it will ever move.
    pub(super) fn flow(&self, work: &Work) -> Option<usize> {
        let is_it = |request: &Request| std::ptr::eq(&request.work_state.work, work);
        let to = self.outbound.values().find(|to| to.under_way().any(is_it));
        let from = || self.inbound.values().find(|from| from.receives().any(is_it));
        to.map(|to| to.moved).or_else(|| from().map(|from| from.moved))
    }

    /// Whether something waits to be written to a pipe that may yet take it.
    pub(super) fn has_frames_due(&self) -> bool {
        let has_ended = |pipe: &Pipe| pipe.connection().is_some_and(Connection::has_ended);
        self.outbound.values().any(|to| to.has_frames() && !has_ended(&to.pipe))
    }

    /// Whether a stream from `rank` is open, so that more may come though that rank has ended.
    pub(super) fn is_draining(&self, rank: Rank) -> bool {
        self.inbound
            .get(&rank)
            .and_then(|from| from.pipe.connection()?.socket(Interest::Read))
            .is_some()
    }

    /// How a connection to or from `rank` was [cut off](Connection::cut_off), if one was.
    pub(super) fn cut_off(&self, rank: Rank) -> Option<&str> {
        let pipes =
            [self.inbound.get(&rank).map(|i| &i.pipe), self.outbound.get(&rank).map(|o| &o.pipe)];
        pipes.into_iter().find_map(|pipe| pipe?.connection()?.cut_off())
    }

    /// Prepares to sleep, and returns the sockets to poll. Make progress once more before that.
    pub(super) fn arm(&self) -> Vec<(Arc<Socket>, Interest)> {
        let reading = self.inbound.values().filter_map(|from| from.pipe.arm(Interest::Read));
        let blocked = self.outbound.values().filter(|to| to.has_frames());
        reading.chain(blocked.filter_map(|to| to.pipe.arm(Interest::Write))).collect()
    }

    /// Drops every pipe, and the requests in them.
    pub(super) fn close(&mut self) {
        (self.outbound, self.inbound) = Default::default();
        self.heaps.close();
    }
}

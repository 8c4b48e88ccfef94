//! Runs the algorithms over [`Connection`]s, on the caller's thread.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ringlet_call::{CollectiveArgs, Collectives, Exit, RankInfo, Span, SpanMut};
use ringlet_sys::event::{EventFd, Interest, poll};
use ringlet_work::{Deadline, Error, Monitor, Rank, Result, Spin, TICK};
use smallvec::SmallVec;

use crate::{Connection, Endpoint, Step, Task, Transport, Tuning};

/// Makes one group's connections, when they are first needed.
pub struct Dialer {
    /// The connection to a rank, once it is ready. The first call starts connecting, and both ends
    /// ask. Each connection is returned once.
    pub connect: Box<dyn FnMut(Rank) -> Option<Connection> + Send>,
    /// Rung when a connection has become ready.
    pub connected: Arc<EventFd>,
}

/// A group's connections, and the collectives over them.
///
/// As a [`Collectives`] it takes every rank of the group for a host.
pub struct Tcp {
    rank_info: RankInfo,
    spin: Spin,
    endpoint: Endpoint,
    dialer: RefCell<Dialer>,
    connections: RefCell<BTreeMap<Rank, Connection>>,
}

impl Tcp {
    /// It has no connection yet.
    pub fn new(rank_info: RankInfo, dialer: Dialer, tuning: Tuning, spin: Spin) -> Self {
        let (endpoint, connections) = (Endpoint::new(tuning), RefCell::default());
        Self { rank_info, spin, endpoint, dialer: dialer.into(), connections }
    }

    /// Like [`Collectives::run`] among `ranks` alone, where this rank has `position`. The root and
    /// the parts of `call` go by position too.
    pub fn run_among(
        &mut self,
        ranks: &[Rank],
        position: usize,
        call: &CollectiveArgs<'_>,
        monitor: &mut dyn Monitor,
    ) -> Result<(), Exit> {
        let (driver, size) = (Driver::new(self, Some(ranks)), ranks.len());
        driver.drive(self.endpoint.start(&driver, RankInfo { rank: position, size }, call), monitor)
    }

    /// Sends `sends[peer]` to each rank and fills `receives[peer]` from it. The ranks must have
    /// agreed on the lengths. Empty parts need no connection.
    pub fn swap(
        &mut self,
        sends: &[Span<'_>],
        receives: &[SpanMut<'_>],
        monitor: &mut dyn Monitor,
    ) -> Result<(), Exit> {
        let driver = Driver::new(self, None);
        driver.drive(self.endpoint.start_swap(&driver, self.rank_info, sends, receives), monitor)
    }
}

impl Collectives for Tcp {
    fn run(&mut self, call: &CollectiveArgs<'_>, monitor: &mut dyn Monitor) -> Result<(), Exit> {
        let driver = Driver::new(self, None);
        driver.drive(self.endpoint.start(&driver, self.rank_info, call), monitor)
    }
}

/// Steps one task, and waits between steps for what it could not move.
struct Driver<'a> {
    tcp: &'a Tcp,
    /// The task's hosts, if they are not all the ranks.
    ranks: Option<&'a [Rank]>,
    /// What the last step tried in vain.
    wants: RefCell<SmallVec<[(Rank, Interest); 8]>>,
    /// Whether the last step got anywhere.
    moved: Cell<bool>,
}

impl<'a> Driver<'a> {
    fn new(tcp: &'a Tcp, ranks: Option<&'a [Rank]>) -> Self {
        Self { tcp, ranks, wants: RefCell::default(), moved: Cell::new(false) }
    }

    fn drive(&self, mut task: Task<'_>, monitor: &mut dyn Monitor) -> Result<(), Exit> {
        let (mut spinner, mut tick) = (self.tcp.spin.start(), Deadline::after(TICK));
        let mut blocked = false;
        loop {
            self.wants.borrow_mut().clear();
            let step = task.step();
            if self.moved.take() || !matches!(step, Step::Stuck) {
                spinner.restart();
                if std::mem::take(&mut blocked) {
                    monitor.resumed();
                }
            }
            // Spinning on `poll` leaves the sockets' locks to the kernel, which needs them to deliver.
            match step {
                Step::Done(outcome) => return outcome,
                Step::Stuck if !spinner.until(|| self.wait(Duration::ZERO) == Ok(true)) => {
                    blocked = true;
                    self.wait(self.report(monitor)?)?;
                }
                // A long transfer that never has to wait must still hear of an abort.
                _ if !blocked && tick.expired() => {
                    monitor.blocked(&[])?;
                    monitor.resumed();
                    tick = Deadline::after(TICK);
                }
                _ => {}
            }
        }
    }

    /// Tells the monitor who is missing. Returns how long to sleep.
    fn report(&self, monitor: &mut dyn Monitor) -> Result<Duration> {
        let mut peers: SmallVec<[Rank; 8]> =
            self.wants.borrow().iter().map(|want| want.0).collect();
        peers.sort_unstable();
        peers.dedup();
        let max_sleep = monitor.blocked(&peers)?;
        let connections = self.tcp.connections.borrow();
        match peers.iter().find_map(|peer| Some((*peer, connections.get(peer)?.cut_off()?))) {
            Some((peer, how)) => Err(monitor.disconnected(peer, how)),
            None => Ok(max_sleep.min(TICK)),
        }
    }

    /// Whether something that the task wants became ready within `max_sleep`.
    fn wait(&self, max_sleep: Duration) -> Result<bool> {
        let (connections, dialer) = (self.tcp.connections.borrow(), self.tcp.dialer.borrow());
        let (wants, mut is_dialing) = (self.wants.borrow(), false);
        let sources = wants.iter().filter_map(|(peer, interest)| match connections.get(peer) {
            Some(connection) => Some((connection.socket(*interest)?.as_fd(), *interest)),
            None => {
                is_dialing = true;
                Some((dialer.connected.as_fd(), Interest::Read))
            }
        });
        let ready =
            poll(sources, max_sleep).map_err(|e| Error::system("wait for the network", e))?;
        if ready && is_dialing {
            // Before the next step looks, so that a connection that comes after it rings again.
            dialer.connected.drain();
        }
        Ok(ready)
    }

    /// Tries `transfer` on the connection to `host`, and notes the want if nothing moves.
    fn attempt(
        &self,
        host: usize,
        interest: Interest,
        transfer: impl FnOnce(&mut Connection) -> usize,
    ) -> usize {
        let peer = self.ranks.map_or(host, |ranks| ranks[host]);
        let moved = match self.tcp.connections.borrow_mut().entry(peer) {
            Entry::Occupied(open) => transfer(open.into_mut()),
            Entry::Vacant(entry) => (self.tcp.dialer.borrow_mut().connect)(peer)
                .map_or(0, |connection| transfer(entry.insert(connection))),
        };
        match moved {
            0 => self.wants.borrow_mut().push((peer, interest)),
            _ => self.moved.set(true),
        }
        moved
    }
}

impl Transport for Driver<'_> {
    fn send(&self, peer: usize, head: &[u8], body: Span<'_>) -> usize {
        self.attempt(peer, Interest::Write, |connection| connection.send(head, body))
    }

    fn receive(&self, peer: usize, into: SpanMut<'_>) -> usize {
        self.attempt(peer, Interest::Read, |connection| connection.receive(into))
    }
}

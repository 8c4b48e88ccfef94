//! Where a node keeps what concerns one group. Peers may write to it before this rank has made
//! the group, so a group state exists apart from it.

use std::collections::{BTreeSet, HashMap};
use std::net::TcpStream;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use ringlet_call::OpType;
use ringlet_work::fork::Guarded;
use ringlet_work::{CallSite, Error, Rank};

use super::directory::Peer;
use super::message::{Fault, Report, Stragglers};
use crate::agree::{AgreeMessage, Decision};
use crate::region::Region;

/// A peer's stream of point-to-point messages to this rank.
pub(crate) enum Incoming {
    Ring(Arc<Region>),
    Socket(Guarded<TcpStream>),
}

/// A wait that has gone on for long enough to be of interest to others.
#[derive(Clone)]
pub(crate) struct Stall {
    pub(crate) site: CallSite,
    /// The global ranks that it waits for.
    pub(crate) ranks: Vec<Rank>,
    pub(crate) since: Instant,
}

#[derive(Default)]
pub(crate) struct GroupData {
    /// Absent until this rank makes the group.
    pub(crate) members: Option<Arc<[Peer]>>,
    pub(crate) closed: bool,
    pub(crate) fault: Option<Fault>,
    /// Those who have asked to hear if this rank leaves or meets a fault.
    pub(super) subscribers: BTreeSet<Peer>,
    /// Those whom this rank has asked the same.
    pub(crate) subscriptions: BTreeSet<Peer>,
    /// Those who left, with the collectives that each had finished.
    pub(crate) left: HashMap<Peer, Option<u64>>,
    /// This rank's long waits, by the address of the waiter.
    pub(crate) stalls: HashMap<usize, Stall>,
    /// Each peer's latest report, with the number of the probe that it answers.
    pub(crate) reports: HashMap<Peer, (u64, Report)>,
    pub(crate) probes: u64,
    pub(crate) stragglers: Option<(Instant, Stragglers)>,

    pub(crate) slots: Option<Arc<Region>>,
    pub(crate) collective_streams: HashMap<Peer, Guarded<TcpStream>>,
    pub(crate) incoming: Vec<(Peer, Incoming)>,
    pub(crate) outgoing: Vec<(Peer, Guarded<TcpStream>)>,
    /// Called when a stream or a connection arrives, to wake a thread that sleeps in `poll`.
    pub(crate) on_arrival: Vec<Box<dyn Fn() + Send>>,

    pub(crate) agree_messages: Vec<(Peer, AgreeMessage)>,
    pub(crate) decision: Option<Decision>,
}

#[derive(Default)]
pub(crate) struct GroupState {
    data: Mutex<GroupData>,
    changed: Condvar,
    /// Whether there is a fault, for the hot path to read without the lock.
    broken: AtomicBool,
    closed_with: OnceLock<Fault>,
    /// Counts arrivals of streams and connections, likewise.
    arrivals: AtomicU64,
    entered: AtomicU64,
    finished: AtomicU64,
    last_op_type: AtomicU8,
}

impl GroupState {
    pub(crate) fn data(&self) -> MutexGuard<'_, GroupData> {
        self.data.lock()
    }

    /// Changes the data and wakes whoever waits for them.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut GroupData) -> T) -> T {
        let result = change(&mut self.data());
        self.changed.notify_all();
        result
    }

    /// Files a stream or a connection.
    pub(super) fn receive(&self, file: impl FnOnce(&mut GroupData)) {
        self.update(|data| {
            if !data.closed {
                file(data);
                self.arrivals.fetch_add(1, Release);
                data.on_arrival.iter().for_each(|wake| wake());
            }
        });
    }

    /// Waits up to `max_sleep` for `find` to find something.
    pub(crate) fn find<T>(
        &self,
        max_sleep: Duration,
        mut find: impl FnMut(&mut GroupData) -> Option<T>,
    ) -> Option<T> {
        let until = Instant::now() + max_sleep;
        let mut data = self.data();
        loop {
            let found = find(&mut data);
            if found.is_some() || self.changed.wait_until(&mut data, until).timed_out() {
                return found;
            }
        }
    }

    /// Records `fault` unless there is one already, and tells which.
    pub(crate) fn break_with(&self, fault: &Fault) -> bool {
        self.update(|data| {
            let first = data.fault.is_none();
            data.fault.get_or_insert_with(|| fault.clone());
            self.broken.store(true, Release);
            first
        })
    }

    /// Ends this rank's calls with `error`. It is no fault: to its peers the rank has simply left.
    pub(crate) fn shut(&self, error: Error) {
        self.closed_with.get_or_init(|| Fault { error, finished: 0 });
        self.broken.store(true, Release);
        self.changed.notify_all();
    }

    pub(crate) fn is_shut(&self) -> bool {
        self.closed_with.get().is_some()
    }

    /// What ends this rank's calls, if anything does.
    #[inline]
    pub(crate) fn fault(&self) -> Option<Fault> {
        if !self.broken.load(Acquire) {
            return None;
        }
        self.data().fault.as_ref().or(self.closed_with.get()).cloned()
    }

    pub(crate) fn arrivals(&self) -> u64 {
        self.arrivals.load(Acquire)
    }

    /// Only the thread that holds the group's engine calls this and `finish`.
    pub(crate) fn enter(&self, op_type: OpType, seq: u64) {
        self.last_op_type.store(op_type as u8, Relaxed);
        self.entered.store(seq, Relaxed);
    }

    pub(crate) fn finish(&self, seq: u64) {
        self.finished.store(seq, Relaxed);
    }

    pub(crate) fn entered(&self) -> u64 {
        self.entered.load(Relaxed)
    }

    /// Like `finished`, but `None` if this rank never made the group.
    pub(super) fn progress(&self) -> Option<u64> {
        self.data().members.is_some().then(|| self.finished())
    }

    pub(crate) fn finished(&self) -> u64 {
        self.finished.load(Relaxed)
    }

    /// What this rank last did in the group, in words.
    pub(super) fn last_call(&self) -> String {
        let op_type = OpType::ALL[usize::from(self.last_op_type.load(Relaxed))];
        match self.entered() {
            _ if self.data().members.is_none() => "has not made this group".into(),
            0 => "has made no collective call in this group".into(),
            seq if seq == self.finished() => format!("last finished {op_type} #{seq}"),
            seq => format!("is in {op_type} #{seq}"),
        }
    }
}

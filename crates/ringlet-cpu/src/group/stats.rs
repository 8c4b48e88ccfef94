//! What a group has done and is doing, kept at the cost of a few stores a call.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ringlet_call::{Call, DType, OpType};
use ringlet_work::{Error, Rank};

use super::queue::Queue;
use crate::membership::Membership;
use crate::p2p::P2p;

const REMEMBERED: usize = 8;

/// One call.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Its number among the group's collectives; absent for a message.
    pub seq: Option<u64>,
    /// What it does.
    pub op_type: OpType,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of its message.
    pub bytes: usize,
    /// Its root or peer, as a rank of the group.
    pub peer: Option<Rank>,
}

impl Record {
    pub(crate) fn of(call: &Call, seq: Option<u64>) -> Self {
        Self {
            seq,
            op_type: call.op_type(),
            dtype: call.dtype(),
            bytes: call.bytes(),
            peer: call.peer(),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Stats {
    running: Option<Record>,
    /// The last calls that succeeded, as a ring.
    recent: [Option<Record>; REMEMBERED],
    ended: usize,
    /// Calls and bytes, by operation.
    totals: [(u64, u64); OpType::ALL.len()],
}

impl Stats {
    /// A call that begins while another is running follows it in a batch, so that one succeeded.
    pub(super) fn begin(&mut self, record: Record) {
        self.end(true);
        self.running = Some(record);
    }

    pub(super) fn end(&mut self, succeeded: bool) {
        if let Some(record) = self.running.take().filter(|_| succeeded) {
            self.add(record);
        }
    }

    pub(crate) fn add(&mut self, record: Record) {
        self.recent[self.ended % REMEMBERED] = Some(record);
        self.ended += 1;
        let (calls, bytes) = &mut self.totals[record.op_type as usize];
        (*calls, *bytes) = (*calls + 1, *bytes + record.bytes as u64);
    }

    fn oldest_first(&self) -> impl Iterator<Item = Record> {
        (self.ended..self.ended + REMEMBERED).filter_map(|index| self.recent[index % REMEMBERED])
    }
}

/// A wait that is going on.
#[derive(Clone, Debug)]
pub struct Wait {
    /// The global ranks that it waits for.
    pub ranks: Vec<Rank>,
    /// How long it has waited.
    pub duration: Duration,
}

/// A snapshot of one rank's view of a group.
#[derive(Clone, Debug)]
pub struct Status {
    /// For each rank of the group: `self`, `shm` or `tcp`, and the time spent waiting for it.
    pub peers: Vec<(&'static str, Duration)>,
    /// The calls that have not ended.
    pub pending: Vec<Record>,
    /// The last collectives that succeeded, oldest first, and then the last messages.
    pub recent: Vec<Record>,
    /// Calls and bytes, for each operation that has been used.
    pub totals: Vec<(OpType, u64, u64)>,
    /// The waits that are going on.
    pub waits: Vec<Wait>,
    /// The first cause, if the group is broken.
    pub error: Option<Error>,
}

impl Status {
    pub(super) fn of(group: &Membership, queue: &Queue, p2p: &P2p) -> Self {
        let ((collectives, queued), (messages, posted)) = (queue.snapshot(), p2p.snapshot());
        let peer = |rank: Rank| {
            let collectives = match group.shares_host_with(rank) {
                _ if rank == group.rank_info.rank => "self",
                true => "shm",
                false => "tcp",
            };
            (collectives, Duration::from_micros(group.waited_micros[rank].load(Relaxed)))
        };
        let total = |&op_type: &OpType| {
            let stats = if op_type.is_message() { &messages } else { &collectives };
            let (calls, bytes) = stats.totals[op_type as usize];
            (calls > 0).then_some((op_type, calls, bytes))
        };
        let waits = group
            .stalls()
            .into_iter()
            .map(|stall| Wait { ranks: stall.ranks, duration: stall.since.elapsed() });
        Self {
            peers: (0..group.rank_info.size).map(peer).collect(),
            pending: collectives.running.into_iter().chain(queued).chain(posted).collect(),
            recent: collectives.oldest_first().chain(messages.oldest_first()).collect(),
            totals: OpType::ALL.iter().filter_map(total).collect(),
            waits: waits.collect(),
            error: group.check().err(),
        }
    }
}

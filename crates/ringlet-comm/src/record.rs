//! The record of calls: what is pending, what has succeeded lately, and how much in all.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ringlet_call::{Call, DType, OpType};
use ringlet_work::Rank;
use smallvec::SmallVec;

use crate::work::Part;

const REMEMBERED: usize = 16;

/// One call.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Its number among its engine's collectives; absent for a message.
    pub seq: Option<u64>,
    /// What it does.
    pub op_type: OpType,
    /// The type of its elements.
    pub dtype: DType,
    /// The size of its message.
    pub bytes: usize,
    /// Its root or peer, as a rank of the group.
    pub peer: Option<Rank>,
    /// Its place among all the communicator's calls.
    index: u64,
}

/// A snapshot of one rank's view of a group.
#[derive(Default)]
pub struct Status {
    /// For each rank of the group: whether it shares this host, and the time spent waiting for it.
    pub peers: Vec<(bool, Duration)>,
    /// The calls that have not ended.
    pub pending: Vec<Record>,
    /// The last calls that succeeded, oldest first.
    pub recent: Vec<Record>,
    /// Calls and bytes, for each operation that has been used.
    pub totals: Vec<(OpType, u64, u64)>,
    /// The long waits that are going on: the global ranks that each is for, and its length.
    pub waits: Vec<(Vec<Rank>, Duration)>,
}

type Records = SmallVec<[Record; 1]>;

impl Record {
    #[inline]
    pub(crate) fn of(call: &Call) -> Self {
        let (op_type, dtype, bytes, peer) =
            (call.op_type(), call.dtype(), call.bytes(), call.peer());
        Self { seq: None, op_type, dtype, bytes, peer, index: 0 }
    }

    /// Like collectives that are made together count as one.
    #[inline]
    pub(crate) fn of_all(calls: &[Call]) -> Records {
        if let [call] = calls {
            return [Self::of(call)].into();
        }
        let kind = |call: &Call| (call.op_type(), call.dtype(), call.peer());
        let runs = calls.chunk_by(|a, b| kind(a) == kind(b) && !a.op_type().is_message());
        runs.map(|run| Self { bytes: run.iter().map(Call::bytes).sum(), ..Self::of(&run[0]) })
            .collect()
    }
}

/// The engines tell it nothing: it looks at the works that it holds, when it has to.
#[derive(Default)]
pub(crate) struct CallLog {
    issued: u64,
    /// The collective that runs on its caller's thread.
    running: Option<Record>,
    pending: Vec<(Record, Arc<Part>)>,
    /// The length at which `pending` is swept: twice what was left, so a call costs O(1).
    sweep_at: usize,
    recent: VecDeque<Record>,
    /// Calls and bytes, by operation.
    totals: [(u64, u64); OpType::ALL.len()],
}

impl CallLog {
    pub(crate) fn issued(&self) -> u64 {
        self.issued
    }

    /// Numbers `record`, which is then passed to [`finish`](Self::finish).
    #[inline]
    pub(crate) fn start(&mut self, record: &mut Record, seq: u64) {
        self.issued += 1;
        self.running = Some(Record { seq: Some(seq), index: self.issued, ..*record });
        (record.seq, record.index) = (Some(seq), self.issued);
    }

    #[inline]
    pub(crate) fn finish(&mut self, record: &Record, succeeded: bool) {
        // Another thread's may have started already.
        if self.running.as_ref().is_some_and(|running| running.index == record.index) {
            self.running = None;
        }
        if succeeded {
            self.count(*record);
        }
    }

    /// For a message that never had to be queued.
    #[inline]
    pub(crate) fn add_finished(&mut self, record: Record) {
        self.issued += 1;
        self.count(Record { index: self.issued, ..record });
    }

    pub(crate) fn add(&mut self, records: Records, part: &Arc<Part>) {
        if self.pending.len() >= self.sweep_at {
            self.sweep();
        }
        let mut numbers = part.seq().map(|first| first..).into_iter().flatten();
        for record in records {
            self.issued += 1;
            let seq = if record.op_type.is_message() { None } else { numbers.next() };
            self.pending.push((Record { seq, index: self.issued, ..record }, part.clone()));
        }
    }

    pub(crate) fn sweep(&mut self) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.retain(|(record, part)| {
            let outcome = part.outcome();
            if outcome == Some(Ok(())) {
                self.count(Record { peer: record.peer.or(part.source()), ..*record });
            }
            outcome.is_none()
        });
        (self.sweep_at, self.pending) = (2 * pending.len(), pending);
    }

    #[inline]
    fn count(&mut self, record: Record) {
        let (calls, bytes) = &mut self.totals[record.op_type as usize];
        (*calls, *bytes) = (*calls + 1, *bytes + record.bytes as u64);
        if self.recent.back().is_none_or(|last| last.index < record.index) {
            self.recent.push_back(record);
        } else {
            self.recent.insert(self.recent.partition_point(|r| r.index < record.index), record);
        }
        if self.recent.len() > REMEMBERED {
            self.recent.pop_front();
        }
    }

    pub(crate) fn snapshot(&mut self) -> Status {
        self.sweep();
        let queued = self.pending.iter().map(|(record, _)| record);
        let mut pending: Vec<_> = self.running.iter().chain(queued).copied().collect();
        pending.sort_by_key(|record| record.index);
        let used = OpType::ALL.iter().zip(self.totals).filter(|(_, (calls, _))| *calls > 0);
        let totals = used.map(|(&op_type, (calls, bytes))| (op_type, calls, bytes));
        let (recent, totals) = (self.recent.clone().into(), totals.collect());
        Status { pending, recent, totals, ..Status::default() }
    }
}

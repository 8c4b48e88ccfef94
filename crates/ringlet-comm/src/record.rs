//! The record of calls: what is pending, what has ended lately, and how much in all.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::{Call, DType, Device, OpType};
use ringlet_cpu::{CallReport, CallSource, RECORDED_CALLS};
use ringlet_work::{Calibration, Rank, Stamp};
use smallvec::SmallVec;

use crate::work::Part;

/// How many calls a [`Status`] shows.
const SHOWN: usize = 16;

/// One call.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    /// Its number among its engine's collectives; absent for a message.
    pub seq: Option<u64>,
    /// What it does.
    pub op_type: OpType,
    /// The type of its elements.
    pub dtype: DType,
    /// Its root or peer, as a rank of the group.
    pub peer: Option<Rank>,
    /// The bytes that it reads and writes.
    sizes: (usize, usize),
    tag: i64,
    is_cuda: bool,
    /// Its place among all the communicator's calls.
    index: u64,
    began: Stamp,
    /// With whether it succeeded.
    ended: Option<(Stamp, bool)>,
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
    pub(crate) fn of(call: &Call, began: Stamp) -> Self {
        Self {
            seq: None,
            op_type: call.op_type(),
            dtype: call.dtype(),
            peer: call.peer(),
            sizes: call.sizes(),
            tag: call.tag(),
            is_cuda: call.device() != Device::Cpu,
            index: 0,
            began,
            ended: None,
        }
    }

    /// Like collectives that are made together count as one for each type.
    #[inline]
    pub(crate) fn of_all(calls: &[Call]) -> Records {
        let now = Stamp::now();
        if let [call] = calls {
            return [Self::of(call, now)].into();
        }
        let kind = |call: &Call| (call.op_type(), call.op(), call.peer());
        let mut records = Records::new();
        for run in calls.chunk_by(|a, b| kind(a) == kind(b) && !a.op_type().is_message()) {
            let first = records.len();
            for new in run.iter().map(|call| Self::of(call, now)) {
                match records[first..].iter_mut().find(|record| record.dtype == new.dtype) {
                    Some(Self { sizes, .. }) => {
                        *sizes = (sizes.0 + new.sizes.0, sizes.1 + new.sizes.1)
                    }
                    None => records.push(new),
                }
            }
        }
        records
    }

    /// The size of its message.
    pub fn bytes(&self) -> usize {
        self.sizes.0.max(self.sizes.1)
    }

    /// As far as `part` has got with it.
    fn updated(&self, part: &Part) -> Self {
        let (started, ended) = part.history();
        let (peer, began) = (self.peer.or(part.source()), started.unwrap_or(self.began));
        // A receive of an array keeps its own claim, which may differ from the message.
        let (dtype, sizes) = match part.matched().filter(|_| self.op_type != OpType::Recv) {
            Some(message) => (message.dtype, (0, message.bytes)),
            None => (self.dtype, self.sizes),
        };
        Self { peer, began, ended, dtype, sizes, ..*self }
    }

    fn has_succeeded(&self) -> bool {
        self.ended.is_some_and(|(_, succeeded)| succeeded)
    }

    fn report(&self, calibration: &Calibration) -> CallReport {
        let &Self { seq, op_type, dtype, peer, sizes, tag, is_cuda, .. } = self;
        let (began, ended) = (calibration.time(self.began), self.ended);
        let (ended, has_failed) = ended.map(|(at, ok)| (calibration.time(at), !ok)).unzip();
        let has_failed = has_failed.unwrap_or(false);
        CallReport { seq, op_type, dtype, peer, sizes, tag, is_cuda, began, ended, has_failed }
    }
}

/// The last [`RECORDED_CALLS`] of one kind, in no order.
#[derive(Default)]
struct Ring {
    records: Vec<Record>,
    written: usize,
}

impl Ring {
    /// Returns how many came before it.
    #[inline]
    fn push(&mut self, record: Record) -> usize {
        match self.records.get_mut(self.written % RECORDED_CALLS) {
            Some(oldest) => *oldest = record,
            None => self.records.push(record),
        }
        self.written += 1;
        self.written - 1
    }
}

/// Collectives on the CPU, those on a GPU, and messages. Kept apart, all ranks have the same
/// collectives.
#[inline]
fn ring_of(op_type: OpType, is_cuda: bool) -> usize {
    if op_type.is_message() { 2 } else { usize::from(is_cuda) }
}

/// The engines tell it nothing: it looks at the works that it holds, when it has to.
#[derive(Default)]
pub(crate) struct CallLog {
    issued: u64,
    /// The call that is being put on a GPU, which may have to wait for a peer to connect.
    launching: Option<Record>,
    pending: Vec<(Record, Arc<Part>)>,
    /// The length at which `pending` is swept: twice what was left, so a call costs O(1).
    sweep_at: usize,
    /// With the collective that runs on its caller's thread.
    recent: [Ring; 3],
    last_end_on_gpu: Stamp,
    /// Calls and bytes, by operation.
    totals: [(u64, u64); OpType::ALL.len()],
}

impl CallLog {
    pub(crate) fn issued(&self) -> u64 {
        self.issued
    }

    /// Records a call that runs on its caller's thread, where it is to stay. Returns its place.
    #[inline]
    pub(crate) fn start(&mut self, call: &Call, seq: Option<u64>, began: Stamp) -> usize {
        self.issued += 1;
        let record = Record { seq, index: self.issued, ..Record::of(call, began) };
        self.recent[ring_of(call.op_type(), false)].push(record)
    }

    #[inline]
    pub(crate) fn finish(&mut self, call: &Call, place: usize, ended: (Stamp, bool)) {
        let ring = &mut self.recent[ring_of(call.op_type(), false)];
        if ring.written - place <= RECORDED_CALLS {
            ring.records[place % RECORDED_CALLS].ended = Some(ended);
        }
        if ended.1 {
            self.count(call.op_type(), call.bytes());
        }
    }

    pub(crate) fn set_launching(&mut self, record: Option<&Record>) {
        self.launching = record.map(|it| Record { is_cuda: true, index: self.issued + 1, ..*it });
    }

    pub(crate) fn add(&mut self, records: Records, part: &Arc<Part>) {
        if self.pending.len() >= self.sweep_at {
            self.sweep();
        }
        let mut numbers = part.seq().map(|first| first..).into_iter().flatten();
        for record in records {
            self.issued += 1;
            let seq = if record.op_type.is_message() { None } else { numbers.next() };
            let (index, is_cuda) = (self.issued, matches!(**part, Part::Cuda { .. }));
            self.pending.push((Record { seq, index, is_cuda, ..record }, part.clone()));
        }
    }

    pub(crate) fn sweep(&mut self) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.retain(|(record, part)| {
            let record = record.updated(part);
            record.ended.inspect(|_| self.keep(record)).is_none()
        });
        (self.sweep_at, self.pending) = (2 * pending.len(), pending);
    }

    fn keep(&mut self, record: Record) {
        if let (true, Some((ended, _))) = (record.is_cuda, record.ended) {
            self.last_end_on_gpu = self.last_end_on_gpu.max(ended);
        }
        if record.has_succeeded() {
            self.count(record.op_type, record.bytes());
        }
        self.recent[ring_of(record.op_type, record.is_cuda)].push(record);
    }

    #[inline]
    fn count(&mut self, op_type: OpType, bytes: usize) {
        let totals = &mut self.totals[op_type as usize];
        *totals = (totals.0 + 1, totals.1 + bytes as u64);
    }

    /// In no order. It changes nothing.
    fn records(&self, with_ended: bool) -> Vec<Record> {
        // The host runs ahead of a GPU, which begins a call no sooner than it ends the one before.
        let mut gpu_free = self.last_end_on_gpu;
        let queued = self.pending.iter().map(|(record, part)| {
            let mut record = record.updated(part);
            match record.ended.filter(|_| record.is_cuda) {
                Some((ended, _)) => gpu_free = gpu_free.max(ended),
                None if record.is_cuda => record.began = record.began.max(gpu_free),
                None => {}
            }
            record
        });
        let all = self.recent.iter().flat_map(|ring| &ring.records).copied().chain(queued);
        all.filter(|record| with_ended || record.ended.is_none()).collect()
    }

    pub(crate) fn snapshot(&mut self) -> Status {
        self.sweep();
        let mut records = self.records(true);
        records.sort_by_key(|record| record.index);
        let pending = records.iter().filter(|record| record.ended.is_none()).copied().collect();
        records.retain(Record::has_succeeded);
        let recent = records.split_off(records.len().saturating_sub(SHOWN));
        let used = OpType::ALL.iter().zip(self.totals).filter(|(_, (calls, _))| *calls > 0);
        let totals = used.map(|(&op_type, (calls, bytes))| (op_type, calls, bytes)).collect();
        Status { pending, recent, totals, ..Status::default() }
    }
}

/// A communicator's log, which its node reads when it is asked what this rank is doing.
#[derive(Default)]
pub(crate) struct SharedLog(Mutex<CallLog>);

impl SharedLog {
    #[inline]
    pub(crate) fn lock(&self) -> parking_lot::MutexGuard<'_, CallLog> {
        self.0.lock()
    }
}

impl CallSource for SharedLog {
    fn calls(&self, with_ended: bool) -> Vec<CallReport> {
        let log = self.lock();
        let mut records = log.records(with_ended);
        records.extend(log.launching);
        drop(log);
        records.sort_by_key(|record| record.index);
        let calibration = Calibration::now();
        records.iter().map(|record| record.report(&calibration)).collect()
    }
}

//! What a node knows of its own rank, beyond the protocol: its groups' calls, and its stack.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;
use std::{fs, io, thread};

use parking_lot::Mutex;
use ringlet_work::{CallSite, Deadline, Process, Rank, UNINTERRUPTED, Waiter, unix_nanos};

use super::Node;
use crate::control::protocol::report::{CallReport, Frame, Question, Report, Stack, Wait};
use crate::control::protocol::{GroupId, Peer};
use crate::control::status::{LONG_ON_GPU, RecordedGroup, flight_record};

/// A thread that runs Python gives the GIL up every 5 ms.
const GIL_TIME: Duration = Duration::from_millis(300);
const MOST_PENDING: usize = 16;
/// How long a rank that is about to raise waits for another thread to write its dump.
const DUMP_TIME: Duration = Duration::from_secs(15);

type ReadStack = fn(u64) -> Vec<Frame>;

static READ_STACK: OnceLock<ReadStack> = OnceLock::new();

/// `read` is given a rank's thread. It may wait for the GIL, and so gets a thread of its own.
pub fn read_stacks_with(read: ReadStack) {
    READ_STACK.get_or_init(|| read);
}

/// A group's record of calls.
pub trait CallSource: Send + Sync {
    /// Those that have not ended, and `with_ended` the last that have. In the order of their issue.
    fn calls(&self, with_ended: bool) -> Vec<CallReport>;
}

/// An open group.
#[derive(Clone)]
pub(crate) struct GroupEntry {
    pub(crate) id: GroupId,
    pub(crate) name: String,
    pub(crate) peers: Arc<[Peer]>,
    pub(crate) global_ranks: Arc<[Rank]>,
    pub(crate) rank: Rank,
    pub(crate) source: Option<Weak<dyn CallSource>>,
}

#[derive(Default)]
pub(crate) struct Reporter {
    /// Oldest first.
    groups: Mutex<Vec<GroupEntry>>,
    pub(crate) thread: AtomicU64,
    /// Who waits for the thread that waits for the GIL, if there is one.
    stack_readers: Arc<Mutex<Vec<mpsc::Sender<Vec<Frame>>>>>,
    /// How many reasons for a dump there had been when the last was written.
    dumped: Mutex<usize>,
}

/// A report whose stack may still be on its way.
pub(super) struct Draft {
    report: Report,
    stack: Option<(Receiver<Vec<Frame>>, Deadline)>,
}

impl GroupEntry {
    fn calls(&self, with_ended: bool) -> Option<Vec<CallReport>> {
        Some(self.source.as_ref()?.upgrade()?.calls(with_ended))
    }
}

impl Reporter {
    pub(crate) fn add(&self, group: GroupEntry) {
        self.groups.lock().push(group);
    }

    pub(crate) fn set_source(&self, id: GroupId, source: Weak<dyn CallSource>) {
        if let Some(group) = self.groups.lock().iter_mut().rfind(|group| group.id == id) {
            group.source = Some(source);
        }
    }

    pub(super) fn remove(&self, id: GroupId) {
        self.groups.lock().retain(|group| group.id != id);
    }

    fn ask_for_stack(&self) -> Option<Receiver<Vec<Frame>>> {
        let (read, thread) = (*READ_STACK.get()?, self.thread.load(Relaxed));
        let ((sender, receiver), readers) = (mpsc::channel(), self.stack_readers.clone());
        let mut waiting = self.stack_readers.lock();
        waiting.push(sender);
        if waiting.len() == 1 {
            let answer = move || {
                let frames = read(thread);
                readers.lock().drain(..).for_each(|reader| drop(reader.send(frames.clone())));
            };
            let started = thread::Builder::new().name("ringlet-stack".into()).spawn(answer);
            started.inspect_err(|_| waiting.clear()).ok()?;
        }
        // While the GIL is held for hours, the list must not grow with each question.
        if waiting.len() > 256 {
            waiting.remove(0);
        }
        Some(receiver)
    }
}

impl Node {
    /// The members of this rank's groups, each under its rank in the newest that has it.
    pub(super) fn names(&self) -> BTreeMap<Peer, (Rank, Process)> {
        let groups = self.reporter.groups.lock();
        let members = groups.iter().flat_map(|it| it.peers.iter().zip(it.global_ranks.iter()));
        let ranks = BTreeMap::from_iter(members);
        let process = |peer: Peer| self.directory.entries[peer].process.clone();
        ranks.into_iter().map(|(&peer, &rank)| (peer, (rank, process(peer)))).collect()
    }

    /// `offset` turns this host's time into the survey's.
    pub(super) fn draft_report(&self, question: Question, offset: i64) -> Draft {
        let stack = question.stack.then(|| self.reporter.ask_for_stack()).flatten();
        let (mut report, groups) =
            (self.with(|it| it.report()), self.reporter.groups.lock().clone());
        let calls = |group: &GroupEntry| group.calls(question.ended_calls > 0).unwrap_or_default();
        let all = Vec::from_iter(groups.iter().map(calls));
        let mut ends = Vec::from_iter(all.iter().flatten().filter_map(|call| call.ended));
        ends.sort_unstable_by(|a, b| b.cmp(a));
        let (too_old, now) = (ends.get(question.ended_calls).copied(), unix_nanos());
        for (group, mut calls) in groups.iter().zip(all) {
            let mut pending = 0;
            calls.retain(|call| {
                pending += usize::from(call.ended.is_none());
                call.ended.map_or(pending <= MOST_PENDING, |ended| Some(ended) > too_old)
            });
            for call in &mut calls {
                call.peer = call.peer.and_then(|rank| group.peers.get(rank).copied());
            }
            report.waits.extend(wait_of_gpu(group, &calls, &report.waits, now));
            for call in &mut calls {
                call.began = call.began.saturating_add(offset);
                call.ended = call.ended.map(|ended| ended.saturating_add(offset));
            }
            report
                .groups
                .iter_mut()
                .filter(|it| it.id == group.id)
                .for_each(|it| it.calls.append(&mut calls));
        }
        report.time = now.saturating_add(offset);
        Draft { report, stack: stack.map(|receiver| (receiver, Deadline::after(GIL_TIME))) }
    }

    /// Whether there is a new reason for a dump, if torch's variables ask for dumps.
    pub(super) fn owes_dump(&self) -> bool {
        let is_new = |dumped: &usize| self.with(|protocol| protocol.reasons_to_dump()) > *dumped;
        self.dump_prefix.is_some() && self.reporter.dumped.try_lock().is_some_and(|it| is_new(&it))
    }

    /// Returns once the record is written, if that is owed.
    pub(crate) fn dump(&self) {
        let Some(prefix) = &self.dump_prefix else { return };
        let Some(mut dumped) = self.reporter.dumped.try_lock_for(DUMP_TIME) else { return };
        let reasons = self.with(|protocol| {
            protocol.ask_for_dumps();
            protocol.reasons_to_dump()
        });
        let groups = self.reporter.groups.lock().clone();
        let Some(newest) = groups.last().filter(|_| reasons > *dumped) else { return };
        *dumped = reasons;
        let rank = newest.global_ranks[newest.rank];
        let mut path = prefix.clone().into_os_string();
        path.push(rank.to_string());
        if let Err(error) = write_dump(path.as_ref(), rank, &groups) {
            log::warn!("could not write the record of calls to {path:?}: {error}");
        }
    }
}

impl Draft {
    pub(super) fn finish(mut self) -> Report {
        if let Some((frames, deadline)) = self.stack {
            let receive = |max_sleep| frames.recv_timeout(max_sleep).ok().map(Ok);
            let frames = Waiter::new(UNINTERRUPTED).block(deadline, receive).and_then(Result::ok);
            self.report.stack = frames.map_or(Stack::GilHeld, Stack::Frames);
        }
        self.report
    }
}

/// The host does not wait for a call on a GPU. But the ranks' comparison of a collective is a wait,
/// and so that is left to stand for it while a rank is missing.
fn wait_of_gpu(group: &GroupEntry, calls: &[CallReport], waits: &[Wait], now: i64) -> Option<Wait> {
    let call = calls.iter().find(|call| call.is_cuda && call.ended.is_none())?;
    let site =
        CallSite { group: group.name.clone(), call: call.op_type.to_string(), seq: call.seq };
    let others = group.peers.iter().copied().filter(|&peer| peer != group.peers[group.rank]);
    let partner = call.peer.filter(|_| call.seq.is_none());
    let waited = Duration::from_nanos(now.saturating_sub(call.began).max(0) as u64);
    let counts = call.seq.is_none() || waited >= LONG_ON_GPU;
    (counts && !waits.iter().any(|wait| wait.site.group == group.name)).then(|| Wait {
        group: group.id,
        site,
        seq: call.seq,
        members: Default::default(),
        awaited: others.filter(|&peer| partner.is_none_or(|it| it == peer)).collect(),
        waited,
        is_background: true,
        is_cuda: true,
    })
}

fn write_dump(path: &Path, rank: Rank, groups: &[GroupEntry]) -> io::Result<()> {
    let recorded = |group: &GroupEntry| {
        let (name, global_ranks) = (group.name.clone(), group.global_ranks.to_vec());
        let calls = group.calls(true)?;
        Some(RecordedGroup { name, global_ranks, rank: group.rank, calls })
    };
    let record = flight_record(&Vec::from_iter(groups.iter().filter_map(recorded)));
    let bytes = serde_pickle::to_vec(&record, Default::default()).map_err(io::Error::other)?;
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // A later reason has it written again, perhaps just as the launcher ends this rank.
    // `fr_trace` reads every file whose name has the dumps' prefix.
    let draft = path.with_file_name(format!(".{rank}.draft"));
    fs::write(&draft, bytes)?;
    fs::rename(draft, path)
}

//! One call on several threads.
//!
//! Steps: every part of the call is cut into as many shares as there are lanes. A lane has slots of
//!   its own, and runs the whole collective on its shares with the peers' lanes of its number. So
//!   threads never wait for each other within a rank, and no element's terms change their order.
//! Safe: threads take the lanes in order, so the first that has not ended runs on every rank, however
//!   few threads a rank is granted. Only the caller's thread reports to the monitor, for all.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::iter::once;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringlet_call::{CollectiveArgs, Span, Spans};
use ringlet_work::{Error, Monitor, Rank, Result, Spin};

use super::rounds::Stop;
use super::{LINE, Lane};
use crate::threads::Team;

/// How long a lane sleeps before it looks whether the call has failed.
const MAX_SLEEP: Duration = Duration::from_millis(10);

/// Which lane of how many.
#[derive(Clone, Copy)]
pub(super) struct Share {
    index: usize,
    count: usize,
}

impl Share {
    /// The lane's bytes of a part of `len`. They may reach beyond it.
    pub(super) fn of(self, len: usize) -> Range<usize> {
        let width = len.div_ceil(self.count).next_multiple_of(LINE);
        self.index * width..(self.index + 1) * width
    }

    fn of_all<'a, const MUT: bool>(self, parts: &[Span<'a, MUT>]) -> Spans<'a, MUT> {
        parts
            .iter()
            .map(|part| part.window(self.of(part.len()).start, self.of(part.len()).len()))
            .collect()
    }
}

pub(super) type Body<'a> =
    dyn Fn(&mut Lane, &CollectiveArgs<'_>, Share, &mut dyn Monitor) -> Result<(), Stop> + Sync + 'a;

struct Shared<'a>(&'a CollectiveArgs<'a>);

// SAFETY: each thread uses only its lane's shares of the spans, and the caller's waits for all.
// Shares of different lanes are apart: outputs overlap neither each other nor an input, but for
// the very same span, which is cut alike. `Executor` copies the input of any other call first.
unsafe impl Sync for Shared<'_> {}

#[derive(Default)]
struct Progress {
    /// The peers that each sleeping lane waits for.
    awaited: BTreeMap<usize, Vec<Rank>>,
    /// How often a lane has moved again.
    resumptions: u64,
    /// An exit, which ends all lanes, or else a restart.
    stop: Option<Stop>,
}

#[derive(Default)]
struct Board {
    progress: Mutex<Progress>,
    ended: AtomicUsize,
    changed: Condvar,
}

impl Board {
    fn has_failed(&self) -> bool {
        matches!(self.progress.lock().stop, Some(Stop::Exit(_)))
    }

    fn stop(&self, stop: Stop) {
        let first = &mut self.progress.lock().stop;
        if !matches!(first, Some(Stop::Exit(_))) {
            *first = Some(stop);
        }
    }

    /// Waits for `count` lanes, and reports on their behalf.
    fn watch(&self, count: usize, monitor: &mut dyn Monitor) -> Result<()> {
        let is_over = || self.ended.load(Relaxed) == count;
        let mut spinner = Spin::Dedicated.start();
        while !is_over() && spinner.once_more() {}
        let mut resumptions = 0;
        while !is_over() {
            let progress = self.progress.lock();
            let mut awaited: Vec<_> = progress.awaited.values().flatten().copied().collect();
            let has_moved =
                std::mem::replace(&mut resumptions, progress.resumptions) != resumptions;
            drop(progress);
            if has_moved || awaited.is_empty() {
                monitor.resumed();
            }
            awaited.sort_unstable();
            awaited.dedup();
            let max_sleep = monitor.blocked(&awaited)?.min(MAX_SLEEP);
            self.changed.wait_while_for(&mut self.progress.lock(), |_| !is_over(), max_sleep);
        }
        monitor.resumed();
        Ok(())
    }
}

/// The monitor of one lane. On the caller's thread it passes reports on to the call's.
struct LaneMonitor<'a, 'm> {
    board: &'a Board,
    index: usize,
    of_call: Option<&'a mut (dyn Monitor + 'm)>,
}

impl Monitor for LaneMonitor<'_, '_> {
    fn blocked(&mut self, peers: &[Rank]) -> Result<Duration> {
        if self.board.has_failed() {
            return Err(Error::bug());
        }
        self.board.progress.lock().awaited.insert(self.index, peers.to_vec());
        self.of_call.as_mut().map_or(Ok(MAX_SLEEP), |monitor| monitor.blocked(peers))
    }

    fn resumed(&mut self) {
        self.of_call.iter_mut().for_each(|monitor| monitor.resumed());
        let mut progress = self.board.progress.lock();
        progress.awaited.remove(&self.index);
        progress.resumptions += 1;
    }
}

/// Runs `body` for each lane, on its shares of `call`.
pub(super) fn run(
    team: Team,
    first: &mut Lane,
    others: &mut [Lane],
    call: &CollectiveArgs<'_>,
    monitor: &mut dyn Monitor,
    body: &Body<'_>,
) -> Result<(), Stop> {
    let count = 1 + others.len();
    if count == 1 {
        return body(first, call, Share { index: 0, count }, monitor);
    }
    let (call, board) = (&Shared(call), &Board::default());
    let waiting = Mutex::new(once(first).chain(others).enumerate());
    let next = || waiting.lock().next();
    let work = |mut of_call: Option<&mut (dyn Monitor + '_)>| {
        while let Some((index, lane)) = next() {
            let (Shared(call), share) = (call, Share { index, count });
            let (inputs, outputs) = (&share.of_all(call.inputs), &share.of_all(call.outputs));
            let monitor = &mut LaneMonitor { board, index, of_call: of_call.as_deref_mut() };
            let run = || body(lane, &CollectiveArgs { inputs, outputs, ..**call }, share, monitor);
            if let Err(stop) =
                catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(Error::bug().into()))
            {
                board.stop(stop);
            }
            // Under the lock, so that `watch` cannot sleep through it.
            let _progress = board.progress.lock();
            board.ended.fetch_add(1, Relaxed);
            board.changed.notify_all();
        }
    };
    let own = &mut || {
        work(Some(&mut *monitor));
        let watched = catch_unwind(AssertUnwindSafe(|| board.watch(count, monitor)));
        if let Err(error) = watched.unwrap_or_else(|_| Err(Error::bug())) {
            board.stop(error.into());
        }
    };
    team.run(count - 1, own, &|| work(None));
    board.progress.lock().stop.take().map_or(Ok(()), Err)
}

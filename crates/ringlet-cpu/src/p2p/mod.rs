//! Point-to-point messages. They have pipes of their own, made at first use, and move whatever
//! collective is waiting.
//!
//! A small message is sent at once, up to a window of bytes that the receiver has not asked for.
//! A large one is only offered, and waits at the sender, so it neither fills the receiver's memory
//! nor blocks other tags. A thread that waits moves messages itself, while they move, for a tick
//! at most; at all other times the group's progress thread does.

mod connections;
mod direct;
mod frame;
mod inbound;
mod match_queue;
mod matcher;
mod outbound;
mod pipe;
mod progress;
mod ring;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use ringlet_call::{Call, OpType};
use ringlet_work::{Deadline, Error, Monitor, Rank, Result, TICK, Work};

use self::frame::LARGEST_EAGER;
use self::matcher::Matcher;
use self::progress::Progress;
use crate::membership::{FailureDetector, Membership};
use crate::monitor::CallMonitor;
use crate::work_state::{WaitOptions, WorkState};

/// A send or a receive that has not ended.
struct Request {
    call: Box<Call>,
    work_state: Arc<WorkState>,
}

#[derive(Default)]
struct State {
    /// Made by the first message, and gone once the group is closed.
    matcher: Option<Matcher>,
    thread: Option<JoinHandle<()>>,
    progress_state: Progress,
    /// Counts the times that a caller made progress, which the progress thread then leaves to callers.
    caller_polls: u64,
    /// Counts the times that bytes moved.
    moves: usize,
    /// Watches the peers of what is pending.
    detector: FailureDetector,
}

pub(crate) struct P2p {
    pub(crate) group: Arc<Membership>,
    state: Mutex<State>,
    progress_needed: Condvar,
}

impl P2p {
    pub(crate) fn new(group: Arc<Membership>) -> Arc<Self> {
        Arc::new(Self { group, state: Mutex::default(), progress_needed: Condvar::new() })
    }

    pub(crate) fn post(
        self: &Arc<Self>,
        call: Box<Call>,
        work_state: Arc<WorkState>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        // Under the lock, so that nothing is posted behind `stop`.
        self.group.check()?;
        let matcher = match &mut state.matcher {
            Some(matcher) => matcher,
            empty => {
                empty.insert(Matcher::open(self.group.clone()).map_err(|e| self.group.fail(e))?)
            }
        };
        matcher.post(Request { call, work_state }).map_err(|error| self.fail(&mut state, error))?;
        self.progress(&mut state);
        state.caller_polls += 1;
        self.wake_progress_thread(&mut state, false)
    }

    /// Sends or receives a small message on this thread, with no allocation, if nothing else is
    /// pending and its peer is on this host and prompt. If not, it has done nothing.
    #[inline]
    pub(crate) fn run_now(self: &Arc<Self>, call: &mut Call) -> Option<Result<()>> {
        let peer = call.peer().filter(|&peer| self.group.shares_host_with(peer))?;
        let (mut spinner, mut has_drained) = (self.group.spin().start(), false);
        while call.bytes() <= LARGEST_EAGER {
            let mut state = self.state.lock();
            let matcher = state.matcher.as_mut().filter(|matcher| !matcher.is_busy())?;
            match matcher.transfer_now(call, peer) {
                Err(error) => return Some(Err(self.fail(&mut state, error))),
                Ok(Some(true)) => {
                    return Some(self.wake_progress_thread(&mut state, false));
                }
                // What stands in the way is usually credit that has not been read.
                Ok(Some(false)) if !std::mem::replace(&mut has_drained, true) => {
                    self.progress(&mut state);
                }
                Ok(Some(false)) => break,
                Ok(None) => {
                    drop(state);
                    spinner.once_more().then_some(())?;
                }
            }
        }
        None
    }

    /// Tells whether anything moved. An error ends every request and breaks the group.
    fn progress(&self, state: &mut State) -> bool {
        let Some(matcher) = &mut state.matcher else { return false };
        let outcome = catch_unwind(AssertUnwindSafe(|| matcher.progress()));
        let moved = outcome.unwrap_or_else(|_| Err(Error::bug())).unwrap_or_else(|error| {
            matcher.fail_all(&self.group.fail(error));
            false
        });
        state.moves += usize::from(moved);
        moved
    }

    /// Waits for a send to `peer` or a receive from it. Its timeout starts here. A probe with an
    /// `expiry` has no timeout, and ends then if not before.
    pub(crate) fn wait(
        self: &Arc<Self>,
        work: &Work,
        op_type: OpType,
        peer: Option<Rank>,
        options: WaitOptions<'_>,
        expiry: Option<Deadline>,
    ) -> Result<()> {
        let WaitOptions { timeout, interrupt } = options;
        let timeout = timeout.or(expiry.map(|_| Duration::MAX));
        let time_left = || expiry.map_or(Duration::MAX, |expiry| expiry.remaining());
        let mut monitor = CallMonitor::new(&self.group, op_type.name(), None, timeout, interrupt);
        let mut spinner = self.group.spin().start();
        let mut since = None;
        for turn in 1u64.. {
            let mut state = self.state.lock();
            state.caller_polls += 1;
            if self.progress(&mut state) {
                spinner = self.group.spin().start();
            }
            if let Some(outcome) = work.outcome() {
                return self.wake_progress_thread(&mut state, false).and(outcome);
            }
            drop(state);
            if time_left().is_zero() {
                return self.expire_probe(work);
            }
            // Traffic may keep things moving for ever, and this loop sees no signal or timeout:
            // leave a long wait to the progress thread. A short one never looks at the clock.
            let is_long = turn % 64 == 0 && since.get_or_insert_with(Instant::now).elapsed() > TICK;
            if is_long || turn > 4096 || !spinner.once_more() {
                break;
            }
        }
        self.wake_progress_thread(&mut self.state.lock(), true)?;

        let awaited = peer.map_or_else(|| self.group.others().collect(), |peer| vec![peer]);
        let awaited = if awaited.is_empty() { vec![self.group.rank_info.rank] } else { awaited };
        let mut flow = None;
        loop {
            match monitor.blocked(&awaited).map(|sleep| work.wait_for(sleep.min(time_left()))) {
                Ok(Some(outcome)) => return outcome,
                Ok(None) if time_left().is_zero() => return self.expire_probe(work),
                // The group's timeout counts time without progress, and the caller's own all time.
                Ok(None) if timeout.is_none() => {
                    let now = self.flow(work);
                    if std::mem::replace(&mut flow, now) != now {
                        monitor.resumed();
                    }
                }
                Ok(None) => {}
                // The caller's own timeout ends only this wait.
                Err(error @ Error::PeerTimeout { .. }) if timeout.is_some() => {
                    return work.outcome().unwrap_or(Err(error));
                }
                Err(error) => {
                    let error = self.group.fail(error);
                    self.fail_if_broken(&mut self.state.lock());
                    let interrupted = error == Error::Interrupted;
                    return work.outcome().filter(|_| !interrupted).unwrap_or(Err(error));
                }
            }
        }
    }

    /// A loop of short probes may never show one to the progress thread, and must see a lost peer.
    fn expire_probe(&self, work: &Work) -> Result<()> {
        let mut state = self.state.lock();
        self.watch_peers(&mut state);
        self.fail_if_broken(&mut state);
        state.matcher.iter_mut().for_each(|matcher| matcher.expire_probe(work));
        work.outcome().unwrap_or_else(|| Err(Error::bug()))
    }

    fn flow(&self, work: &Work) -> Option<usize> {
        self.state.lock().matcher.as_ref()?.connections.flow(work)
    }

    /// Breaks the group, and ends the requests before a caller can reuse their buffers.
    fn fail(&self, state: &mut State, error: Error) -> Error {
        let error = self.group.fail(error);
        self.fail_if_broken(state);
        error
    }

    /// In a broken group, lets what has arrived succeed and ends the rest.
    fn fail_if_broken(&self, state: &mut State) {
        if let Err(error) = self.group.check() {
            self.progress(state);
            state.matcher.iter_mut().for_each(|matcher| matcher.fail_all(&error));
        }
    }

    /// 0 once no send is pending; until then, a number that changes whenever bytes move.
    pub(crate) fn backlog(&self) -> usize {
        let state = self.state.lock();
        let sending = state.matcher.iter().any(|matcher| matcher.connections.is_sending());
        if sending { 1 + state.moves } else { 0 }
    }

    /// Ends the progress thread and frees the pipes. The group is shut.
    pub(crate) fn stop(&self) {
        let (matcher, thread) = {
            let mut state = self.state.lock();
            self.fail_if_broken(&mut state);
            self.progress_needed.notify_all();
            (state.matcher.take(), state.thread.take())
        };
        matcher.iter().for_each(|matcher| matcher.connections.doorbell.ring_own());
        let _ = thread.map(JoinHandle::join);
    }
}

//! Point-to-point messages. They have pipes of their own, made at first use, and move whatever
//! collective is waiting.
//!
//! A small message is sent at once, up to a window of bytes that the receiver has not asked for.
//! A large one is only offered, and waits at the sender, so it neither fills the receiver's memory
//! nor blocks other tags. A thread that waits moves messages itself, while they move, for a tick
//! at most; at all other times the group's courier does.

mod courier;
mod frame;
mod inbound;
mod lanes;
mod office;
mod outbound;
mod pipe;
mod ring;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use ringlet_call::{Call, OpType};
use ringlet_work::{Error, Monitor, Rank, Result, TICK, Work};

use self::courier::Courier;
use self::office::Office;
use crate::group::{Ledger, Patience, Pending, Record};
use crate::membership::Membership;
use crate::ticket::Ticket;
use crate::watcher::Watcher;

/// A send or a receive that has not ended.
struct Posting {
    call: Arc<Call>,
    ticket: Arc<Ticket>,
}

impl Posting {
    /// The other end. A receive from any rank has none until a message matches it.
    fn peer(&self) -> Option<Rank> {
        self.call.peer().or(self.ticket.source.get().copied())
    }
}

#[derive(Default)]
struct State {
    /// Made by the first message, and gone once the group is closed.
    office: Option<Office>,
    thread: Option<JoinHandle<()>>,
    courier: Courier,
    /// Counts the times that a caller made progress, which the courier then leaves to callers.
    visits: u64,
    /// Counts the times that bytes moved.
    moves: usize,
}

pub(crate) struct Mail {
    pub(crate) group: Arc<Membership>,
    state: Mutex<State>,
    courier_needed: Condvar,
}

impl Mail {
    pub(crate) fn new(group: Arc<Membership>) -> Arc<Self> {
        Arc::new(Self { group, state: Mutex::default(), courier_needed: Condvar::new() })
    }

    pub(crate) fn post(self: &Arc<Self>, call: Arc<Call>) -> Result<Pending> {
        let ticket = Arc::new(Ticket::default());
        let pending =
            Pending::of_message(self.clone(), ticket.clone(), call.op_type(), call.peer());
        let mut state = self.state.lock();
        // Under the lock, so that nothing is posted behind `stop`.
        self.group.check()?;
        let office = match &mut state.office {
            Some(office) => office,
            empty => empty.insert(Office::open(self.group.clone())?),
        };
        office.post(Posting { call, ticket }).map_err(|error| self.group.fail(error))?;
        self.progress(&mut state);
        state.visits += 1;
        self.employ_courier(&mut state, false).map_err(|error| self.group.fail(error))?;
        Ok(pending)
    }

    /// Tells whether anything moved. An error ends every posting and breaks the group.
    fn progress(&self, state: &mut State) -> bool {
        let Some(office) = &mut state.office else { return false };
        let outcome = catch_unwind(AssertUnwindSafe(|| office.progress()));
        let moved = outcome.unwrap_or_else(|_| Err(Error::bug())).unwrap_or_else(|error| {
            office.fail_all(&self.group.fail(error));
            false
        });
        state.moves += usize::from(moved);
        moved
    }

    /// Waits for a send to `peer` or a receive from it. Its timeout starts here.
    pub(crate) fn wait(
        self: &Arc<Self>,
        work: &Work,
        op_type: OpType,
        peer: Option<Rank>,
        patience: Patience<'_>,
    ) -> Result<()> {
        let Patience { timeout, interrupt } = patience;
        let mut watcher = Watcher::new(&self.group, op_type.name(), None, timeout, interrupt);
        let mut spinner = self.group.spin().start();
        let mut since = None;
        for turn in 1u64.. {
            let mut state = self.state.lock();
            state.visits += 1;
            if self.progress(&mut state) {
                spinner = self.group.spin().start();
            }
            if let Some(outcome) = work.outcome() {
                return self.employ_courier(&mut state, false).and(outcome);
            }
            drop(state);
            // Traffic may keep things moving for ever, and this loop sees no signal or timeout:
            // leave a long wait to the courier. A short one never looks at the clock.
            let is_long = turn % 64 == 0 && since.get_or_insert_with(Instant::now).elapsed() > TICK;
            if is_long || turn > 4096 || !spinner.once_more() {
                break;
            }
        }
        self.employ_courier(&mut self.state.lock(), true)?;

        let awaited = peer.map_or_else(|| self.group.others().collect(), |peer| vec![peer]);
        let awaited = if awaited.is_empty() { vec![self.group.rank_info.rank] } else { awaited };
        let mut flow = None;
        loop {
            match watcher.blocked(&awaited).map(|max_sleep| work.wait_for(max_sleep)) {
                Ok(Some(outcome)) => return outcome,
                // The group's timeout counts time without progress, and the caller's own all time.
                Ok(None) if timeout.is_none() => {
                    let now = self.flow(work);
                    if std::mem::replace(&mut flow, now) != now {
                        watcher.resumed();
                    }
                }
                Ok(None) => {}
                // The caller's own timeout ends only this wait.
                Err(error @ Error::PeerTimeout { .. }) if timeout.is_some() => {
                    return work.outcome().unwrap_or(Err(error));
                }
                Err(error) => {
                    let error = self.group.fail(error);
                    self.settle(&mut self.state.lock());
                    let interrupted = error == Error::Interrupted;
                    return work.outcome().filter(|_| !interrupted).unwrap_or(Err(error));
                }
            }
        }
    }

    fn flow(&self, work: &Work) -> Option<usize> {
        self.state.lock().office.as_ref()?.lanes.flow(work)
    }

    /// In a broken group, lets what has arrived succeed and ends the rest.
    fn settle(&self, state: &mut State) {
        if let Err(error) = self.group.check() {
            self.progress(state);
            state.office.iter_mut().for_each(|office| office.fail_all(&error));
        }
    }

    /// 0 once no send is pending; until then, a number that changes whenever bytes move.
    pub(crate) fn backlog(&self) -> usize {
        let state = self.state.lock();
        let mut postings = state.office.iter().flat_map(Office::postings);
        let sending = postings.any(|posting| {
            posting.call.op_type() == OpType::Send
                && posting.peer() != Some(self.group.rank_info.rank)
        });
        if sending { 1 + state.moves } else { 0 }
    }

    /// A copy of the ledger, and the postings that have not ended.
    pub(crate) fn books(&self) -> (Ledger, Vec<Record>) {
        let Some(office) = &self.state.lock().office else { return Default::default() };
        let records = office.postings().map(|posting| Record::of(&posting.call, None));
        (office.ledger.clone(), records.collect())
    }

    /// Ends the courier and frees the pipes. The group is shut.
    pub(crate) fn stop(&self) {
        let (office, thread) = {
            let mut state = self.state.lock();
            self.settle(&mut state);
            self.courier_needed.notify_all();
            (state.office.take(), state.thread.take())
        };
        office.iter().for_each(|office| office.lanes.bell.ring_own());
        let _ = thread.map(JoinHandle::join);
    }
}

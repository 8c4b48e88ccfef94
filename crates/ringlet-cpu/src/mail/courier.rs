//! The thread that moves a group's messages while no caller does, and notices a peer that a
//! pending message has lost. It starts when a message is first left pending.
//!
//! Waking a thread costs more than a small message does. So while callers are active the courier
//! only glances in every millisecond, and a receive that is awaited at once never disturbs it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use ringlet_work::{Error, Rank, Result, TICK};
use rustix::event::{PollFd, PollFlags, poll};

use super::{Mail, State};
use crate::membership::Suspicion;

const GLANCE: Duration = Duration::from_millis(1);
/// Glances at an idle office before the courier sleeps for good.
const GLANCES: u32 = 50;
/// A stream that ends has a cause that the node finds within this time, unless both ends live.
const UNEXPLAINED: Duration = Duration::from_secs(3);

/// What the courier is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Courier {
    #[default]
    Asleep,
    Glancing,
    /// A caller is about to sleep, and counts on it.
    Summoned,
    Polling,
}

impl Mail {
    /// Makes sure that what is pending will move: within a glance, or `at_once`.
    pub(super) fn employ_courier(self: &Arc<Self>, state: &mut State, at_once: bool) -> Result<()> {
        let Some(office) = state.office.as_ref().filter(|office| office.is_busy()) else {
            return Ok(());
        };
        match state.courier {
            Courier::Polling => office.lanes.bell.ring_own(),
            Courier::Glancing if !at_once => return Ok(()),
            Courier::Summoned => return Ok(()),
            Courier::Asleep | Courier::Glancing => drop(self.courier_needed.notify_all()),
        }
        state.courier = if at_once { Courier::Summoned } else { Courier::Glancing };
        if state.thread.is_none() {
            let (mail, thread) =
                (self.clone(), std::thread::Builder::new().name("ringlet-courier".into()));
            let thread = thread.spawn(move || mail.carry());
            state.thread =
                Some(thread.map_err(|cause| Error::system("start a courier thread", cause))?);
        }
        Ok(())
    }

    fn carry(&self) {
        let mut state = self.state.lock();
        let (mut visits, mut idle) = (state.visits, 0);
        let (mut suspicion, mut last_check) = (Suspicion::default(), Instant::now());
        while let Some(office) = &state.office {
            let visited = std::mem::replace(&mut visits, state.visits) != visits;
            if !office.is_busy() || (visited && state.courier != Courier::Summoned) {
                idle = if visited { 0 } else { idle + 1 };
                self.rest(&mut state, idle < GLANCES);
            } else if self.progress(&mut state) {
                MutexGuard::bump(&mut state);
            } else {
                self.await_pipes(&mut state);
            }
            if last_check.elapsed() >= TICK {
                last_check = Instant::now();
                if let Err(error) = self.check_peers(&mut state, &mut suspicion) {
                    self.group.fail(error);
                }
            }
            self.settle(&mut state);
        }
    }

    fn rest(&self, state: &mut MutexGuard<'_, State>, briefly: bool) {
        if briefly {
            state.courier = Courier::Glancing;
            self.courier_needed.wait_for(state, GLANCE);
        } else {
            state.courier = Courier::Asleep;
            self.courier_needed.wait(state);
        }
    }

    /// Sleeps until a pipe can move, for at most a tick.
    fn await_pipes(&self, state: &mut MutexGuard<'_, State>) {
        state.office.iter().for_each(|office| drop(office.lanes.arm()));
        if self.progress(state) {
            return;
        }
        let Some(office) = &state.office else { return };
        let bell = office.lanes.bell.clone();
        let sockets = office.lanes.arm();
        state.courier = Courier::Polling;
        let mut polled: Vec<_> =
            sockets.iter().map(|(socket, flags)| PollFd::new(socket, *flags)).collect();
        polled.push(PollFd::new(&bell, PollFlags::IN));
        // However the sleep ends, the caller looks again.
        let _ = MutexGuard::unlocked(state, || poll(&mut polled, TICK.try_into().ok().as_ref()));
        bell.silence();
    }

    /// A receive from any rank needs only one that is alive.
    fn check_peers(&self, state: &mut State, suspicion: &mut Suspicion) -> Result<()> {
        self.progress(state);
        let (group, Some(office)) = (&*self.group, &state.office) else { return Ok(()) };
        // What a peer sent before it ended may still be on its way, with the stream's end behind.
        let is_draining = |rank| {
            office.lanes.is_draining(rank)
                && group.node.fate(group.peers[rank]).is_none_or(|f| f.certain)
        };
        for posting in office.postings() {
            let (call, peer) = (posting.call.op_type().name(), posting.peer());
            let alive =
                || group.others().find(|&r| group.fate(r, None).is_none() || is_draining(r));
            match peer.or_else(alive) {
                Some(rank) if is_draining(rank) => group.watch(&[rank]),
                Some(rank) => suspicion.check(group, &[rank], call, None)?,
                None => suspicion.check(group, &group.others().collect::<Vec<_>>(), call, None)?,
            }
            let is_cut_off = |&rank: &Rank| {
                let disconnected = office
                    .lanes
                    .disconnected(rank)
                    .is_some_and(|when| when.elapsed() >= UNEXPLAINED);
                disconnected && group.fate(rank, None).is_none()
            };
            if let Some(rank) = peer.filter(is_cut_off) {
                let how = "the connection to it was reset, perhaps by a firewall".into();
                let (site, ranks) = (group.site(call, None).into(), group.labels(&[rank]));
                return Err(Error::PeerLost { site, ranks, how });
            }
        }
        Ok(())
    }
}

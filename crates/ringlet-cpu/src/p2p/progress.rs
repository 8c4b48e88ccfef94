//! The thread that moves a group's messages while no caller does, and notices a peer that a
//! pending message has lost. It starts when a message is first left pending.
//!
//! Waking a thread costs more than a small message does. So while callers are active this thread
//! only polls once a millisecond, and a receive that is awaited at once never disturbs it.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use ringlet_sys::event::{Interest, poll};
use ringlet_work::{Error, Result, TICK};

use super::{P2p, State};

const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How often an idle matcher is polled before the progress thread sleeps for good.
const IDLE_POLLS: u32 = 50;

/// What the progress thread is doing.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Progress {
    #[default]
    Asleep,
    Periodic,
    /// A caller is about to sleep, and counts on it.
    Woken,
    Polling,
}

impl P2p {
    /// Makes sure that what is pending will move: within a poll, or `at_once`.
    pub(super) fn wake_progress_thread(
        self: &Arc<Self>,
        state: &mut State,
        at_once: bool,
    ) -> Result<()> {
        let Some(matcher) = state.matcher.as_ref().filter(|matcher| matcher.is_busy()) else {
            return Ok(());
        };
        match state.progress_state {
            Progress::Polling => matcher.connections.doorbell.ring_own(),
            Progress::Periodic if !at_once => return Ok(()),
            Progress::Woken => return Ok(()),
            Progress::Asleep | Progress::Periodic => drop(self.progress_needed.notify_all()),
        }
        state.progress_state = if at_once { Progress::Woken } else { Progress::Periodic };
        if state.thread.is_none() {
            let (p2p, thread) =
                (self.clone(), std::thread::Builder::new().name("ringlet-progress".into()));
            let thread = thread.spawn(move || p2p.progress_loop());
            let fail = |cause| self.fail(state, Error::system("start a progress thread", cause));
            state.thread = Some(thread.map_err(fail)?);
        }
        Ok(())
    }

    fn progress_loop(&self) {
        let mut state = self.state.lock();
        let (mut caller_polls, mut idle) = (state.caller_polls, 0);
        let mut last_check = Instant::now();
        while let Some(matcher) = &state.matcher {
            let polled = std::mem::replace(&mut caller_polls, state.caller_polls) != caller_polls;
            if !matcher.is_busy() || (polled && state.progress_state != Progress::Woken) {
                idle = if polled { 0 } else { idle + 1 };
                self.idle_wait(&mut state, idle < IDLE_POLLS);
            } else if self.progress(&mut state) {
                MutexGuard::bump(&mut state);
            } else {
                self.await_pipes(&mut state);
            }
            if last_check.elapsed() >= TICK {
                last_check = Instant::now();
                self.watch_peers(&mut state);
            }
            self.fail_if_broken(&mut state);
        }
    }

    /// Breaks the group if something pending has lost its peer.
    pub(super) fn watch_peers(&self, state: &mut State) {
        if let Err(error) = self.check_peers(state) {
            self.fail(state, error);
        }
    }

    fn idle_wait(&self, state: &mut MutexGuard<'_, State>, briefly: bool) {
        if briefly {
            state.progress_state = Progress::Periodic;
            self.progress_needed.wait_for(state, POLL_INTERVAL);
        } else {
            state.progress_state = Progress::Asleep;
            self.progress_needed.wait(state);
        }
    }

    /// Sleeps until a pipe can move, for at most a tick.
    fn await_pipes(&self, state: &mut MutexGuard<'_, State>) {
        state.matcher.iter().for_each(|matcher| drop(matcher.connections.arm()));
        if self.progress(state) {
            return;
        }
        let Some(matcher) = &state.matcher else { return };
        let doorbell = matcher.connections.doorbell.clone();
        let sockets = matcher.connections.arm();
        state.progress_state = Progress::Polling;
        let polled = sockets.iter().map(|(socket, interest)| (socket.as_fd(), *interest));
        let polled = polled.chain([(doorbell.as_fd(), Interest::Read)]);
        // However the sleep ends, the caller looks again.
        let _ = MutexGuard::unlocked(state, || poll(polled, TICK));
        doorbell.drain();
    }

    /// A receive from any rank needs only one that is alive.
    fn check_peers(&self, state: &mut State) -> Result<()> {
        self.progress(state);
        let detector = &mut state.detector;
        let (group, Some(matcher)) = (&*self.group, &state.matcher) else { return Ok(()) };
        // What a peer sent before it ended may still be on its way, with the stream's end behind.
        let is_draining = |rank| {
            matcher.connections.is_draining(rank)
                && group.node.loss(group.peers[rank]).is_none_or(|f| f.certain)
        };
        for (op_type, peer) in matcher.awaited() {
            let call = op_type.name();
            let alive =
                || group.others().find(|&r| group.loss(r, None).is_none() || is_draining(r));
            match peer.or_else(alive) {
                Some(rank) if is_draining(rank) => group.subscribe(&[rank]),
                Some(rank) => detector.check(group, &[rank], call, None)?,
                None => detector.check(group, &group.others().collect::<Vec<_>>(), call, None)?,
            }
            if let Some(rank) = peer
                && let Some(how) = matcher.connections.cut_off(rank)
                && group.loss(rank, None).is_none()
            {
                let (site, ranks) = (group.site(call, None).into(), group.named(&[rank]));
                return Err(Error::PeerLost { site, ranks, how: how.into() });
            }
        }
        Ok(())
    }
}

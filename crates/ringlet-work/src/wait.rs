//! The one wait loop, and how a wait ends: by its deadline, by its caller, or by a fault.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Rank, Result, clock};

/// The longest that a waiting thread sleeps before it looks for a reason to stop.
pub const TICK: Duration = Duration::from_millis(50);

/// Asked once a [`TICK`] during a wait; `true` ends it with [`crate::Error::Interrupted`].
pub type Interrupt<'a> = &'a dyn Fn() -> bool;

/// For threads that have no caller to answer to.
pub const UNINTERRUPTED: Interrupt<'static> = &|| false;

/// A moment after which a wait gives up, by the [`clock`]. The wait must look at it once a [`TICK`].
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    start: Duration,
    allowed: Duration,
}

impl Deadline {
    /// `allowed` from now. Any duration will do, however long.
    pub fn after(allowed: Duration) -> Self {
        Self { start: clock::now(), allowed }
    }

    /// The time since the wait began.
    pub fn elapsed(&self) -> Duration {
        clock::now().saturating_sub(self.start)
    }

    /// The whole time allowed.
    pub fn allowed(&self) -> Duration {
        self.allowed
    }

    /// The time left.
    pub fn remaining(&self) -> Duration {
        self.allowed.saturating_sub(self.elapsed())
    }

    /// Whether no time is left.
    pub fn expired(&self) -> bool {
        self.remaining().is_zero()
    }
}

/// The pauses between looks at something that can only be polled. Each is shortened at random by
/// up to half, so that many ranks do not all come back at once.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The first pause.
    pub first: Duration,
    /// Later ones are longer by this share of the time waited: 1 doubles them.
    pub growth: f32,
    /// The longest.
    pub longest: Duration,
}

impl Backoff {
    /// For what is cheap to look at: its end is seen at most an eighth, or 2 ms, late.
    pub const PROMPT: Self =
        Self { first: Duration::ZERO, growth: 0.125, longest: Duration::from_millis(2) };

    /// The pause once `waited` has passed.
    pub fn pause(&self, waited: Duration) -> Duration {
        let pause = (self.first + waited.mul_f32(self.growth)).min(self.longest);
        pause.mul_f32(1.0 - fastrand::f32() / 2.0)
    }
}

/// Waits on a caller's behalf, and asks its [`Interrupt`] once a [`TICK`], over however many
/// waits. Each returns `None` if its deadline came first.
#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    interrupt: Interrupt<'a>,
    tick: Deadline,
}

impl<'a> Waiter<'a> {
    /// The first tick starts now.
    pub fn new(interrupt: Interrupt<'a>) -> Self {
        Self { interrupt, tick: Deadline::after(TICK) }
    }

    /// Repeats `attempt`, which may sleep for as long as it is told, until it answers. The last
    /// comes after the deadline, since it may be this process that was held up.
    pub fn block<T>(
        &mut self,
        deadline: Deadline,
        mut attempt: impl FnMut(Duration) -> Option<Result<T>>,
    ) -> Option<Result<T>> {
        loop {
            let mut to_tick = self.tick.remaining();
            if to_tick.is_zero() {
                (self.tick, to_tick) = (Deadline::after(TICK), TICK);
                if (self.interrupt)() {
                    return Some(Err(Error::Interrupted));
                }
            }
            let left = deadline.remaining();
            match attempt(left.min(to_tick)) {
                None if left.is_zero() => {
                    return (self.interrupt)().then(|| Err(Error::Interrupted));
                }
                None => {}
                answer => return answer,
            }
        }
    }

    /// Asks `ready` until it answers, ever less often.
    pub fn poll<T>(
        &mut self,
        deadline: Deadline,
        backoff: Backoff,
        mut ready: impl FnMut() -> Option<Result<T>>,
    ) -> Option<Result<T>> {
        ready().or_else(|| {
            let (start, mut pause) =
                (Instant::now(), Deadline::after(backoff.pause(Duration::ZERO)));
            self.block(deadline, |max_sleep| {
                thread::sleep(pause.remaining().min(max_sleep));
                if !pause.expired() && !max_sleep.is_zero() {
                    return None;
                }
                let answer = ready();
                pause = Deadline::after(backoff.pause(start.elapsed()));
                answer
            })
        })
    }

    /// Runs `job`, which cannot be interrupted, on a thread of this `name`.
    /// If the wait ends first, the thread is left behind, and drops what it makes.
    pub fn offload<T: Send + 'static>(
        &mut self,
        deadline: Deadline,
        name: &str,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<Result<T>> {
        let (done, outcome) = mpsc::channel();
        let thread =
            match thread::Builder::new().name(name.into()).spawn(move || _ = done.send(job())) {
                Ok(thread) => thread,
                Err(cause) => {
                    return Some(Err(Error::system(format!("start the thread {name}"), cause)));
                }
            };
        let outcome = self.block(deadline, |max_sleep| match outcome.recv_timeout(max_sleep) {
            Err(RecvTimeoutError::Timeout) => None,
            outcome => Some(outcome.map_err(|_| Error::bug())),
        })?;
        Some(outcome.inspect(|_| drop(thread.join())))
    }
}

/// Decides for a transport whether it goes on waiting. Transports know nothing of timeouts,
/// signals or faults: they report to this when spinning has not been enough.
pub trait Monitor {
    /// The call cannot go on without `peers` (ranks in the group). Returns how long the
    /// transport may sleep before it reports again, or the error that ends the call.
    ///
    /// A transport looks for its data once more after each sleep and before it reports again,
    /// so that a call whose data has all arrived succeeds even if the sender is gone.
    fn blocked(&mut self, peers: &[Rank]) -> Result<Duration>;

    /// The call moves again, after one or more reports of [`Monitor::blocked`].
    fn resumed(&mut self);

    /// The error for a connection to `peer` that ended some seconds ago, as `how` says, while
    /// [`Monitor::blocked`] has found no fault to explain it.
    fn disconnected(&mut self, peer: Rank, how: &str) -> Error {
        Error::System(format!("lost the connection to the group's rank {peer}: {how}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEVER: Duration = Duration::MAX;
    const HOURLY: Backoff =
        Backoff { first: Duration::from_secs(3600), growth: 0.0, longest: NEVER };

    #[test]
    fn a_long_pause_is_cut_short_by_an_interrupt_or_by_a_last_look_at_the_deadline() {
        let interrupted = Waiter::new(&|| true).poll::<()>(Deadline::after(NEVER), HOURLY, || None);
        assert_eq!(interrupted, Some(Err(Error::Interrupted)));
        let mut answers = [None, Some(Ok(7))].into_iter();
        let mut waiter = Waiter::new(UNINTERRUPTED);
        assert_eq!(waiter.poll(Deadline::after(TICK), HOURLY, || answers.next()?), Some(Ok(7)));
        assert_eq!(waiter.poll::<()>(Deadline::after(TICK), HOURLY, || None), None);
    }

    #[test]
    fn waits_that_each_end_at_once_still_hear_of_an_interrupt() {
        let mut waiter = Waiter::new(&|| true);
        thread::sleep(TICK);
        let outcome = waiter.block(Deadline::after(NEVER), |_| Some(Ok(())));
        assert_eq!(outcome, Some(Err(Error::Interrupted)));
    }

    #[test]
    fn a_job_that_is_stuck_is_left_behind() {
        let (_release, held) = mpsc::channel::<()>();
        let (mut waiter, never) = (Waiter::new(UNINTERRUPTED), Deadline::after(NEVER));
        assert_eq!(waiter.offload(never, "test", || 7), Some(Ok(7)));
        let outcome = waiter.offload(Deadline::after(TICK), "test", move || held.recv());
        assert_eq!(outcome, None);
    }
}

//! Sleeping until something happens, and waking a sleeper. A sleep may end early, as on a signal.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::event::{self, EventfdFlags, PollFd, PollFlags};
use rustix::io::Errno;
use rustix::thread::futex;
use smallvec::SmallVec;

/// What a descriptor is awaited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Bytes, a caller or the end of the stream.
    Read,
    /// Room for bytes, or the end of an attempt to connect.
    Write,
}

/// Whether any of `sources` became ready, or failed, within `max_sleep`.
pub fn poll<'a>(
    sources: impl IntoIterator<Item = (BorrowedFd<'a>, Interest)>,
    max_sleep: Duration,
) -> io::Result<bool> {
    let sources = sources.into_iter().map(|(source, interest)| match interest {
        Interest::Read => PollFd::from_borrowed_fd(source, PollFlags::IN),
        Interest::Write => PollFd::from_borrowed_fd(source, PollFlags::OUT),
    });
    let mut sources: SmallVec<[_; 8]> = sources.collect();
    match event::poll(&mut sources, max_sleep.try_into().ok().as_ref()) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

/// Sleeps while `word`, which processes may share, is `seen`.
pub fn futex_wait(word: &AtomicU32, seen: u32, max_sleep: Duration) {
    let _ = futex::wait(word, futex::Flags::empty(), seen, max_sleep.try_into().ok().as_ref());
}

/// Wakes all that sleep on `word`.
pub fn futex_wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

/// Lets one thread end another's [`poll`]: it is readable from a ring until it is drained.
pub struct EventFd(OwnedFd);

impl EventFd {
    /// One that has not been rung.
    pub fn new() -> io::Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        crate::descriptors::open(|| Ok(event::eventfd(0, flags)?)).map(Self)
    }

    /// This fails only if the count is at its limit, and then it is readable already.
    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Forgets the rings so far.
    pub fn drain(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

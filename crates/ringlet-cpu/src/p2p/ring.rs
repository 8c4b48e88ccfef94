//! A one-way byte stream between two ranks of a host: a ring in shared memory.
//!
//! Safe: the writer alone moves `written` and the reader alone moves `read`, each after its copy,
//! so the bytes between them belong to the reader and the rest to the writer.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use crate::region::Region;

/// A power of two, so that the counters may wrap.
const CAPACITY: usize = 128 << 10;
/// Copies are this short, so that the other end can work on one while this does the next.
const STEP: usize = 16 << 10;
const DATA: usize = 512;

/// The size of a ring's region.
pub(super) const BYTES: usize = DATA + CAPACITY;

#[derive(Clone, Copy)]
pub(super) enum End {
    Writer,
    Reader,
}

/// One end of a ring.
pub(super) struct Ring {
    region: Arc<Region>,
    end: End,
    /// The bytes that have passed this end.
    position: u32,
    /// Whether this end has moved since it last looked for a sleeper.
    moved: bool,
}

impl Ring {
    pub(super) fn new(region: Arc<Region>, end: End) -> io::Result<Self> {
        if region.len() != BYTES {
            return Err(io::Error::other("a peer's ring has the wrong size"));
        }
        Ok(Self { region, end, position: 0, moved: false })
    }

    fn other_end(&self) -> End {
        match self.end {
            End::Writer => End::Reader,
            End::Reader => End::Writer,
        }
    }

    fn counter(&self, end: End) -> &AtomicU32 {
        self.region.word(256 * end as usize)
    }

    /// Set while an end sleeps, and wants its doorbell rung when the other moves.
    fn asleep(&self, end: End) -> &AtomicU32 {
        self.region.word(256 * end as usize + 128)
    }

    /// After this, look once more before sleeping.
    pub(super) fn arm(&self) {
        self.asleep(self.end).store(1, Relaxed);
        // SLEEP: with the fence in `must_wake_peer`, either we see it move or it sees the flag.
        fence(SeqCst);
    }

    pub(super) fn must_wake_peer(&mut self) -> bool {
        if !std::mem::take(&mut self.moved) {
            return false;
        }
        // SLEEP: see `arm`.
        fence(SeqCst);
        let asleep = self.asleep(self.other_end());
        asleep.load(Relaxed) != 0 && asleep.swap(0, Relaxed) != 0
    }

    /// Hands `copy` the next stretch that this end owns, of at most `wanted` bytes.
    fn advance(&mut self, wanted: usize, copy: impl FnOnce(*mut u8, usize)) -> io::Result<usize> {
        // MOVE: pairs with the Release below, at the other end.
        let other = self.counter(self.other_end()).load(Acquire);
        let owned = match self.end {
            End::Reader => other.wrapping_sub(self.position) as usize,
            End::Writer => CAPACITY.saturating_sub(self.position.wrapping_sub(other) as usize),
        };
        let offset = self.position as usize % CAPACITY;
        let len = wanted.min(owned).min(CAPACITY - offset).min(STEP);
        if len == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        copy(self.region.base().wrapping_add(DATA + offset), len);
        self.position = self.position.wrapping_add(len as u32);
        // MOVE: see above.
        self.counter(self.end).store(self.position, Release);
        self.moved = true;
        Ok(len)
    }
}

impl io::Write for Ring {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: `advance` keeps `len` within `bytes` and within the region, whose size `new`
        // checked, and the reader leaves that stretch alone until the counter moves.
        self.advance(bytes.len(), |to, len| unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), to, len)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl io::Read for Ring {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let to = bytes.as_mut_ptr();
        // SAFETY: as in `write`; the Acquire in `advance` shows the writer's bytes.
        self.advance(bytes.len(), |from, len| unsafe { ptr::copy_nonoverlapping(from, to, len) })
    }
}

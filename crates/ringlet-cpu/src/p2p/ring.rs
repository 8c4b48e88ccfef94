//! A one-way byte stream between two ranks of a host: a ring in shared memory.
//!
//! Each frame and each payload begins on a cache line, which some processors copy several times
//! as fast. So both ends skip to the next line when a call takes all that it was given.
//!
//! Safe: the writer alone moves `written` and the reader alone moves `read`, each after its copy,
//! so the bytes between them belong to the reader and the rest to the writer.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use ringlet_call::{Span, SpanMut};
use ringlet_kernels::prefetch;
use ringlet_sys::memory::Region;
use ringlet_work::{Error, Result};

use super::frame::FRAME;
use crate::remote::Owner;

/// A power of two, so that the counters may wrap.
const CAPACITY: usize = 128 << 10;
/// Copies are this short, so that the other end can work on one while this does the next.
const STEP: usize = 16 << 10;
const OWNER: usize = 192;
const DATA: usize = 512;
const _: () = assert!(OWNER + Owner::BYTES <= 256);

/// The size of a ring's region.
pub(super) const BYTES: usize = DATA + CAPACITY;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Writer,
    Reader,
}

/// One end of a ring.
pub(super) struct Ring {
    /// The writer's, which has the ring's memory.
    pub(super) owner: Owner,
    end: End,
    /// The bytes that have passed this end.
    position: u32,
    /// How far this end may go, when it last looked. Each look takes a line from the other's core.
    limit: u32,
    /// Whether this end has moved since it last looked for a sleeper.
    moved: bool,
}

impl Ring {
    pub(super) fn new(region: Arc<Region>, end: End) -> Result<Self> {
        if region.len() != BYTES {
            return Err(Error::system("open a ring", "a peer's has the wrong size"));
        }
        Ok(Self {
            owner: Owner { region, offset: OWNER },
            end,
            position: 0,
            limit: 0,
            moved: false,
        })
    }

    fn other_end(&self) -> End {
        match self.end {
            End::Writer => End::Reader,
            End::Reader => End::Writer,
        }
    }

    fn counter(&self, end: End) -> &AtomicU32 {
        self.owner.region.word(256 * end as usize)
    }

    /// Set while an end sleeps, and wants its doorbell rung when the other moves.
    fn asleep(&self, end: End) -> &AtomicU32 {
        self.owner.region.word(256 * end as usize + 128)
    }

    fn here(&self) -> *mut u8 {
        self.owner.region.base().wrapping_add(DATA + self.position as usize % CAPACITY)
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

    /// How many of `wanted` bytes this end could move now.
    #[inline]
    pub(super) fn available(&mut self, wanted: usize) -> usize {
        if (self.limit.wrapping_sub(self.position) as usize) < wanted {
            // MOVE: pairs with the Release in `advance`, at the other end.
            let other = self.counter(self.other_end()).load(Acquire);
            self.limit = match self.end {
                End::Reader => other,
                End::Writer => (other / FRAME as u32 * FRAME as u32).wrapping_add(CAPACITY as u32),
            };
        }
        wanted.min(self.limit.wrapping_sub(self.position) as usize)
    }

    /// The frame that a reader between two messages would receive next, if it has come.
    #[inline]
    pub(super) fn peek(&mut self) -> Option<[u8; FRAME]> {
        // A small message then crosses between the cores together with the counter, not after it.
        prefetch(self.here());
        prefetch(self.here().wrapping_add(FRAME));
        let has_come =
            (self.position as usize).is_multiple_of(FRAME) && self.available(FRAME) == FRAME;
        // SAFETY: as in `advance`; a whole line does not wrap.
        has_come.then(|| unsafe { self.here().cast::<[u8; FRAME]>().read() })
    }

    /// Takes some of `head` followed by `body`, and returns how many bytes.
    #[inline]
    pub(super) fn send(&mut self, head: &[u8], body: Span<'_>) -> usize {
        self.advance(head.len() + body.len(), |room| {
            let (for_head, for_body) = room.split_at_mut(head.len().min(room.len()));
            for_head.copy_from_slice(&head[..for_head.len()]);
            body.window(0, for_body.len()).read(for_body);
        })
    }

    /// Fills the start of `into`, and returns how many bytes have come.
    #[inline]
    pub(super) fn receive(&mut self, into: SpanMut<'_>) -> usize {
        self.advance(into.len(), |bytes| into.window(0, bytes.len()).write(bytes))
    }

    /// Hands `copy` the next stretch that this end owns, of at most `wanted` bytes.
    #[inline]
    fn advance(&mut self, wanted: usize, copy: impl FnOnce(&mut [u8])) -> usize {
        let len =
            self.available(wanted.min(CAPACITY - self.position as usize % CAPACITY).min(STEP));
        if len == 0 {
            return 0;
        }
        // SAFETY: the stretch lies within the region, whose size `new` checked. The Acquire shows
        // all that the other end did with it, and that end leaves it alone until the counter moves.
        copy(unsafe { slice::from_raw_parts_mut(self.here(), len) });
        let padding = if len == wanted { FRAME as u32 - 1 } else { 0 };
        self.position = self.position.wrapping_add(len as u32 + padding) & !padding;
        // MOVE: see `available`.
        self.counter(self.end).store(self.position, Release);
        self.moved = true;
        len
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // The sends that were offered on it end now.
        if self.end == End::Writer {
            self.owner.withdraw();
        }
    }
}

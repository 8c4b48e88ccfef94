//! A one-way byte stream between two ranks of a host: a ring in shared memory.
//!
//! Safe: the writer alone moves `written` and the reader alone moves `read`, each after its copy,
//! so the bytes between them belong to the reader and the rest to the writer.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};

use ringlet_call::{Span, SpanMut};
use ringlet_sys::memory::Region;
use ringlet_work::{Error, Result};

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
    pub(super) fn new(region: Arc<Region>, end: End) -> Result<Self> {
        if region.len() != BYTES {
            return Err(Error::system("open a ring", "a peer's has the wrong size"));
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

    /// Takes some of `head` followed by `body`, and returns how many bytes.
    pub(super) fn send(&mut self, head: &[u8], body: Span<'_>) -> usize {
        self.advance(head.len() + body.len(), |room| {
            let (for_head, for_body) = room.split_at_mut(head.len().min(room.len()));
            for_head.copy_from_slice(&head[..for_head.len()]);
            body.window(0, for_body.len()).read(for_body);
        })
    }

    /// Fills the start of `into`, and returns how many bytes have come.
    pub(super) fn receive(&mut self, into: SpanMut<'_>) -> usize {
        self.advance(into.len(), |bytes| into.window(0, bytes.len()).write(bytes))
    }

    /// Hands `copy` the next stretch that this end owns, of at most `wanted` bytes.
    fn advance(&mut self, wanted: usize, copy: impl FnOnce(&mut [u8])) -> usize {
        // MOVE: pairs with the Release below, at the other end.
        let other = self.counter(self.other_end()).load(Acquire);
        let owned = match self.end {
            End::Reader => other.wrapping_sub(self.position) as usize,
            End::Writer => CAPACITY.saturating_sub(self.position.wrapping_sub(other) as usize),
        };
        let offset = self.position as usize % CAPACITY;
        let len = wanted.min(owned).min(CAPACITY - offset).min(STEP);
        if len == 0 {
            return 0;
        }
        // SAFETY: the stretch lies within the region, whose size `new` checked. The Acquire shows
        // all that the other end did with it, and that end leaves it alone until the counter moves.
        copy(unsafe { slice::from_raw_parts_mut(self.region.base().add(DATA + offset), len) });
        self.position = self.position.wrapping_add(len as u32);
        // MOVE: see above.
        self.counter(self.end).store(self.position, Release);
        self.moved = true;
        len
    }
}

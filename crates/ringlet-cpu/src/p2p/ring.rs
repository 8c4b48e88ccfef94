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

/// The more the better, up to twice this. But a pair's two rings are to stay within 512 KiB.
const CAPACITY: usize = 248 << 10;
/// The counters wrap here, so that a full ring differs from an empty one.
const PERIOD: usize = 2 * CAPACITY;
/// Copies are this short, so that the other end can work on one while this does the next.
const STEP: usize = 32 << 10;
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
    /// This end's counter.
    position: usize,
    /// The bytes that it owned when it last looked. Each look takes a line from the other's core.
    owned: usize,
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
            owned: 0,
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
        self.owner.region.base().wrapping_add(DATA + self.position % CAPACITY)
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
        if self.owned < wanted {
            // MOVE: pairs with the Release in `advance`, at the other end.
            let other = self.counter(self.other_end()).load(Acquire) as usize;
            let limit = match self.end {
                End::Reader => other,
                End::Writer => other / FRAME * FRAME + CAPACITY,
            };
            self.owned = (limit + PERIOD - self.position) % PERIOD;
        }
        wanted.min(self.owned)
    }

    /// The frame that a reader between two messages would receive next, if it has come.
    #[inline]
    pub(super) fn peek(&mut self) -> Option<[u8; FRAME]> {
        // A small message then crosses between the cores together with the counter, not after it.
        prefetch(self.here());
        prefetch(self.here().wrapping_add(FRAME));
        let has_come = self.position.is_multiple_of(FRAME) && self.available(FRAME) == FRAME;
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
        let len = self.available(wanted.min(CAPACITY - self.position % CAPACITY).min(STEP));
        if len == 0 {
            return 0;
        }
        // SAFETY: the stretch lies within the region, whose size `new` checked. The Acquire shows
        // all that the other end did with it, and that end leaves it alone until the counter moves.
        copy(unsafe { slice::from_raw_parts_mut(self.here(), len) });
        let end = (self.position + len).next_multiple_of(if len == wanted { FRAME } else { 1 });
        (self.owned, self.position) =
            (self.owned.saturating_sub(end - self.position), end % PERIOD);
        // MOVE: see `available`.
        self.counter(self.end).store(self.position as u32, Release);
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

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use ringlet_sys::memory::SharedMemory;

    use super::*;

    #[test]
    fn payloads_of_any_length_come_whole_however_the_ends_take_turns() {
        let region = SharedMemory::for_threads(BYTES).unwrap().region;
        let [mut writer, mut reader] =
            [End::Writer, End::Reader].map(|end| Ring::new(region.clone(), end).unwrap());
        let mut rng = fastrand::Rng::with_seed(1);
        let payload = |_| {
            let most = 1 << rng.usize(1..20);
            Vec::from_iter((0..rng.usize(1..most)).map(|index| (index + most) as u8 | 1))
        };
        let sent = Vec::from_iter((0..400).map(payload));
        let mut received = Vec::from_iter(sent.iter().map(|payload| vec![0; payload.len()]));
        let mut unsent = VecDeque::from_iter(sent.iter().map(|payload| Span::of(payload)));
        let mut unfilled = VecDeque::from_iter(received.iter_mut().map(|it| Span::of_mut(it)));
        while !unfilled.is_empty() {
            for _ in 0..rng.usize(..40) {
                unsent.front_mut().map(|rest| rest.take(writer.send(&[], *rest)));
                unsent.retain(|rest| !rest.is_empty());
            }
            for _ in 0..rng.usize(..40) {
                unfilled.front_mut().map(|rest| rest.take(reader.receive(*rest)));
                unfilled.retain(|rest| !rest.is_empty());
            }
        }
        assert!(received == sent);
    }
}

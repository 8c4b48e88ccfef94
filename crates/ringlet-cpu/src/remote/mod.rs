//! Using a peer's buffer where it lies.
//!
//! A rank *exposes* a buffer by telling a peer on its host where it is. The peer reads a shared
//! tensor through its own mapping of that rank's heap, and any other through the kernel.
//!
//! Safe: after a call has failed, its caller may reuse the buffers while a slow peer is still at
//! work on them. So the rank first *withdraws* them, and a peer looks for that after it has read.
//! Peers write only whole pages of a shared tensor. A stopped peer cannot be waited for, so if one
//! may have begun to write, the rank moves those pages out of its reach.
//!
//! Letting peers write is worth that: with each rank writing only its own tensor, a reduction takes
//! 1.6 to 8 times as long between cores that share no cache.
#![allow(unsafe_code)]

mod heaps;
mod tuner;

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use ringlet_call::{Cache, Span, SpanMut};
use ringlet_sys::heap;
use ringlet_sys::memory::{Region, whole_pages};
use ringlet_sys::process::Identity;
use serde::{Deserialize, Serialize};

pub(crate) use self::heaps::Heaps;
pub(crate) use self::tuner::{CopyBy, Tuner};

/// Where a contiguous buffer lies, as its owner tells a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Exposed {
    Heap { offset: usize },
    Private { address: usize },
}

impl Exposed {
    pub(crate) fn of(span: Span<'_>) -> Option<Self> {
        let address = span.address()?;
        let offset = heap::offset_of(address, span.len());
        Some(offset.map_or(Self::Private { address }, |offset| Self::Heap { offset }))
    }
}

/// What a rank posts about itself for its readers, in [`Owner::BYTES`] of memory that they share.
#[derive(Clone)]
pub(crate) struct Owner {
    pub(crate) region: Arc<Region>,
    pub(crate) offset: usize,
}

impl Owner {
    pub(crate) const BYTES: usize = 36;

    /// Before the first buffer is exposed.
    pub(crate) fn introduce(&self, identity: Identity) {
        let halves = identity.to_words().into_iter().flat_map(|word| [word, word >> 32]);
        for (index, half) in (1..).zip(halves) {
            self.region.word(self.offset + 4 * index).store(half as u32, Relaxed);
        }
    }

    pub(crate) fn identity(&self) -> Identity {
        let half =
            |index: usize| u64::from(self.region.word(self.offset + 4 * index).load(Relaxed));
        Identity::from_words([1, 3, 5, 7].map(|index| half(index) | half(index + 1) << 32))
    }

    /// Takes back all that was exposed, for good.
    pub(crate) fn withdraw(&self) {
        self.region.word(self.offset).store(1, Relaxed);
        // WITHDRAW: a reader that sees a later write to a buffer sees this too.
        fence(SeqCst);
    }

    /// If so, what was read of its buffers may be anything.
    pub(crate) fn has_withdrawn(&self) -> bool {
        // WITHDRAW: see above.
        fence(SeqCst);
        self.region.word(self.offset).load(Relaxed) != 0
    }
}

/// Withdraws a rank's buffers when it is dropped, unless their call has [ended](Self::end).
pub(crate) struct Exposure<'a> {
    owner: Option<Owner>,
    /// What peers may be writing.
    pub(crate) lent: SpanMut<'a>,
}

impl Exposure<'_> {
    pub(crate) fn new(owner: Owner) -> Self {
        Self { owner: Some(owner), lent: Span::default() }
    }

    /// No peer uses the buffers any more.
    pub(crate) fn end(mut self) {
        self.owner = None;
    }
}

impl Drop for Exposure<'_> {
    fn drop(&mut self) {
        let Some(owner) = &self.owner else { return };
        owner.withdraw();
        if let Some(address) = self.lent.address().filter(|_| !self.lent.is_empty()) {
            // SAFETY: the span has borrowed these bytes exclusively, and no slice of it is in use.
            unsafe { heap::unshare(address..address + self.lent.len()) };
        }
    }
}

/// Bytes that a peer has exposed.
#[derive(Clone, Copy)]
pub(crate) enum Remote<'a> {
    Mapped {
        heap: &'a Region,
        offset: usize,
        len: usize,
    },
    /// With no `process` if this one cannot name it.
    Private {
        process: Option<Identity>,
        address: usize,
        len: usize,
    },
}

impl<'a> Remote<'a> {
    /// Private bytes of `owner`, as the process `reader` sees them.
    pub(crate) fn private(reader: &Identity, owner: &Owner, address: usize, len: usize) -> Self {
        Self::Private {
            process: Some(owner.identity()).filter(|it| reader.can_name(it)),
            address,
            len,
        }
    }

    pub(crate) fn len(self) -> usize {
        let (Self::Mapped { len, .. } | Self::Private { len, .. }) = self;
        len
    }

    /// At most `most` bytes from `skip` on: fewer, or none, where they end first.
    pub(crate) fn window(mut self, skip: usize, most: usize) -> Self {
        let (Self::Mapped { offset: start, len, .. } | Self::Private { address: start, len, .. }) =
            &mut self;
        let skip = skip.min(*len);
        (*start, *len) = (start.wrapping_add(skip), most.min(*len - skip));
        self
    }

    /// The bytes themselves, if they are mapped.
    pub(crate) fn bytes(self) -> Option<&'a [u8]> {
        let Self::Mapped { heap, offset, len } = self else { return None };
        assert!(offset.checked_add(len).is_some_and(|end| end <= heap.len()));
        // SAFETY: the bytes lie in the mapping, which outlives 'a. Their owner leaves them alone
        // until it hears that they were read, or else withdraws them, and the result is dropped.
        Some(unsafe { slice::from_raw_parts(heap.base().add(offset), len) })
    }

    /// The bytes that lie in whole pages, which are all that may be written.
    pub(crate) fn writable(self) -> Range<usize> {
        let Self::Mapped { offset, len, .. } = self else { return 0..0 };
        let pages = whole_pages(offset..offset + len);
        pages.start - offset..pages.end - offset
    }

    /// The bytes themselves, if they are mapped.
    ///
    /// # Safety
    /// Their owner has lent them to this rank alone, and no other slice of them is in use.
    pub(crate) unsafe fn bytes_mut(self) -> Option<&'a mut [u8]> {
        let Self::Mapped { heap, offset, len } = self else { return None };
        assert!(offset.checked_add(len).is_some_and(|end| end <= heap.len()));
        // SAFETY: the bytes lie in the mapping; the rest is the caller's promise.
        Some(unsafe { slice::from_raw_parts_mut(heap.base().add(offset), len) })
    }

    /// Fills `output`, which has this length. The kernel may refuse, and needs it contiguous.
    #[must_use]
    pub(crate) fn copy_to(self, cache: Cache, output: SpanMut<'_>) -> bool {
        let Self::Private { process, address, len } = self else {
            return self.bytes().map(|bytes| output.write_through(cache, bytes)).is_some();
        };
        // SAFETY: no span is used while the slice lives.
        let into = unsafe { output.as_mut_slice() };
        len == 0 || process.zip(into).is_some_and(|(process, into)| process.read(address, into))
    }
}

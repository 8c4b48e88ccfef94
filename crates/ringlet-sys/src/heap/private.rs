//! Making parts of the heap private: out of a peer's reach, or a forked child's own.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::Release;

use rustix::mm::{self, MapFlags, MremapFlags};

use super::{Heap, State};
use crate::fork::{InChild, children};
use crate::memory::{READ_WRITE, whole_pages};

const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Moves the whole pages among `addresses` to private memory, with their contents, so that no peer
/// can write them any more. Where there is no memory for a copy, they are zeros afterwards.
///
/// # Safety
/// They belong to a block, and nothing in this process uses them meanwhile.
pub unsafe fn unshare(addresses: Range<usize>) {
    /// Bounds the memory that is held twice.
    const STEP: usize = 32 << 20;
    let pages = whole_pages(addresses);
    let Some(heap) = Heap::current().filter(|_| !pages.is_empty()) else { return };
    heap.lock().unshared.push(pages.clone());
    heap.has_unshared.store(true, Release);
    for start in pages.clone().step_by(STEP) {
        let (old, len) = (ptr::with_exposed_provenance_mut(start), STEP.min(pages.end - start));
        // SAFETY: the kernel picks where the copy lies. It then replaces only the caller's pages.
        unsafe {
            let moved =
                mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, PRIVATE).and_then(|copy| {
                    ptr::copy_nonoverlapping::<u8>(old, copy.cast(), len);
                    mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, old.cast())
                });
            if moved.is_err() {
                let _ = mm::mmap_anonymous(old.cast(), len, READ_WRITE, PRIVATE | MapFlags::FIXED);
            }
        }
        // A child would read zeros. The pages then go with their block.
        let state = heap.lock();
        if children::living().is_empty() {
            state.punch(&(start..start + len));
        }
    }
}

/// Holds the heap still across a fork.
pub(super) fn prepare_fork() -> Option<InChild> {
    let mut state = Heap::current()?.lock();
    Some(Box::new(move || state.make_private()))
}

impl State {
    /// In the child, maps the arenas to be copied on write. Ranks that are forked from one parent
    /// would otherwise all have one tensor.
    fn make_private(&mut self) {
        let State { file: Some(file), free, unshared, .. } = self else { return };
        unshared.sort_unstable_by_key(|addresses| addresses.start);
        for (arena, _) in free {
            let Range { mut start, end } = arena.addresses();
            let gaps = unshared.iter().filter(|it| arena.addresses().contains(&it.start)).cloned();
            for gap in gaps.chain(std::iter::once(end..end)) {
                let (at, offset) =
                    (ptr::with_exposed_provenance_mut(start), arena.offset_of(start));
                let (len, flags) = (gap.start.saturating_sub(start), PRIVATE | MapFlags::FIXED);
                // SAFETY: the range maps these bytes of the file already, and no other thread runs.
                let _ = unsafe { mm::mmap(at, len, READ_WRITE, flags, &**file, offset as u64) };
                start = start.max(gap.end);
            }
        }
    }
}

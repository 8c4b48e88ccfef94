//! The memory of shared tensors: one memfd for each process, which its peers map.
//!
//! The file grows by arenas, each as large as all before it. So one descriptor and a few mappings
//! serve any number of blocks, and an offset names a block in every process. Pages come at first
//! touch, and go back when a block is freed.
#![allow(unsafe_code)]

mod private;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use range_alloc::RangeAllocator;
use rustix::fs::{self, FallocateFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags};

pub use self::private::unshare;
use crate::fork::children::{self, Epoch};
use crate::fork::{self, Guarded};
use crate::host;
use crate::memory::{READ_WRITE, Region, SharedMemory, memfd, page_size};

const FIRST_ARENA: usize = 64 << 20;
/// Freed blocks keep their pages up to this many bytes, as malloc's do: a buffer that is made anew
/// in every step would otherwise cost more in page faults than sharing it saves.
const KEPT: usize = 8 << 20;

/// A range of the file, mapped for as long as the process lasts. Forked children inherit it.
#[derive(Clone, Copy)]
struct Arena {
    address: usize,
    offset: usize,
    len: usize,
}

impl Arena {
    fn addresses(&self) -> Range<usize> {
        self.address..self.address + self.len
    }

    fn offset_of(&self, address: usize) -> usize {
        self.offset + (address - self.address)
    }
}

struct Heap {
    generation: u64,
    /// Read without the lock. They double, so these are enough for any address space.
    arenas: [OnceLock<Arena>; 32],
    /// Whether the state has any such addresses.
    has_unshared: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    file: Option<Arc<Guarded<OwnedFd>>>,
    /// Each arena, with its free addresses.
    free: Vec<(Arena, RangeAllocator<usize>)>,
    /// Freed blocks that have their pages, oldest first.
    kept: VecDeque<Range<usize>>,
    /// Freed blocks that forked children can read, with the epochs in which they were in use.
    inherited: Vec<(Range<usize>, Range<Epoch>)>,
    /// Addresses that no longer map the file. No other block will have them.
    unshared: Vec<Range<usize>>,
}

/// Never freed. A forked child starts its own.
static HEAP: AtomicPtr<Heap> = AtomicPtr::new(ptr::null_mut());

impl Heap {
    #[inline]
    fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or comes from a box that was leaked.
        unsafe { HEAP.load(Acquire).as_ref() }.filter(|heap| heap.generation == fork::generation())
    }

    fn current_or_new() -> &'static Self {
        let _ = fork::PREPARE.set(private::prepare_fork);
        loop {
            let seen = HEAP.load(Acquire);
            if let Some(heap) = Self::current() {
                return heap;
            }
            let (generation, (arenas, has_unshared, state)) =
                (fork::generation(), Default::default());
            let new = Box::into_raw(Box::new(Self { generation, arenas, has_unshared, state }));
            let _ = HEAP.compare_exchange(seen, new, AcqRel, Acquire);
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn arenas(&self) -> impl Iterator<Item = &Arena> {
        self.arenas.iter().map_while(OnceLock::get)
    }

    fn allocate(&self, len: usize) -> io::Result<Range<usize>> {
        let state = &mut *self.lock();
        state.trim();
        let kept = state.kept.iter().rposition(|kept| kept.len() == len);
        if let Some(kept) = kept.and_then(|index| state.kept.remove(index)) {
            return Ok(kept);
        }
        loop {
            match state.free.iter_mut().find_map(|(_, free)| free.allocate_range(len).ok()) {
                Some(addresses) => return Ok(addresses),
                None => self.grow(state, len)?,
            }
        }
    }

    fn grow(&self, state: &mut State, least: usize) -> io::Result<()> {
        let file = match &mut state.file {
            Some(file) => &**file,
            empty => {
                let file = memfd("ringlet-tensors")?;
                fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
                &**empty.insert(Arc::new(file))
            }
        };
        let offset = self.arenas().map(|arena| arena.len).sum::<usize>();
        // The odd pages stagger the mappings. A tensor and its peer's, a round number of bytes apart,
        // evict each other from the first-level cache, and on a Zen 3 added three times as slowly.
        let len = least.max(offset).max(FIRST_ARENA).next_multiple_of(1 << 20) + 5 * page_size();
        // SAFETY: the kernel picks the address, so no existing mapping is touched.
        let base = unsafe {
            mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset as u64)?
        };
        if let Err(error) = fs::ftruncate(file, (offset + len) as u64) {
            // SAFETY: the range is the mapping that was just made.
            let _ = unsafe { mm::munmap(base, len) };
            return Err(error.into());
        }
        let arena = Arena { address: base.expose_provenance(), offset, len };
        let _ = self.arenas[state.free.len()].set(arena);
        state.free.push((arena, RangeAllocator::new(arena.addresses())));
        Ok(())
    }
}

impl State {
    fn has_unshared(&self, addresses: &Range<usize>) -> bool {
        self.unshared.iter().any(|it| it.start < addresses.end && addresses.start < it.end)
    }

    /// Gives back the pages that nobody can read any more, beyond those that are kept.
    fn trim(&mut self) {
        let living = if self.inherited.is_empty() { Vec::new() } else { children::living() };
        let is_unread = |(_, in_use): &mut (_, Range<Epoch>)| {
            !living.iter().any(|forked_in| in_use.contains(forked_in))
        };
        for (addresses, _) in Vec::from_iter(self.inherited.extract_if(.., is_unread)) {
            if addresses.len() > KEPT || self.has_unshared(&addresses) {
                self.release(addresses);
            } else {
                self.kept.push_back(addresses);
            }
        }
        let mut kept_bytes: usize = self.kept.iter().map(Range::len).sum();
        while kept_bytes > KEPT
            && let Some(addresses) = self.kept.pop_front()
        {
            kept_bytes -= addresses.len();
            self.release(addresses);
        }
    }

    /// Frees the file's pages behind `addresses`. If the kernel refuses, they serve the next block.
    fn punch(&self, addresses: &Range<usize>) {
        let arena =
            self.free.iter().find(|(arena, _)| arena.addresses().contains(&addresses.start));
        if let (Some(file), Some((arena, _))) = (&self.file, arena) {
            let (offset, len) = (arena.offset_of(addresses.start) as u64, addresses.len() as u64);
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fs::fallocate(&**file, hole, offset, len);
        }
    }

    fn release(&mut self, addresses: Range<usize>) {
        self.punch(&addresses);
        if self.has_unshared(&addresses) {
            let start = ptr::with_exposed_provenance_mut(addresses.start);
            // SAFETY: the range is a block that was freed.
            let _ = unsafe { mm::madvise(start, addresses.len(), Advice::LinuxDontNeed) };
        } else if let Some((_, free)) =
            self.free.iter_mut().find(|(arena, _)| arena.addresses().contains(&addresses.start))
        {
            free.free_range(addresses);
        }
    }
}

/// Whole pages of this process's heap, with any contents.
pub struct Block {
    heap: &'static Heap,
    addresses: Range<usize>,
    made_in: Epoch,
}

impl Block {
    /// At least `len` bytes. Like malloc, it refuses more than the machine has.
    pub fn new(len: usize) -> io::Result<Self> {
        if len as u64 > host::memory() {
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, "the machine has less memory"));
        }
        let (heap, made_in) = (Heap::current_or_new(), children::epoch());
        let addresses = heap.allocate(len.max(1).next_multiple_of(page_size()))?;
        Ok(Self { heap, addresses, made_in })
    }

    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.addresses.start)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // In a forked child the pages are still the parent's.
        if self.heap.generation == fork::generation() {
            let mut state = self.heap.lock();
            state.inherited.push((self.addresses.clone(), self.made_in..children::epoch()));
            state.trim();
        }
    }
}

/// Where these bytes lie in the heap's file, if they do.
#[inline]
pub fn offset_of(address: usize, len: usize) -> Option<usize> {
    let (heap, end) = (Heap::current()?, address + len);
    let arena = heap.arenas().find(|it| it.address <= address && end <= it.address + it.len)?;
    let is_shared = !(heap.has_unshared.load(Acquire) && heap.lock().has_unshared(&(address..end)));
    is_shared.then(|| arena.offset_of(address))
}

/// The heap as large as it is now, for a peer to map.
pub fn share() -> io::Result<SharedMemory> {
    let file = Heap::current().and_then(|heap| heap.lock().file.clone());
    let file = file.ok_or(io::ErrorKind::NotFound)?;
    Ok(SharedMemory { region: Arc::new(Region::map(&*file)?), file: Some(file) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_finds_every_block_by_its_offset_and_freed_pages_go_back() {
        let lens = [0, 1, 5000, FIRST_ARENA, 3, 3 * FIRST_ARENA, KEPT];
        let blocks = lens.map(|len| Block::new(len).unwrap());
        let peer = share().unwrap();
        for (mark, (block, len)) in (1..).zip(blocks.iter().zip(lens)) {
            let offset = offset_of(block.base().addr(), len).unwrap();
            // SAFETY: the block has `len` bytes and at least one, and so has the peer at `offset`.
            unsafe {
                block.base().write_bytes(mark, len.max(1));
                assert_eq!(peer.region.base().add(offset + len.saturating_sub(1)).read(), mark);
            }
        }
        assert_eq!(offset_of(lens.as_ptr().addr(), 8), None);
        let resident =
            || 512 * fs::fstat(peer.file.as_deref().unwrap()).unwrap().st_blocks as usize;
        assert!(resident() > 4 * FIRST_ARENA);

        let (base, page) = (blocks[3].base(), page_size());
        let offset = offset_of(base.addr(), FIRST_ARENA).unwrap();
        // SAFETY: all of these bytes are in that block.
        unsafe {
            unshare(base.addr() + 1..base.addr() + FIRST_ARENA);
            peer.region.base().add(offset).write_bytes(99, 2 * page);
            assert_eq!([page - 1, page, FIRST_ARENA - 1].map(|at| base.add(at).read()), [99, 4, 4]);
        }
        assert_eq!([page, page + 1].map(|len| offset_of(base.addr(), len)), [Some(offset), None]);
        drop(blocks);
        assert!(resident() <= KEPT + (4 << 20));
        assert!(Block::new(usize::MAX).is_err());
    }
}

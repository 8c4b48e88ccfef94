//! The memory of shared tensors: one memfd for each process, which its peers map to read.
//!
//! The file grows by arenas, each as large as all before it. So one descriptor and a few mappings
//! serve any number of blocks, and an offset names a block in every process. Pages come at first
//! touch, and go back when a block is freed.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use range_alloc::RangeAllocator;
use rustix::fs::{self, SealFlags};
use rustix::mm::{self, Advice, MapFlags};

use crate::fork::children::{self, Epoch};
use crate::fork::{self, Guarded};
use crate::host;
use crate::memory::{READ_WRITE, Region, SharedMemory, memfd};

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

struct Heap {
    generation: u64,
    /// Read without the lock. They double, so these are enough for any address space.
    arenas: [OnceLock<Arena>; 32],
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    file: Option<Arc<Guarded<OwnedFd>>>,
    /// The free addresses of each arena.
    free: Vec<RangeAllocator<usize>>,
    /// Freed blocks that have their pages, oldest first.
    kept: VecDeque<Range<usize>>,
    /// Freed blocks that forked children can read, with the epochs in which they were in use.
    inherited: Vec<(Range<usize>, Range<Epoch>)>,
}

/// Never freed. A forked child starts its own, since the parent's may be locked.
static HEAP: AtomicPtr<Heap> = AtomicPtr::new(ptr::null_mut());

impl Heap {
    #[inline]
    fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null, or comes from a box that was leaked.
        unsafe { HEAP.load(Acquire).as_ref() }.filter(|heap| heap.generation == fork::generation())
    }

    fn current_or_new() -> &'static Self {
        loop {
            let seen = HEAP.load(Acquire);
            if let Some(heap) = Self::current() {
                return heap;
            }
            let (generation, (arenas, state)) = (fork::generation(), Default::default());
            let new = Box::into_raw(Box::new(Self { generation, arenas, state }));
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
            match state.free.iter_mut().find_map(|free| free.allocate_range(len).ok()) {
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
        let len = least.max(offset).next_multiple_of(FIRST_ARENA);
        // SAFETY: the kernel picks the address, so no existing mapping is touched.
        let base = unsafe {
            mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset as u64)?
        };
        if let Err(error) = fs::ftruncate(file, (offset + len) as u64) {
            // SAFETY: the range is the mapping that was just made.
            let _ = unsafe { mm::munmap(base, len) };
            return Err(error.into());
        }
        let address = base.expose_provenance();
        let _ = self.arenas[state.free.len()].set(Arena { address, offset, len });
        state.free.push(RangeAllocator::new(address..address + len));
        Ok(())
    }
}

impl State {
    /// Gives back the pages that nobody can read any more, beyond those that are kept.
    fn trim(&mut self) {
        let living = if self.inherited.is_empty() { Vec::new() } else { children::living() };
        let is_unread = |(_, in_use): &mut (_, Range<Epoch>)| {
            !living.iter().any(|forked_in| in_use.contains(forked_in))
        };
        for (addresses, _) in self.inherited.extract_if(.., is_unread) {
            if addresses.len() > KEPT {
                self.kept.push_front(addresses);
            } else {
                self.kept.push_back(addresses);
            }
        }
        let mut kept_bytes: usize = self.kept.iter().map(Range::len).sum();
        while kept_bytes > KEPT
            && let Some(addresses) = self.kept.pop_front()
        {
            kept_bytes -= addresses.len();
            let start = ptr::with_exposed_provenance_mut(addresses.start);
            // SAFETY: the range is a block that was freed. If the kernel refuses, its pages serve
            // the next block there.
            let _ = unsafe { mm::madvise(start, addresses.len(), Advice::LinuxRemove) };
            let mut arenas = self.free.iter_mut();
            if let Some(free) = arenas.find(|it| it.initial_range().contains(&addresses.start)) {
                free.free_range(addresses);
            }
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
        let addresses = heap.allocate(len.max(1).next_multiple_of(rustix::param::page_size()))?;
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
    let holds =
        |arena: &&Arena| arena.address <= address && address + len <= arena.address + arena.len;
    Heap::current()?.arenas().find(holds).map(|arena| arena.offset + address - arena.address)
}

/// The heap as large as it is now, for a peer to read.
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
        drop(blocks);
        assert!(resident() <= KEPT + (4 << 20));
        assert!(Block::new(usize::MAX).is_err());
    }
}

//! Memory that ranks share.
//!
//! Between processes it is a sealed memfd, passed over a socket. It has no name to collide or to
//! leak, does not count against `/dev/shm`, and cannot be shrunk under a peer.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::descriptors;
use crate::fork::{self, Guarded};

/// A mapping, zeroed at first. Forked children do not inherit it.
pub struct Region {
    base: NonNull<u8>,
    len: usize,
    generation: u64,
}

// SAFETY: a region is only an address range; those who use it synchronise their accesses.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// A region on its way to a peer.
#[derive(Clone)]
pub struct SharedMemory {
    /// This process's mapping.
    pub region: Arc<Region>,
    /// What another process needs to map it. A thread needs none.
    pub file: Option<Arc<Guarded<OwnedFd>>>,
}

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The bytes in a page.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// The whole pages among `bytes`.
pub fn whole_pages(bytes: Range<usize>) -> Range<usize> {
    let start = bytes.start.next_multiple_of(page_size());
    start..start.max(bytes.end - bytes.end % page_size())
}

/// Asks that `bytes` come in huge pages when they are first touched. The kernel may refuse.
pub fn prefer_huge_pages(bytes: &mut [u8]) {
    let start = bytes.as_mut_ptr();
    let pages = whole_pages(start.addr()..start.addr() + bytes.len());
    // SAFETY: the pages lie within the slice, and this advice changes none of their contents.
    let _ = unsafe {
        mm::madvise(start.with_addr(pages.start).cast(), pages.len(), Advice::LinuxHugepage)
    };
}

/// An empty file that can be sealed.
pub(crate) fn memfd(name: &str) -> io::Result<Guarded<OwnedFd>> {
    let create = || Ok(fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    Guarded::open(|| descriptors::open(create))
}

impl SharedMemory {
    /// A memfd of `len` bytes.
    pub fn for_processes(len: usize) -> io::Result<Self> {
        let file = memfd("ringlet")?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Self { region: Arc::new(Region::map(&file)?), file: Some(Arc::new(file)) })
    }

    /// `len` bytes that only this process can reach.
    pub fn for_threads(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so no existing mapping is touched.
        let base =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) };
        Ok(Self { region: Arc::new(Region::own(base?.cast(), len)?), file: None })
    }
}

impl Region {
    /// Maps the whole of a memfd.
    pub fn map(file: impl AsFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the memory is not sealed"));
        }
        let len = usize::try_from(fs::fstat(&file)?.st_size).map_err(io::Error::other)?;
        // SAFETY: the kernel picks the address, and the seal keeps all `len` bytes in being.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) };
        Self::own(base?.cast(), len)
    }

    fn own(base: *mut u8, len: usize) -> io::Result<Self> {
        let base = NonNull::new(base).ok_or_else(|| io::Error::other("mapped at address 0"))?;
        // SAFETY: the range is this new mapping. If the advice is refused, a child merely keeps
        // the memory alive for longer.
        let _ = unsafe { mm::madvise(base.as_ptr().cast(), len, Advice::LinuxDontFork) };
        Ok(Self { base, len, generation: fork::generation() })
    }

    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    /// The number of bytes.
    #[allow(clippy::len_without_is_empty, reason = "the kernel maps no empty range")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Asks that the whole pages among `bytes` come from this thread's NUMA node, whichever process
    /// touches them first. Tells whether the kernel agreed; if not, they come from the toucher's.
    pub fn prefer_local_node(&self, bytes: Range<usize>) -> bool {
        assert!(bytes.end <= self.len);
        let Range { start, end } = whole_pages(bytes);
        let len = end - start;
        let (mut node, mut nodes) = (0u32, [0u64; 16]);
        // SAFETY: `getcpu` writes one integer. `mbind` reads the mask, whose bits it is told, and
        // sets a policy for pages of this mapping that have yet to be made.
        unsafe {
            libc::syscall(libc::SYS_getcpu, 0usize, &raw mut node, 0usize);
            nodes[node as usize / 64 % 16] = 1 << (node % 64);
            let (start, mode) = (self.base().wrapping_add(start), libc::MPOL_PREFERRED);
            libc::syscall(libc::SYS_mbind, start, len, mode, nodes.as_ptr(), 1025usize, 0) == 0
        }
    }

    /// The word at `offset`, which is only ever accessed as such.
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4) && offset + 4 <= self.len);
        // SAFETY: the word is aligned and inside the mapping, which outlives the borrow.
        unsafe { AtomicU32::from_ptr(self.base().add(offset).cast()) }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // In a forked child the range is not ours, and something else may lie there by now.
        if self.generation == fork::generation() {
            // SAFETY: the range is this mapping, and every borrow of it has ended.
            let _ = unsafe { mm::munmap(self.base().cast(), self.len) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preferred_node_holds_for_every_mapping_of_the_memory() {
        let memory = SharedMemory::for_processes(1 << 20).unwrap();
        let other = Region::map(memory.file.as_deref().unwrap()).unwrap();
        let has_policy = |offset| {
            let (mut mode, address, of_address) = (-1, other.base().wrapping_add(offset), 2usize);
            // SAFETY: with no mask, it writes one integer.
            unsafe {
                libc::syscall(
                    libc::SYS_get_mempolicy,
                    &raw mut mode,
                    0usize,
                    0usize,
                    address,
                    of_address,
                )
            };
            mode == libc::MPOL_PREFERRED
        };
        let is_granted = memory.region.prefer_local_node(100..512 << 10);
        assert_eq!([0, 256 << 10, 512 << 10].map(has_policy), [false, is_granted, false]);
    }
}

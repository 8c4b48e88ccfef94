//! The engine's own memory, on a GPU and pinned on the host, and copies to and from it.
#![allow(unsafe_code)]

use std::ptr;

use ringlet_call::Owner;
use ringlet_sys::memory::SharedMemory;
use ringlet_work::{Error, Result};

use super::checked::checked;
use super::gpu::{created, pointer};
use super::{Gpu, Stream, StridedCopy, raw};

/// Scratch memory that stays reserved between calls, so that they need not map it again.
const SCRATCH_KEPT: u64 = 64 << 20;
const SMALLEST_PINNED: usize = 64 << 10;

/// A copy between addresses that a GPU can reach.
#[derive(Debug)]
pub(crate) enum Memcpy {
    Flat { to: usize, from: usize, len: usize },
    Strided(Box<StridedCopy>),
}

impl Memcpy {
    /// # Safety
    /// Both sides are memory that `gpu` can reach until the copy has run.
    pub(crate) unsafe fn enqueue(&self, gpu: &Gpu, on: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and a `Stream` is live.
        unsafe {
            match *self {
                Self::Flat { to, from, len } => {
                    checked!(gpu.driver(), cuMemcpyAsync(to as u64, from as u64, len, on.raw()))
                }
                Self::Strided(ref copy) => copy.enqueue(gpu, on),
            }
        }
    }
}

pub(super) fn create_pool(driver: &raw::Driver, ordinal: i32) -> Result<usize> {
    let properties = raw::CUmemPoolProps {
        allocType: raw::CU_MEM_ALLOCATION_TYPE_PINNED,
        handleTypes: 0,
        location: raw::CUmemLocation { r#type: raw::CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal },
        win32SecurityAttributes: ptr::null_mut(),
        maxSize: 0,
        usage: 0,
        reserved: [0; 54],
    };
    let (mut kept, mut no) = (SCRATCH_KEPT, 0i32);
    // SAFETY: each pointer is to a local of the type that its attribute has.
    unsafe {
        let pool = created(|pool| checked!(driver, cuMemPoolCreate(pool, &properties)))?;
        let set =
            |which, value| checked!(driver, cuMemPoolSetAttribute(pointer(pool), which, value));
        set(raw::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut kept).cast())?;
        // To reuse memory the pool would make one stream wait for another, which may be waiting
        // for a peer that waits for the first.
        set(raw::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, (&raw mut no).cast())?;
        Ok(pool)
    }
}

/// A front end's allocator. It gives the address of so many bytes on the GPU, for work that is
/// enqueued on the caller's stream from now on, and what keeps them.
pub type Allocator = Box<dyn Fn(usize) -> Result<(usize, Owner)> + Send + Sync>;

/// The scratch memory of one launch. If it is dropped without [`Scratch::free`], what came from the
/// pool is never freed, because the GPU may still be using it.
pub(crate) struct Scratch<'a> {
    pub(crate) gpu: &'static Gpu,
    /// The only stream that may use the memory.
    pub(crate) stream: Stream,
    /// Of what came from `allocator`. They are to be held as the calls' own buffers are.
    pub(crate) owners: Vec<Owner>,
    allocator: Option<&'a Allocator>,
    is_captured: bool,
    pooled: Vec<u64>,
}

impl<'a> Scratch<'a> {
    pub(crate) fn new(
        gpu: &'static Gpu,
        stream: Stream,
        allocator: Option<&'a Allocator>,
        is_captured: bool,
    ) -> Self {
        Self { gpu, stream, owners: Vec::new(), allocator, is_captured, pooled: Vec::new() }
    }

    /// The address of `len` more bytes, for work that is enqueued from now on.
    pub(crate) fn take(&mut self, len: usize) -> Result<usize> {
        self.allocate(len).map_err(|why| {
            Error::System(format!(
                "could not get {len} bytes of GPU memory to lay an array out for NCCL: {why}\n\
                 Pass one contiguous array in place of a list or a strided view, or free some."
            ))
        })
    }

    fn allocate(&mut self, len: usize) -> Result<usize> {
        let (driver, on, mut at) = (self.gpu.driver(), self.stream.raw(), 0);
        if let Some(allocate) = self.allocator {
            let (address, owner) = allocate(len)?;
            self.owners.push(owner);
            return Ok(address);
        }
        if self.is_captured {
            // NCCL registers what it captures, which it cannot do with a pool's memory. Nothing
            // tells when the graph is gone, so this is never freed.
            let _context = self.gpu.enter()?.relax_capture_mode()?;
            // SAFETY: `at` is a local.
            unsafe { checked!(driver, cuMemAlloc_v2(&mut at, len))? };
        } else {
            let pool = pointer(self.gpu.pool.clone()?);
            // SAFETY: the pool is never destroyed, a `Stream` is live, and `at` is a local.
            unsafe { checked!(driver, cuMemAllocFromPoolAsync(&mut at, len, pool, on))? };
            self.pooled.push(at);
        }
        Ok(at as usize)
    }

    /// Frees the pool's memory once all that is now on the stream has run.
    pub(crate) fn free(self) -> Result<()> {
        // SAFETY: this is the allocations' only owner, and a `Stream` is live.
        let free =
            |at| unsafe { checked!(self.gpu.driver(), cuMemFreeAsync(at, self.stream.raw())) };
        self.pooled.iter().copied().try_for_each(free)
    }
}

/// Host memory that a GPU can reach. It is never unmapped, as unpinning it would wait for the GPU.
#[derive(Clone, Copy)]
pub(crate) struct PinnedBlock {
    pub(crate) on_host: usize,
    pub(crate) on_gpu: usize,
    len: usize,
}

/// The use of a block. Dropping it returns the block to its GPU's list.
pub(crate) struct Pinned {
    gpu: &'static Gpu,
    pub(crate) block: PinnedBlock,
}

impl Pinned {
    /// At least `len` bytes. Sizes are powers of two, so that few blocks serve all calls.
    pub(crate) fn new(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let len = len.max(SMALLEST_PINNED).next_power_of_two();
        let mut idle = gpu.idle_pinned.lock();
        let found = idle.iter().rposition(|block| block.len == len).map(|at| idle.remove(at));
        drop(idle);
        let block = found.map_or_else(|| pin(gpu, len), Ok).map_err(|why| {
            Error::system(format_args!("pin {len} bytes of host memory for a CUDA array"), why)
        })?;
        Ok(Self { gpu, block })
    }
}

/// The pages are ordinary ones, which a peer on this host may ask the kernel to read.
fn pin(gpu: &Gpu, len: usize) -> Result<PinnedBlock> {
    let mapping = SharedMemory::for_threads(len).map_err(|why| Error::System(why.to_string()))?;
    let (driver, host, mut on_gpu) = (gpu.driver(), mapping.region.base().cast(), 0);
    let flags = raw::CU_MEMHOSTREGISTER_PORTABLE | raw::CU_MEMHOSTREGISTER_DEVICEMAP;
    let _context = gpu.enter()?.relax_capture_mode()?;
    // SAFETY: the mapping has `len` bytes, and stays for ever once it is registered.
    unsafe {
        checked!(driver, cuMemHostRegister_v2(host, len, flags))?;
        std::mem::forget(mapping);
        checked!(driver, cuMemHostGetDevicePointer_v2(&mut on_gpu, host, 0))?;
    }
    Ok(PinnedBlock { on_host: host.expose_provenance(), on_gpu: on_gpu as usize, len })
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever.
        if self.gpu.libraries.check_process().is_ok() {
            self.gpu.idle_pinned.lock().push(self.block);
        }
    }
}

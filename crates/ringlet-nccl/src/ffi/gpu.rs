//! A GPU's primary context, and what lives in it: streams, pooled events and scratch memory.
//!
//! Handles are kept as integers, since the driver allows them on any thread.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use parking_lot::Mutex;
use ringlet_work::{Error, Result};

use super::checked::checked;
use super::{Libraries, raw, strided};

/// Scratch memory that stays reserved between calls, so that they need not map it again.
const SCRATCH_KEPT: u64 = 64 << 20;

pub(super) fn pointer(handle: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(handle)
}

/// The handle that `create` stores.
pub(super) fn created(create: impl FnOnce(*mut *mut c_void) -> Result<()>) -> Result<usize> {
    let mut handle = ptr::null_mut();
    create(&mut handle).map(|()| handle.expose_provenance())
}

/// A CUDA stream that someone else owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream(usize);

impl Stream {
    /// # Safety
    /// `handle` is 0, a special handle, or a `CUstream` in the primary context of the GPU that it
    /// is used with, which lives until the call that it is passed to returns. If that call
    /// fails, a thread may be left in NCCL with the stream until the communicator is aborted.
    pub unsafe fn from_handle(handle: usize) -> Self {
        Self(if handle == raw::CU_STREAM_LEGACY { 0 } else { handle })
    }

    /// The `CUstream`.
    pub fn handle(self) -> usize {
        self.0
    }

    /// Whether the handle means a different stream on each thread.
    pub(crate) fn is_per_thread(self) -> bool {
        self.0 == raw::CU_STREAM_PER_THREAD
    }

    pub(super) fn raw(self) -> raw::CUstream {
        pointer(self.0)
    }
}

/// One GPU, shared by every group of the process and never closed.
pub struct Gpu {
    pub(crate) libraries: &'static Libraries,
    pub(crate) ordinal: i32,
    /// The major version of its compute capability.
    pub(crate) capability: i32,
    /// A byte for barriers to reduce.
    pub(crate) spare_byte: usize,
    context: usize,
    idle_events: Mutex<Vec<usize>>,
    /// Few calls need these two, so a GPU that lacks them fails only those calls.
    pool: Result<usize>,
    pub(super) strided_kernel: Result<usize>,
}

impl Gpu {
    /// Opens the GPU with this ordinal, the first time.
    pub fn get(libraries: &'static Libraries, ordinal: i32) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        libraries.check_process()?;
        let mut open = OPEN.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let gpu = Self::open(libraries, ordinal)
            .map_err(|why| Error::system(format_args!("open cuda:{ordinal}"), why))?;
        let gpu = Box::leak(Box::new(gpu));
        open.push(gpu);
        Ok(gpu)
    }

    /// Does now all that may wait for running kernels, one of which could later be a collective
    /// that waits for this very thread.
    fn open(libraries: &'static Libraries, ordinal: i32) -> Result<Self> {
        let driver = &libraries.driver;
        let (mut device, mut capability, mut spare_byte) = (0, 0, 0);
        let major = raw::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        // SAFETY: every pointer is to a local of the declared type.
        let context = unsafe {
            checked!(driver, cuDeviceGet(&mut device, ordinal))?;
            checked!(driver, cuDeviceGetAttribute(&mut capability, major, device))?;
            created(|context| checked!(driver, cuDevicePrimaryCtxRetain(context, device)))?
        };
        let _context = ContextGuard::new(driver, context)?.relax_capture_mode()?;
        // SAFETY: as above.
        unsafe { checked!(driver, cuMemAlloc_v2(&mut spare_byte, 1))? };
        Ok(Self {
            libraries,
            ordinal,
            capability,
            spare_byte: spare_byte as usize,
            context,
            idle_events: Mutex::default(),
            pool: create_pool(driver, ordinal),
            strided_kernel: strided::load_kernel(driver),
        })
    }

    pub(super) fn driver(&self) -> &'static raw::Driver {
        &self.libraries.driver
    }

    /// Makes the GPU's context current on this thread, as every other method needs.
    pub(crate) fn enter(&self) -> Result<ContextGuard> {
        ContextGuard::new(self.driver(), self.context)
    }

    pub(crate) fn new_stream(&'static self) -> Result<OwnedStream> {
        let flags = raw::CU_STREAM_NON_BLOCKING;
        // SAFETY: `created` passes a handle to write.
        let handle = created(|to| unsafe { checked!(self.driver(), cuStreamCreate(to, flags)) })?;
        Ok(OwnedStream { gpu: self, stream: Stream(handle) })
    }

    /// Whether work enqueued on `stream` goes into a graph instead of running.
    pub(crate) fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = raw::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: a `Stream` is live, and `status` is an enum to write.
        unsafe { checked!(self.driver(), cuStreamIsCapturing(stream.raw(), &mut status))? };
        Ok(status != raw::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// An event that happens when all that is now enqueued on `stream` has run.
    pub(crate) fn record(&'static self, stream: Stream) -> Result<Event> {
        let (driver, flags) = (self.driver(), raw::CU_EVENT_DISABLE_TIMING);
        let idle = self.idle_events.lock().pop();
        let handle = match idle {
            Some(handle) => handle,
            // SAFETY: `created` passes a handle to write.
            None => created(|to| unsafe { checked!(driver, cuEventCreate(to, flags)) })?,
        };
        let event = Event { gpu: self, handle };
        // SAFETY: events are never destroyed, and a `Stream` is live.
        unsafe { checked!(driver, cuEventRecord(pointer(handle), stream.raw()))? };
        Ok(event)
    }
}

/// A copy within the GPU's memory.
#[derive(Debug)]
pub(crate) enum Memcpy {
    Flat { to: usize, from: usize, len: usize },
    Strided(Box<strided::StridedCopy>),
}

impl Memcpy {
    /// # Safety
    /// Both sides are memory of `gpu` until the copy has run.
    pub(crate) unsafe fn enqueue(&self, gpu: &Gpu, on: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and a `Stream` is live.
        unsafe {
            match *self {
                Self::Flat { to, from, len } => {
                    checked!(
                        gpu.driver(),
                        cuMemcpyDtoDAsync_v2(to as u64, from as u64, len, on.raw())
                    )
                }
                Self::Strided(ref copy) => copy.enqueue(gpu, on),
            }
        }
    }
}

fn create_pool(driver: &raw::Driver, ordinal: i32) -> Result<usize> {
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

/// Keeps a context current on this thread, and then puts back what the thread had.
pub(crate) struct ContextGuard {
    driver: &'static raw::Driver,
    pushed: bool,
    capture_mode: Option<raw::CUstreamCaptureMode>,
    on_this_thread: PhantomData<*const ()>,
}

impl ContextGuard {
    fn new(driver: &'static raw::Driver, context: usize) -> Result<Self> {
        // SAFETY: `created` passes a handle to write.
        let pushed = context != created(|to| unsafe { checked!(driver, cuCtxGetCurrent(to)) })?;
        if pushed {
            // SAFETY: the context was retained and is never released.
            unsafe { checked!(driver, cuCtxPushCurrent_v2(pointer(context)))? };
        }
        Ok(Self { driver, pushed, capture_mode: None, on_this_thread: PhantomData })
    }

    /// Also allows calls, such as querying an event, that would break a graph capture on any
    /// thread of the process although they have nothing to do with it.
    pub(crate) fn relax_capture_mode(mut self) -> Result<Self> {
        let mut mode = raw::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` is an enum to read and write.
        unsafe { checked!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode))? };
        self.capture_mode.get_or_insert(mode);
        Ok(self)
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: both undo what this guard did on this thread, and write only to locals.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                (self.driver.cuThreadExchangeStreamCaptureMode)(mode);
            }
            if self.pushed {
                (self.driver.cuCtxPopCurrent_v2)(&mut ptr::null_mut());
            }
        }
    }
}

/// A stream of the engine's own, which does not wait for the default stream.
pub(crate) struct OwnedStream {
    gpu: &'static Gpu,
    stream: Stream,
}

impl OwnedStream {
    pub(crate) fn get(&self) -> Stream {
        self.stream
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if let Ok(_context) = self.gpu.libraries.check_process().and_then(|()| self.gpu.enter()) {
            // SAFETY: this is its only owner. The driver lets pending work finish.
            unsafe { (self.gpu.driver().cuStreamDestroy_v2)(self.stream.raw()) };
        }
    }
}

/// A recorded event. Dropping it returns it to the pool: a wait that was enqueued for it keeps
/// to this recording, whatever is recorded later.
pub(crate) struct Event {
    gpu: &'static Gpu,
    handle: usize,
}

impl Event {
    /// Makes later work on `stream` wait for the event. The host does not wait.
    pub(crate) fn block(&self, stream: Stream) -> Result<()> {
        // SAFETY: events are never destroyed, and a `Stream` is live.
        unsafe {
            checked!(self.gpu.driver(), cuStreamWaitEvent(stream.raw(), pointer(self.handle), 0))
        }
    }

    /// Needs [`ContextGuard::relax_capture_mode`], and an event that was not recorded in a capture.
    pub(crate) fn has_happened(&self) -> Result<bool> {
        let driver = self.gpu.driver();
        // SAFETY: events are never destroyed.
        match unsafe { (driver.cuEventQuery)(pointer(self.handle)) } {
            raw::CUDA_ERROR_NOT_READY => Ok(false),
            status => driver.check("cuEventQuery", status).map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // In a forked child the lock may be held for ever.
        if self.gpu.libraries.check_process().is_ok() {
            self.gpu.idle_events.lock().push(self.handle);
        }
    }
}

/// The scratch memory of one launch. If it is dropped without [`Scratch::free`] it is never freed,
/// because the GPU may still be using it.
pub(crate) struct Scratch {
    pub(crate) gpu: &'static Gpu,
    /// The only stream that may use the memory.
    pub(crate) stream: Stream,
    addresses: Vec<u64>,
}

impl Scratch {
    pub(crate) fn new(gpu: &'static Gpu, stream: Stream) -> Self {
        Self { gpu, stream, addresses: Vec::new() }
    }

    /// The address of `len` more bytes, for work that is enqueued from now on.
    pub(crate) fn take(&mut self, len: usize) -> Result<usize> {
        let (driver, on, mut at) = (self.gpu.driver(), self.stream.raw(), 0);
        // SAFETY: the pool is never destroyed, a `Stream` is live, and `at` is a local.
        let allocate =
            |pool| unsafe { checked!(driver, cuMemAllocFromPoolAsync(&mut at, len, pool, on)) };
        self.gpu.pool.clone().map(pointer).and_then(allocate).map_err(|why| {
            Error::System(format!(
                "could not get {len} bytes of GPU memory to lay an array out for NCCL: {why}\n\
                 Pass one contiguous array in place of a list or a strided view, or free some."
            ))
        })?;
        self.addresses.push(at);
        Ok(at as usize)
    }

    /// Frees the memory once all that is now on the stream has run.
    pub(crate) fn free(self) -> Result<()> {
        // SAFETY: this is the allocations' only owner, and a `Stream` is live.
        let free =
            |at| unsafe { checked!(self.gpu.driver(), cuMemFreeAsync(at, self.stream.raw())) };
        self.addresses.iter().copied().try_for_each(free)
    }
}

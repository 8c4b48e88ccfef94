//! A GPU's primary context, and what lives in it: streams and pooled events.
//!
//! Handles are kept as integers, since the driver allows them on any thread.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use parking_lot::Mutex;
use ringlet_work::{Error, Result};

use super::checked::checked;
use super::memory::{self, PinnedBlock};
use super::{Libraries, raw, strided};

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
    /// Its number in this process.
    pub ordinal: i32,
    /// The major version of its compute capability.
    pub(crate) capability: i32,
    /// The same in every process that has this GPU, whatever its ordinal there.
    pub(crate) uuid: [u8; 16],
    /// A byte for barriers to reduce.
    pub(crate) spare_byte: usize,
    context: usize,
    idle_events: Mutex<Vec<usize>>,
    pub(super) idle_pinned: Mutex<Vec<PinnedBlock>>,
    /// Few calls need these two, so a GPU that lacks them fails only those calls.
    pub(super) pool: Result<usize>,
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
        let mut uuid = raw::CUuuid { bytes: [0; _] };
        let major = raw::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        // SAFETY: every pointer is to a local of the declared type.
        let context = unsafe {
            checked!(driver, cuDeviceGet(&mut device, ordinal))?;
            checked!(driver, cuDeviceGetAttribute(&mut capability, major, device))?;
            checked!(driver, cuDeviceGetUuid_v2(&mut uuid, device))?;
            created(|context| checked!(driver, cuDevicePrimaryCtxRetain(context, device)))?
        };
        let _context = ContextGuard::new(driver, context)?.relax_capture_mode()?;
        // SAFETY: as above.
        unsafe { checked!(driver, cuMemAlloc_v2(&mut spare_byte, 1))? };
        Ok(Self {
            libraries,
            ordinal,
            capability,
            uuid: uuid.bytes.map(|byte| byte as u8),
            spare_byte: spare_byte as usize,
            context,
            idle_events: Mutex::default(),
            idle_pinned: Mutex::default(),
            pool: memory::create_pool(driver, ordinal),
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

    pub(crate) fn new_stream(&'static self, high_priority: bool) -> Result<OwnedStream> {
        let (driver, flags) = (self.driver(), raw::CU_STREAM_NON_BLOCKING);
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: both are locals, and `created` passes a handle to write.
        let handle = unsafe {
            checked!(driver, cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            let priority = if high_priority { greatest } else { least };
            created(|to| checked!(driver, cuStreamCreateWithPriority(to, flags, priority)))?
        };
        Ok(OwnedStream { gpu: self, stream: Stream(handle) })
    }

    /// Whether work enqueued on `stream` goes into a graph instead of running.
    pub(crate) fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = raw::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: a `Stream` is live, and `status` is an enum to write.
        unsafe { checked!(self.driver(), cuStreamIsCapturing(stream.raw(), &mut status))? };
        Ok(status != raw::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Makes later work on `then` wait for all that is on `first` now.
    pub fn chain(&'static self, first: Stream, then: Stream) -> Result<()> {
        let _context = self.enter()?;
        self.record(first)?.block(then)
    }

    /// An event that happens when all that is now enqueued on `stream` has run.
    pub(crate) fn record(&'static self, stream: Stream) -> Result<Event> {
        let idle = self.idle_events.lock().pop();
        let event = Event { gpu: self, handle: idle.map_or_else(|| self.new_event(), Ok)? };
        // SAFETY: events are never destroyed, and a `Stream` is live.
        unsafe { checked!(self.driver(), cuEventRecord(pointer(event.handle), stream.raw()))? };
        Ok(event)
    }

    /// An event that each replay of the capture under way on `stream` records at this point.
    pub(crate) fn record_in_replays(&'static self, stream: Stream) -> Result<Event> {
        // A pooled one may have been captured, and could then not be queried.
        let event = Event { gpu: self, handle: self.new_event()? };
        let (handle, flags) = (pointer(event.handle), raw::CU_EVENT_RECORD_EXTERNAL);
        // SAFETY: as above.
        unsafe { checked!(self.driver(), cuEventRecordWithFlags(handle, stream.raw(), flags))? };
        Ok(event)
    }

    fn new_event(&self) -> Result<usize> {
        let flags = raw::CU_EVENT_DISABLE_TIMING;
        // SAFETY: `created` passes a handle to write.
        created(|to| unsafe { checked!(self.driver(), cuEventCreate(to, flags)) })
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

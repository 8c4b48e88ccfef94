//! The functions of `cuda.h`: those that the engine binds, then those that only tests call.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Arc;
use std::{process, ptr, slice};

use parking_lot::Mutex;
use ringlet_nccl::raw::*;

use crate::control::{note, setting, violation};
use crate::stream::{
    self, CAPTURE_MODE, CONTEXTS, INVALID_CONTEXT, INVALID_HANDLE, Mark, STREAMS, Task,
    current_device, forbid_during_capture,
};
use crate::{Handles, memory};

const DEVICES: c_int = 2;
const INVALID_VALUE: CUresult = 1;
const INVALID_DEVICE: CUresult = 101;
const NOT_FOUND: CUresult = 500;
/// The words in the argument of `strided.ptx`.
const KERNEL_WORDS: usize = 137;

type Event = Arc<Mutex<Option<Mark>>>;

static EVENTS: Handles<Event> = Handles::new();
static MODULES: Handles<String> = Handles::new();
static GRAPHS: Handles<(Vec<Task>, Vec<Event>)> = Handles::new();
/// Those that the capture under way has recorded as external.
static EXTERNAL: Mutex<Vec<Event>> = Mutex::new(Vec::new());
static POOLS: Handles<i32> = Handles::new();

/// Defines C functions whose bodies give a `Result`. With a table's name, it also proves at
/// compile time that they have the types that the engine binds them by.
macro_rules! export {
    ($table:ident $(+ $extra:ident)*: $(fn $name:ident $arguments:tt $body:block)*) => {
        export! { $(fn $name $arguments $body)* }
        const _: $table = $table { $($name,)* $($extra,)* };
    };
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            #[allow(unused_unsafe)]
            // SAFETY: a body only reads and writes through its pointers as the C header allows.
            $crate::control::exported(stringify!($name), || unsafe { $body })
        }
    )*};
}
pub(crate) use export;

/// # Safety
/// `to` may be written.
pub(crate) unsafe fn give<T>(to: *mut T, value: T) -> Result<(), c_int> {
    // SAFETY: the caller's promise.
    unsafe { to.write(value) };
    Ok(())
}

fn context_of(device: c_int) -> CUcontext {
    ptr::without_provenance_mut(0x100 + device as usize)
}

/// Each process has GPUs of its own, as under `CUDA_VISIBLE_DEVICES`, unless a test says otherwise.
pub(crate) fn uuid_of(device: c_int) -> [u8; 16] {
    let board = setting("board").unwrap_or(process::id() as c_int);
    (u128::from(board as u32) << 32 | device as u128).to_le_bytes()
}

fn event(handle: CUevent) -> Result<Event, CUresult> {
    current_device()?;
    EVENTS.get(handle).ok_or_else(|| violation(INVALID_HANDLE, "an event is not live"))
}

fn enqueue(stream: CUstream, task: impl Fn() + Send + Sync + 'static) -> Result<(), CUresult> {
    stream::find(stream).map(|stream| stream.enqueue(task))
}

export! { Driver:
    fn cuInit(_flags: c_uint) {
        Ok(())
    }
    fn cuGetErrorString(_status: CUresult, text: *mut *const c_char) {
        give(text, c"an error of the fake driver".as_ptr())
    }
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) {
        if (0..DEVICES).contains(&ordinal) { give(device, ordinal) } else { Err(INVALID_DEVICE) }
    }
    fn cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, _device: CUdevice) {
        if which != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR {
            return Err(INVALID_VALUE);
        }
        give(value, setting("capability").unwrap_or(9))
    }
    fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice) {
        give(uuid, CUuuid { bytes: uuid_of(device).map(|byte| byte as c_char) })
    }
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) {
        give(context, context_of(device))
    }
    fn cuCtxGetCurrent(context: *mut CUcontext) {
        give(context, CONTEXTS.with_borrow(|stack| stack.last().map_or(ptr::null_mut(), |&top| context_of(top))))
    }
    fn cuCtxGetDevice(device: *mut CUdevice) {
        give(device, CONTEXTS.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?)
    }
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) {
        current_device()?;
        give(least, 0).and(give(greatest, -5))
    }
    fn cuCtxPushCurrent_v2(context: CUcontext) {
        let device = (0..DEVICES).find(|&device| context_of(device) == context);
        device.map(|device| CONTEXTS.with_borrow_mut(|stack| stack.push(device))).ok_or(INVALID_CONTEXT)
    }
    fn cuCtxPopCurrent_v2(context: *mut CUcontext) {
        let device = current_device()?;
        CONTEXTS.with_borrow_mut(Vec::pop);
        give(context, context_of(device))
    }
    fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode) {
        give(mode, CAPTURE_MODE.replace(*mode))
    }
    fn cuStreamCreateWithPriority(stream: *mut CUstream, _flags: c_uint, priority: c_int) {
        current_device()?;
        note("priority", -priority);
        give(stream, STREAMS.add(Arc::default()))
    }
    fn cuStreamDestroy_v2(stream: CUstream) {
        stream::find(stream).map(|_| drop(STREAMS.remove(stream)))
    }
    fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) {
        give(status, stream::find(stream)?.is_capturing().into())
    }
    fn cuStreamWaitEvent(stream: CUstream, handle: CUevent, _flags: c_uint) {
        let mark = event(handle)?.lock().clone();
        mark.map_or(Ok(()), |mark| stream::find(stream)?.wait_for(mark))
    }
    fn cuEventCreate(event: *mut CUevent, _flags: c_uint) {
        current_device()?;
        give(event, EVENTS.add(Arc::default()))
    }
    fn cuEventRecord(handle: CUevent, stream: CUstream) {
        *event(handle)?.lock() = Some(stream::find(stream)?.mark());
        Ok(())
    }
    fn cuEventRecordWithFlags(handle: CUevent, stream: CUstream, flags: c_uint) {
        if flags != CU_EVENT_RECORD_EXTERNAL || !stream::find(stream)?.is_capturing() {
            return Err(violation(INVALID_VALUE, "an external event was recorded outside a capture"));
        }
        event(handle).map(|event| EXTERNAL.lock().push(event))
    }
    fn cuEventQuery(handle: CUevent) {
        forbid_during_capture("cuEventQuery")?;
        let passed = event(handle)?.lock().as_ref().map_or(Ok(true), Mark::has_passed)?;
        if passed { Ok(()) } else { Err(CUDA_ERROR_NOT_READY) }
    }
    fn cuPointerGetAttribute(value: *mut c_void, which: CUpointer_attribute, at: CUdeviceptr) {
        let device = memory::origin_of(at).map(|(device, _)| device).filter(|_| which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
        give(value.cast(), device.ok_or(INVALID_VALUE)?)
    }
    fn cuMemAlloc_v2(at: *mut CUdeviceptr, bytes: usize) {
        forbid_during_capture("cuMemAlloc")?;
        give(at, memory::allocate(bytes, current_device()?, false))
    }
    fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps) {
        give(pool, POOLS.add((*properties).location.id))
    }
    fn cuMemPoolSetAttribute(pool: CUmemoryPool, _which: CUmemPool_attribute, _value: *mut c_void) {
        POOLS.get(pool).map(drop).ok_or(INVALID_VALUE)
    }
    fn cuMemAllocFromPoolAsync(at: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream) {
        let address = memory::allocate(bytes, POOLS.get(pool).ok_or(INVALID_VALUE)?, true);
        // Until the stream gets here the memory is someone else's.
        enqueue(stream, move || memory::write(address, &vec![0x5A; bytes]))?;
        give(at, address)
    }
    fn cuMemFreeAsync(at: CUdeviceptr, stream: CUstream) {
        // A graph keeps its memory for the next launch.
        if stream::find(stream)?.is_capturing() { Ok(()) } else { enqueue(stream, move || memory::free(at)) }
    }
    fn cuMemHostRegister_v2(host: *mut c_void, bytes: usize, flags: c_uint) {
        current_device()?;
        forbid_during_capture("cuMemHostRegister")?;
        if flags & CU_MEMHOSTREGISTER_DEVICEMAP != 0 {
            memory::register(slice::from_raw_parts_mut(host.cast(), bytes));
        }
        Ok(())
    }
    fn cuMemHostGetDevicePointer_v2(at: *mut CUdeviceptr, host: *mut c_void, _flags: c_uint) {
        give(at, memory::mapping_of(host.addr()).ok_or(INVALID_VALUE)?)
    }
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream) {
        if to.abs_diff(from) < bytes as u64 {
            return Err(violation(INVALID_VALUE, "the two sides of a copy overlap"));
        }
        enqueue(stream, move || memory::write(to, &memory::read(from, bytes)))
    }
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) {
        current_device()?;
        give(module, MODULES.add(CStr::from_ptr(image.cast()).to_string_lossy().into_owned()))
    }
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy();
        let entry = format!(".entry {name}(.param .align 8 .b8 job[{}])", KERNEL_WORDS * 8);
        MODULES.get(module).filter(|source| source.contains(&entry)).ok_or(NOT_FOUND)?;
        give(function, module)
    }
    fn cuLaunchKernel(function: CUfunction, grid: c_uint, _grid_y: c_uint, _grid_z: c_uint,
        block: c_uint, _block_y: c_uint, _block_z: c_uint, _shared_bytes: c_uint, stream: CUstream,
        arguments: *mut *mut c_void, _extra: *mut *mut c_void) {
        MODULES.get(function).filter(|_| grid > 0 && (1..=1024).contains(&block)).ok_or(INVALID_VALUE)?;
        let job = slice::from_raw_parts((*arguments).cast::<u64>(), KERNEL_WORDS).to_vec();
        enqueue(stream, move || memory::strided_copy(&job))
    }
}

export! {
    fn cuMemFree_v2(at: CUdeviceptr) {
        // The real one waits for the GPU. A caching allocator does not.
        memory::free(at);
        Ok(())
    }
    fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const u8, bytes: usize, stream: CUstream) {
        let data = slice::from_raw_parts(from, bytes).to_vec();
        enqueue(stream, move || memory::write(to, &data))
    }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: CUdeviceptr, bytes: usize, stream: CUstream) {
        // As with pageable memory, it returns when the copy is done.
        stream::find(stream)?.synchronize();
        slice::from_raw_parts_mut(to, bytes).copy_from_slice(&memory::read(from, bytes));
        Ok(())
    }
    fn cuStreamSynchronize(stream: CUstream) {
        stream::find(stream).map(|stream| stream.synchronize())
    }
    fn cuStreamBeginCapture_v2(stream: CUstream, _mode: CUstreamCaptureMode) {
        stream::find(stream).map(|stream| stream.begin_capture())
    }
    fn cuStreamEndCapture(stream: CUstream, graph: *mut *mut c_void) {
        give(graph, GRAPHS.add((stream::find(stream)?.end_capture()?, std::mem::take(&mut EXTERNAL.lock()))))
    }
    fn cuGraphLaunch(graph: *mut c_void, stream: CUstream) {
        let (tasks, events) = GRAPHS.get(graph).ok_or(INVALID_HANDLE)?;
        enqueue(stream, move || tasks.iter().for_each(|task| task()))?;
        let end = stream::find(stream)?.mark();
        events.iter().for_each(|event| *event.lock() = Some(end.clone()));
        Ok(())
    }
    fn cuGraphDestroy(graph: *mut c_void) {
        GRAPHS.remove(graph).map(drop).ok_or(INVALID_HANDLE)
    }
}

//! The C declarations of `cuda.h` and `nccl.h` that the engine uses, under their C names.
//!
//! `tests/cuda/test_declarations.py` reads this file and has a C compiler check every item
//! against NVIDIA's headers.
#![allow(unsafe_code, missing_docs, non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uchar, c_uint, c_ushort, c_void};

use libloading::os::unix::Library;

macro_rules! table {
    ($table:ident { $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)* }) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument: $type),*) -> $result,)*
        }

        impl $table {
            /// Fails with the name of the first symbol that is missing.
            ///
            /// # Safety
            /// `library` is the one that this table declares, and is never unloaded.
            pub(crate) unsafe fn bind(library: &Library) -> Result<Self, &'static str> {
                // SAFETY: the caller's promise gives each symbol the declared type, for ever.
                Ok(unsafe {
                    Self { $($name: *library.get(stringify!($name)).or(Err(stringify!($name)))?,)* }
                })
            }
        }
    };
}

pub type CUcontext = *mut c_void;
pub type CUevent = *mut c_void;
pub type CUfunction = *mut c_void;
pub type CUmemoryPool = *mut c_void;
pub type CUmodule = *mut c_void;
pub type CUstream = *mut c_void;
pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUdevice_attribute = c_int;
pub type CUmemPool_attribute = c_int;
pub type CUpointer_attribute = c_int;
pub type CUresult = c_int;
pub type CUstreamCaptureMode = c_int;
pub type CUstreamCaptureStatus = c_int;

pub const CUDA_SUCCESS: CUresult = 0;
pub const CUDA_ERROR_NOT_READY: CUresult = 600;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: CUdevice_attribute = 75;
pub const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub const CU_EVENT_RECORD_EXTERNAL: c_uint = 1;
pub const CU_MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub const CU_MEM_LOCATION_TYPE_DEVICE: c_int = 1;
pub const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
pub const CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: CUmemPool_attribute = 3;
pub const CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: CUmemPool_attribute = 4;
pub const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: CUpointer_attribute = 9;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: CUstreamCaptureMode = 2;
pub const CU_STREAM_CAPTURE_STATUS_NONE: CUstreamCaptureStatus = 0;
pub const CU_STREAM_LEGACY: usize = 1;
pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_STREAM_PER_THREAD: usize = 2;

#[repr(C)]
pub struct CUuuid {
    pub bytes: [c_char; 16],
}

#[repr(C)]
pub struct CUmemLocation {
    pub r#type: c_int,
    pub id: c_int,
}

#[repr(C)]
pub struct CUmemPoolProps {
    pub allocType: c_int,
    pub handleTypes: c_int,
    pub location: CUmemLocation,
    pub win32SecurityAttributes: *mut c_void,
    pub maxSize: usize,
    pub usage: c_ushort,
    pub reserved: [c_uchar; 54],
}

table! { Driver {
    fn cuInit(flags: c_uint) -> CUresult;
    fn cuGetErrorString(status: CUresult, text: *mut *const c_char) -> CUresult;
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> CUresult;
    fn cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, device: CUdevice)
        -> CUresult;
    fn cuDeviceGetUuid_v2(uuid: *mut CUuuid, device: CUdevice) -> CUresult;
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> CUresult;
    fn cuCtxGetCurrent(context: *mut CUcontext) -> CUresult;
    fn cuCtxGetDevice(device: *mut CUdevice) -> CUresult;
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) -> CUresult;
    fn cuCtxPushCurrent_v2(context: CUcontext) -> CUresult;
    fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> CUresult;
    fn cuThreadExchangeStreamCaptureMode(mode: *mut CUstreamCaptureMode) -> CUresult;
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int)
        -> CUresult;
    fn cuStreamDestroy_v2(stream: CUstream) -> CUresult;
    fn cuStreamIsCapturing(stream: CUstream, status: *mut CUstreamCaptureStatus) -> CUresult;
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> CUresult;
    fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> CUresult;
    fn cuEventRecord(event: CUevent, stream: CUstream) -> CUresult;
    fn cuEventRecordWithFlags(event: CUevent, stream: CUstream, flags: c_uint) -> CUresult;
    fn cuEventQuery(event: CUevent) -> CUresult;
    fn cuPointerGetAttribute(value: *mut c_void, which: CUpointer_attribute, at: CUdeviceptr)
        -> CUresult;
    fn cuMemAlloc_v2(at: *mut CUdeviceptr, bytes: usize) -> CUresult;
    fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps) -> CUresult;
    fn cuMemPoolSetAttribute(pool: CUmemoryPool, which: CUmemPool_attribute, value: *mut c_void)
        -> CUresult;
    fn cuMemAllocFromPoolAsync(at: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool,
        stream: CUstream) -> CUresult;
    fn cuMemFreeAsync(at: CUdeviceptr, stream: CUstream) -> CUresult;
    fn cuMemHostRegister_v2(host: *mut c_void, bytes: usize, flags: c_uint) -> CUresult;
    fn cuMemHostGetDevicePointer_v2(at: *mut CUdeviceptr, host: *mut c_void, flags: c_uint)
        -> CUresult;
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream)
        -> CUresult;
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) -> CUresult;
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char)
        -> CUresult;
    fn cuLaunchKernel(function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint, stream: CUstream,
        arguments: *mut *mut c_void, extra: *mut *mut c_void) -> CUresult;
}}

pub type cudaStream_t = *mut c_void;
pub type ncclComm_t = *mut c_void;
pub type ncclDataType_t = c_int;
pub type ncclRedOp_t = c_int;
pub type ncclResult_t = c_int;
pub type ncclScalarResidence_t = c_int;

pub const ncclSuccess: ncclResult_t = 0;
pub const ncclInProgress: ncclResult_t = 7;
pub const ncclSum: ncclRedOp_t = 0;
pub const ncclProd: ncclRedOp_t = 1;
pub const ncclMax: ncclRedOp_t = 2;
pub const ncclMin: ncclRedOp_t = 3;
pub const ncclAvg: ncclRedOp_t = 4;
pub const ncclInt8: ncclDataType_t = 0;
pub const ncclUint8: ncclDataType_t = 1;
pub const ncclInt32: ncclDataType_t = 2;
pub const ncclUint32: ncclDataType_t = 3;
pub const ncclInt64: ncclDataType_t = 4;
pub const ncclUint64: ncclDataType_t = 5;
pub const ncclFloat16: ncclDataType_t = 6;
pub const ncclFloat32: ncclDataType_t = 7;
pub const ncclFloat64: ncclDataType_t = 8;
pub const ncclBfloat16: ncclDataType_t = 9;
pub const ncclFloat8e4m3: ncclDataType_t = 10;
pub const ncclFloat8e5m2: ncclDataType_t = 11;
pub const ncclScalarDevice: ncclScalarResidence_t = 0;
pub const ncclScalarHostImmediate: ncclScalarResidence_t = 1;
pub const NCCL_API_MAGIC: c_uint = 0xcafebeef;
pub const NCCL_CONFIG_UNDEF_INT: c_int = -2147483648;

#[repr(C)]
pub struct ncclUniqueId {
    pub internal: [c_char; 128],
}

/// As of NCCL 2.27. Later releases add fields, and read `size` to learn which they were given.
#[repr(C)]
pub struct ncclConfig_t {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    pub cgaClusterSize: c_int,
    pub minCTAs: c_int,
    pub maxCTAs: c_int,
    pub netName: *const c_char,
    pub splitShare: c_int,
    pub trafficClass: c_int,
    pub commName: *const c_char,
    pub collnetEnable: c_int,
    pub CTAPolicy: c_int,
    pub shrinkShare: c_int,
    pub nvlsCTAs: c_int,
}

table! { NcclVersion {
    fn ncclGetVersion(version: *mut c_int) -> ncclResult_t;
}}

table! { Nccl {
    fn ncclGetErrorString(status: ncclResult_t) -> *const c_char;
    fn ncclGetLastError(comm: ncclComm_t) -> *const c_char;
    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t;
    fn ncclCommInitRankConfig(comm: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int,
        config: *mut ncclConfig_t) -> ncclResult_t;
    fn ncclCommSplit(comm: ncclComm_t, color: c_int, key: c_int, child: *mut ncclComm_t,
        config: *mut ncclConfig_t) -> ncclResult_t;
    fn ncclCommGetAsyncError(comm: ncclComm_t, status: *mut ncclResult_t) -> ncclResult_t;
    fn ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t;
    fn ncclRedOpCreatePreMulSum(op: *mut ncclRedOp_t, factor: *mut c_void, dtype: ncclDataType_t,
        residence: ncclScalarResidence_t, comm: ncclComm_t) -> ncclResult_t;
    fn ncclRedOpDestroy(op: ncclRedOp_t, comm: ncclComm_t) -> ncclResult_t;
    fn ncclGroupStart() -> ncclResult_t;
    fn ncclGroupEnd() -> ncclResult_t;
    fn ncclAllReduce(send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t;
    fn ncclReduce(send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t;
    fn ncclReduceScatter(send: *const c_void, recv: *mut c_void, count: usize,
        dtype: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t)
        -> ncclResult_t;
    fn ncclBroadcast(send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t,
        root: c_int, comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t;
    fn ncclAllGather(send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t;
    fn ncclSend(send: *const c_void, count: usize, dtype: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t;
    fn ncclRecv(recv: *mut c_void, count: usize, dtype: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t) -> ncclResult_t;
}}

//! The functions of `nccl.h`, and the checks of their arguments.
#![allow(unsafe_code, non_upper_case_globals)]

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering::SeqCst};
use std::time::SystemTime;
use std::{env, process, ptr, slice};

use ringlet_kernels::{DType, ReduceOp};
use ringlet_nccl::raw::*;

use crate::comm::{COMMS, CUDA_ERROR, Comm, INVALID_ARGUMENT, INVALID_USAGE, Status, find, refuse};
use crate::control::{note, setting, violation};
use crate::driver::{export, give};
use crate::link::Link;
use crate::operation::{Factor, Function, Operation};
use crate::stream::{self, Stream};

/// By their values in `nccl.h`.
const DTYPES: [DType; 12] = {
    use DType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2]
};
const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg];

/// The calls since this thread's outermost `ncclGroupStart`.
#[derive(Default)]
struct Group {
    depth: usize,
    target: Option<(Arc<Comm>, Arc<Stream>)>,
    operations: Vec<Operation>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// usage/groups: a call that makes or ends a communicator cannot share a group with operations.
fn outside_groups(function: &str) -> Status {
    match GROUP.with_borrow(|group| group.depth) {
        0 => Ok(()),
        _ => refuse(INVALID_USAGE, &format!("{function} was called inside a group")),
    }
}

/// init.cc, parseCommConfig and envConfigOverride. Returns whether the communicator blocks.
fn read_config(config: &ncclConfig_t) -> Result<bool, ncclResult_t> {
    if (config.magic, config.size) != (NCCL_API_MAGIC, size_of_val(config)) {
        refuse(INVALID_ARGUMENT, "a config was not initialised")?;
    }
    let ranges = [
        (config.cgaClusterSize, 0..=c_int::MAX),
        // An unset maximum is the least of all numbers.
        (config.minCTAs, 1..=config.maxCTAs),
        (config.maxCTAs, 1..=c_int::MAX),
        (config.collnetEnable, 0..=1),
        (config.CTAPolicy, 0..=2),
        (config.nvlsCTAs, 1..=c_int::MAX),
    ];
    if !ranges.iter().all(|(value, range)| *value == NCCL_CONFIG_UNDEF_INT || range.contains(value))
    {
        // init.cc, ncclCommInitChildComm: a split's parent is left with pointers to freed flags.
        refuse(INVALID_ARGUMENT, "a config is out of range")?;
    }
    note("maxCTAs", config.maxCTAs.max(0));
    Ok(env::var("NCCL_COMM_BLOCKING").map_or(config.blocking != 0, |text| text == "1"))
}

/// enqueue.cc, hostToDevRedOp: on floats AVG is a PREMUL_SUM by 1/n, rounded to their type.
fn reciprocal(dtype: DType, size: usize) -> Factor {
    if dtype == DType::F64 {
        return Factor::Host((1.0 / size as f64).to_ne_bytes().into());
    }
    let mut bytes = vec![0; dtype.size()];
    ringlet_kernels::narrow(dtype, &(1.0 / size as f32).to_ne_bytes(), &mut bytes);
    Factor::Host(bytes)
}

fn launch(comm: &Arc<Comm>, stream: Arc<Stream>, group: Vec<Operation>) -> Status {
    comm.perform(move |comm| comm.launch(&stream, group))
}

/// The arguments that the collectives and the messages share.
struct Arguments(Function, *const c_void, *const c_void, usize, ncclDataType_t, ncclRedOp_t, c_int);

/// The checks are those of misc/argcheck.cc.
fn submit(arguments: Arguments, comm: ncclComm_t, stream: cudaStream_t) -> Status {
    let Arguments(function, send, recv, count, dtype, op, peer) = arguments;
    let (comm, stream) = (find(comm)?, stream::find(stream).or(Err(CUDA_ERROR))?);
    comm.check_ready()?;
    let bad = |what| violation(INVALID_ARGUMENT, format!("{function:?} got a bad {what}"));
    let dtype = *DTYPES.get(dtype as usize).ok_or_else(|| bad("type"))?;
    let (op, factor) = match (OPS.get(op as usize), comm.premultipliers.lock().get(&op)) {
        (Some(ReduceOp::Avg), _) if dtype.is_float() => {
            (ReduceOp::Sum, Some(reciprocal(dtype, comm.link.size)))
        }
        (Some(&op), _) => (op, None),
        // api/ops: an operator is for the communicator and the type that it was made with.
        (None, Some((made_for, factor))) if *made_for == dtype => {
            (ReduceOp::Sum, Some(factor.clone()))
        }
        _ => return Err(bad("operator")),
    };
    let peer = usize::try_from(peer)
        .ok()
        .filter(|&peer| peer < comm.link.size)
        .ok_or_else(|| bad("rank"))?;
    let (send, recv, count) = (send.addr() as u64, recv.addr() as u64, count * dtype.size());
    let is_captured = stream.is_capturing();
    let operation = Operation { function, send, recv, count, dtype, op, factor, peer, is_captured };
    // usage/inplace.
    if operation.overlaps(&comm.link) {
        return Err(bad("pair of buffers, which overlap"));
    }
    GROUP.with_borrow_mut(|group| {
        if group.depth == 0 {
            return launch(&comm, stream, vec![operation]);
        }
        let (first_comm, first_stream) = group.target.get_or_insert((comm.clone(), stream.clone()));
        // usage/streams allows it, at the price of a dependency between them all.
        if !Arc::ptr_eq(first_comm, &comm) || !Arc::ptr_eq(first_stream, &stream) {
            return refuse(INVALID_USAGE, "a group spans communicators or streams");
        }
        group.operations.push(operation);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_status: ncclResult_t) -> *const c_char {
    c"an error of the fake NCCL".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: ncclComm_t) -> *const c_char {
    c"".as_ptr()
}

export! { NcclVersion:
    fn ncclGetVersion(version: *mut c_int) {
        give(version, setting("version").unwrap_or(22809))
    }
}

export! {
    fn ncclCommRevoke(comm: ncclComm_t, _flags: c_int) {
        find(comm).map(|comm| comm.revoke())
    }
}

export! { Nccl + ncclGetErrorString + ncclGetLastError:
    fn ncclGetUniqueId(id: *mut ncclUniqueId) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!("ringlet-fake-nccl-{}-{now}", process::id());
        let mut internal = [0; 128];
        internal.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as c_char);
        give(id, ncclUniqueId { internal })
    }
    fn ncclCommInitRankConfig(handle: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int,
        config: *mut ncclConfig_t) {
        outside_groups("ncclCommInitRankConfig")?;
        let device = stream::current_device().or(Err(CUDA_ERROR))?;
        let name = CStr::from_bytes_until_nul(&id.internal.map(|byte| byte as u8)).map(|name| name.to_string_lossy().into_owned());
        // init.cc, ncclCommInitRankDev.
        let Some(name) = name.ok().filter(|name| !name.is_empty() && (0..size).contains(&rank)) else {
            return refuse(INVALID_ARGUMENT, "ncclCommInitRankConfig got a bad id or rank");
        };
        let comm = Comm::new(name, Link::new(rank as usize, size as usize), device, read_config(&*config)?);
        give(handle, COMMS.add(comm.clone()))?;
        comm.perform(|comm| comm.init())
    }
    fn ncclCommSplit(comm: ncclComm_t, color: c_int, key: c_int, child: *mut ncclComm_t,
        config: *mut ncclConfig_t) {
        outside_groups("ncclCommSplit")?;
        let (comm, is_blocking) = (find(comm)?, read_config(&*config)?);
        comm.check_ready()?;
        // init.cc, ncclCommInitChildComm: the handle is null until the split's thread writes it.
        let handle: &'static _ = AtomicPtr::from_ptr(child);
        handle.store(ptr::null_mut(), SeqCst);
        let hand_over = |child| handle.store(COMMS.add(child), SeqCst);
        comm.perform(move |comm| comm.split((color, key), is_blocking, hand_over))
    }
    fn ncclCommGetAsyncError(comm: ncclComm_t, status: *mut ncclResult_t) {
        let state = find(comm)?.state();
        give(status, setting("async_error").unwrap_or(state))
    }
    fn ncclCommFinalize(comm: ncclComm_t) {
        outside_groups("ncclCommFinalize")?;
        let comm = find(comm)?;
        comm.check_ready()?;
        comm.perform(|comm| {
            comm.finalize();
            Ok(())
        })
    }
    fn ncclCommDestroy(comm: ncclComm_t) {
        find(comm)?.destroy().map(|()| drop(COMMS.remove(comm)))
    }
    fn ncclCommAbort(comm: ncclComm_t) {
        find(comm).map(|comm| comm.abort()).map(|()| drop(COMMS.remove(comm)))
    }
    fn ncclRedOpCreatePreMulSum(op: *mut ncclRedOp_t, factor: *mut c_void, dtype: ncclDataType_t,
        residence: ncclScalarResidence_t, comm: ncclComm_t) {
        static NEXT: AtomicI32 = AtomicI32::new(OPS.len() as i32);
        let dtype = *DTYPES.get(dtype as usize).ok_or(INVALID_ARGUMENT)?;
        let factor = match residence {
            ncclScalarDevice => Factor::Device(factor.addr() as u64),
            _ => Factor::Host(slice::from_raw_parts(factor.cast(), dtype.size()).to_vec()),
        };
        let made = NEXT.fetch_add(1, SeqCst);
        let comm = find(comm)?;
        comm.check_ready()?;
        comm.premultipliers.lock().insert(made, (dtype, factor));
        give(op, made)
    }
    fn ncclRedOpDestroy(op: ncclRedOp_t, comm: ncclComm_t) {
        let comm = find(comm)?;
        comm.check_ready()?;
        // enqueue.cc, ncclRedOpDestroy.
        match comm.premultipliers.lock().remove(&op) {
            Some(_) => Ok(()),
            None => refuse(INVALID_ARGUMENT, "an operator is not live"),
        }
    }
    fn ncclGroupStart() {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    }
    fn ncclGroupEnd() {
        // group.cc, ncclGroupEndInternal.
        match GROUP.take() {
            Group { depth: 0, .. } => refuse(INVALID_USAGE, "ncclGroupEnd had no ncclGroupStart"),
            Group { depth: 1, target, operations } => target.map_or(Ok(()), |(comm, stream)| launch(&comm, stream, operations)),
            group => {
                GROUP.set(Group { depth: group.depth - 1, ..group });
                Ok(())
            }
        }
    }
    fn ncclAllReduce(send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t) {
        submit(Arguments(Function::AllReduce, send, recv, count, dtype, op, 0), comm, stream)
    }
    fn ncclReduce(send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t,
        op: ncclRedOp_t, root: c_int, comm: ncclComm_t, stream: cudaStream_t) {
        submit(Arguments(Function::Reduce, send, recv, count, dtype, op, root), comm, stream)
    }
    fn ncclReduceScatter(send: *const c_void, recv: *mut c_void, count: usize,
        dtype: ncclDataType_t, op: ncclRedOp_t, comm: ncclComm_t, stream: cudaStream_t) {
        submit(Arguments(Function::ReduceScatter, send, recv, count, dtype, op, 0), comm, stream)
    }
    fn ncclBroadcast(send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t,
        root: c_int, comm: ncclComm_t, stream: cudaStream_t) {
        submit(Arguments(Function::Broadcast, send, recv, count, dtype, 0, root), comm, stream)
    }
    fn ncclAllGather(send: *const c_void, recv: *mut c_void, count: usize, dtype: ncclDataType_t,
        comm: ncclComm_t, stream: cudaStream_t) {
        submit(Arguments(Function::AllGather, send, recv, count, dtype, 0, 0), comm, stream)
    }
    fn ncclSend(send: *const c_void, count: usize, dtype: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t) {
        submit(Arguments(Function::Send, send, send, count, dtype, 0, peer), comm, stream)
    }
    fn ncclRecv(recv: *mut c_void, count: usize, dtype: ncclDataType_t, peer: c_int,
        comm: ncclComm_t, stream: cudaStream_t) {
        submit(Arguments(Function::Recv, recv, recv, count, dtype, 0, peer), comm, stream)
    }
}

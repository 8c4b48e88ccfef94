//! The functions of `nccl.h`, for blocking communicators.
#![allow(unsafe_code, non_upper_case_globals)]

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};
use std::{process, slice, thread};

use parking_lot::Mutex;
use ringlet_kernels::{DType, ReduceOp};
use ringlet_nccl::raw::*;

use crate::Handles;
use crate::control::{setting, violation};
use crate::driver::{export, give};
use crate::link::{Channel, Link};
use crate::operation::{self, Factor, Function, Operation};
use crate::stream::{self, Mark, Stream};

const CUDA_ERROR: ncclResult_t = 1;
const SYSTEM_ERROR: ncclResult_t = 2;
const INTERNAL_ERROR: ncclResult_t = 3;
const INVALID_ARGUMENT: ncclResult_t = 4;
const INVALID_USAGE: ncclResult_t = 5;

/// By their values in `nccl.h`.
const DTYPES: [DType; 12] = {
    use DType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2]
};
const OPS: [ReduceOp; 5] =
    [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg];

pub(crate) static COMMS: Handles<Arc<Comm>> = Handles::new();

pub(crate) struct Comm {
    link: Link,
    premultipliers: Mutex<BTreeMap<ncclRedOp_t, (DType, Factor)>>,
    /// The peers that it has connected to, and for what.
    connected: Mutex<HashSet<(usize, u8)>>,
    /// NCCL runs a communicator's operations in order, whatever their streams.
    latest: Mutex<Option<Mark>>,
    threads_inside: AtomicUsize,
}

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

fn refuse(status: ncclResult_t, what: &str) -> Result<(), ncclResult_t> {
    Err(violation(status, what))
}

fn outside_groups(function: &str) -> Result<(), ncclResult_t> {
    match GROUP.with_borrow(|group| group.depth) {
        0 => Ok(()),
        _ => refuse(INVALID_USAGE, &format!("{function} was called inside a group")),
    }
}

fn find(comm: ncclComm_t) -> Result<Arc<Comm>, ncclResult_t> {
    COMMS.get(comm).ok_or_else(|| violation(INVALID_ARGUMENT, "a communicator is not live"))
}

impl Comm {
    /// As NCCL does, it makes the host wait for the peers at the first use of each connection.
    fn connect(&self, operations: &[Operation]) -> Option<()> {
        let mut awaited = Vec::new();
        for operation in operations {
            let (peers, ours, theirs) = match (operation.function, operation.peer) {
                (Function::Send, to) => {
                    (to..to + 1, Channel::ConnectSender, Channel::ConnectReceiver)
                }
                (Function::Recv, from) => {
                    (from..from + 1, Channel::ConnectReceiver, Channel::ConnectSender)
                }
                _ => (0..self.link.size, Channel::ConnectCollectives, Channel::ConnectCollectives),
            };
            for peer in peers.filter(|&peer| self.connected.lock().insert((peer, ours as u8))) {
                self.link.post(peer, ours, &[]);
                awaited.push((peer, theirs));
            }
        }
        awaited
            .into_iter()
            .try_for_each(|(peer, channel)| self.link.receive(peer, channel).map(drop))
    }

    fn launch(
        self: Arc<Self>,
        stream: &Arc<Stream>,
        group: Vec<Operation>,
    ) -> Result<(), ncclResult_t> {
        let to_self = |function| {
            group
                .iter()
                .filter(|one| one.function == function && one.peer == self.link.rank)
                .count()
        };
        if to_self(Function::Send) != to_self(Function::Recv) {
            return refuse(INVALID_USAGE, "a message to self has no other half in its group");
        }
        if self.threads_inside.fetch_add(1, SeqCst) > 0 {
            violation(0, "two threads used one communicator at once");
        }
        let connected = self.connect(&group);
        if let Some(millis) = setting("launch_millis").filter(|_| connected.is_some()) {
            thread::sleep(Duration::from_millis(millis as u64));
            if self.link.is_stopped() {
                violation(0, "a communicator was stopped under a thread that waited for no peer");
            }
        }
        self.threads_inside.fetch_sub(1, SeqCst);
        connected.filter(|()| !self.link.is_stopped()).ok_or(INTERNAL_ERROR)?;

        let mut latest = self.latest.lock();
        let live = !stream.is_capturing();
        if let Some(earlier) = latest.clone().filter(|_| live) {
            stream.wait_for(earlier).or(Err(CUDA_ERROR))?;
        }
        let comm = self.clone();
        stream.enqueue(move || {
            if operation::run(&comm.link, &group).is_none() {
                // An aborted kernel takes a while to end, and uses its memory until then.
                thread::sleep(Duration::from_millis(5));
                operation::spoil(&comm.link, &group);
            }
        });
        if live {
            *latest = Some(stream.mark());
        }
        Ok(())
    }

    fn await_kernels(&self) {
        let latest = self.latest.lock().clone();
        if let Some(Mark::Live(signal)) = latest {
            signal.wait();
        }
    }
}

fn free(handle: ncclComm_t, abort: bool) -> Result<(), ncclResult_t> {
    let comm = find(handle)?;
    if comm.threads_inside.load(SeqCst) > 0 {
        violation(0, "a communicator was freed while another thread was using it");
    }
    if abort {
        comm.link.stop();
    } else if !comm.premultipliers.lock().is_empty() {
        violation(0, "a PREMUL_SUM operator was never destroyed");
    }
    comm.await_kernels();
    COMMS.remove(handle);
    Ok(())
}

/// The arguments that the collectives and the messages share.
struct Arguments(Function, *const c_void, *const c_void, usize, ncclDataType_t, ncclRedOp_t, c_int);

fn submit(
    arguments: Arguments,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> Result<(), ncclResult_t> {
    let Arguments(function, send, recv, count, dtype, op, peer) = arguments;
    let (comm, stream) = (find(comm)?, stream::find(stream).or(Err(CUDA_ERROR))?);
    let bad = |what| violation(INVALID_ARGUMENT, format!("{function:?} got a bad {what}"));
    let dtype = *DTYPES.get(dtype as usize).ok_or_else(|| bad("type"))?;
    let (op, factor) = match (OPS.get(op as usize), comm.premultipliers.lock().get(&op)) {
        (Some(&op), _) => (op, None),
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
    let operation = Operation { function, send, recv, count, dtype, op, factor, peer };
    if operation.overlaps(&comm.link) {
        return Err(bad("pair of buffers, which overlap"));
    }
    GROUP.with_borrow_mut(|group| {
        if group.depth == 0 {
            return comm.launch(&stream, vec![operation]);
        }
        let (first_comm, first_stream) = group.target.get_or_insert((comm.clone(), stream.clone()));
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

export! { Nccl + ncclGetErrorString + ncclGetLastError:
    fn ncclGetUniqueId(id: *mut ncclUniqueId) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = format!("ringlet-fake-nccl-{}-{now}", process::id());
        let mut internal = [0; 128];
        internal.iter_mut().zip(name.bytes()).for_each(|(slot, byte)| *slot = byte as c_char);
        give(id, ncclUniqueId { internal })
    }
    fn ncclCommInitRank(comm: *mut ncclComm_t, size: c_int, id: ncclUniqueId, rank: c_int) {
        outside_groups("ncclCommInitRank")?;
        stream::current_device().or(Err(CUDA_ERROR))?;
        let name = CStr::from_bytes_until_nul(&id.internal.map(|byte| byte as u8)).map(|name| name.to_string_lossy().into_owned());
        let Some(name) = name.ok().filter(|name| !name.is_empty() && (0..size).contains(&rank)) else {
            return refuse(INVALID_ARGUMENT, "ncclCommInitRank got a bad id or rank");
        };
        let link = Link::join(&name, rank as usize, size as usize).or(Err(SYSTEM_ERROR))?;
        let (premultipliers, connected, latest, threads_inside) = Default::default();
        give(comm, COMMS.add(Arc::new(Comm { link, premultipliers, connected, latest, threads_inside })))
    }
    fn ncclCommGetAsyncError(comm: ncclComm_t, status: *mut ncclResult_t) {
        find(comm)?;
        give(status, setting("async_error").unwrap_or(ncclSuccess))
    }
    fn ncclCommFinalize(comm: ncclComm_t) {
        outside_groups("ncclCommFinalize")?;
        find(comm).map(|comm| comm.await_kernels())
    }
    fn ncclCommDestroy(comm: ncclComm_t) {
        free(comm, false)
    }
    fn ncclCommRevoke(comm: ncclComm_t, _flags: c_int) {
        let comm = find(comm)?;
        comm.link.stop();
        comm.await_kernels();
        Ok(())
    }
    fn ncclCommAbort(comm: ncclComm_t) {
        free(comm, true)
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
        find(comm)?.premultipliers.lock().insert(made, (dtype, factor));
        give(op, made)
    }
    fn ncclRedOpDestroy(op: ncclRedOp_t, comm: ncclComm_t) {
        match find(comm)?.premultipliers.lock().remove(&op) {
            Some(_) => Ok(()),
            None => refuse(INVALID_ARGUMENT, "an operator is not live"),
        }
    }
    fn ncclGroupStart() {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    }
    fn ncclGroupEnd() {
        match GROUP.take() {
            Group { depth: 0, .. } => refuse(INVALID_USAGE, "ncclGroupEnd had no ncclGroupStart"),
            Group { depth: 1, target, operations } => target.map_or(Ok(()), |(comm, stream)| comm.launch(&stream, operations)),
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

//! An NCCL communicator.
//!
//! It is a blocking one, because a non-blocking one starts a thread for every call, which triples
//! the host's cost. A thread may therefore be stuck inside NCCL, waiting for a peer, when the
//! communicator must go. `ncclCommAbort` would free it under that thread, so `ncclCommRevoke`
//! gets the thread out first. That is a last resort: it stops NCCL's proxy, which a thread that is
//! still connecting or launching goes on to use.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::{OpType, RankInfo};
use ringlet_work::{Deadline, Error, Result, UNINTERRUPTED};
use smallvec::SmallVec;

use super::checked::checked;
use super::gpu::{created, pointer};
use super::{Gpu, Libraries, Stream, raw};
use crate::wait::poll;

/// A thread that stays in NCCL for this long after a fault is taken to be stuck. It is far more
/// than connecting takes once the peers are there.
const ENQUEUE_TAKES: Duration = Duration::from_secs(2);

/// What the ranks of a new communicator find each other by.
#[derive(Clone, Copy)]
pub(crate) struct UniqueId(pub(crate) [u8; size_of::<raw::ncclUniqueId>()]);

impl UniqueId {
    pub(crate) fn new(libraries: &Libraries) -> Result<Self> {
        let mut id = raw::ncclUniqueId { internal: [0; _] };
        // SAFETY: `id` is a local of the declared type.
        unsafe { checked!(libraries.nccl, ncclGetUniqueId(&mut id))? };
        Ok(Self(id.internal.map(|byte| byte as u8)))
    }
}

/// How a step reduces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Builtin(raw::ncclRedOp_t),
    /// PREMUL_SUM, with the bytes of a factor of the step's own type.
    TimesScalar([u8; 8]),
    /// PREMUL_SUM, with the device address of a factor of the step's own type.
    TimesElement(usize),
}

impl Operator {
    /// Whether it multiplies each input by a factor.
    pub(crate) fn scales(self) -> bool {
        !matches!(self, Self::Builtin(op) if op != raw::ncclAvg)
    }
}

/// The arguments of one NCCL call. Those that its function lacks are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Step {
    /// One that NCCL has a function for.
    pub(crate) op_type: OpType,
    pub(crate) send: usize,
    pub(crate) recv: usize,
    pub(crate) count: usize,
    pub(crate) dtype: raw::ncclDataType_t,
    pub(crate) operator: Operator,
    /// The root or the peer, as a rank of the communicator.
    pub(crate) peer: usize,
}

pub(crate) struct Comm {
    gpu: &'static Gpu,
    handle: usize,
    /// Held by the one thread that may pass `handle` to NCCL, other than to revoke it.
    lock: Mutex<()>,
    /// Set by the thread that frees the communicator, before it takes the lock to do so.
    retired: AtomicBool,
}

impl Comm {
    /// Returns when all ranks have joined, and cannot be interrupted.
    pub(crate) fn join(gpu: &'static Gpu, id: UniqueId, rank_info: RankInfo) -> Result<Self> {
        let _context = gpu.enter()?.relax_capture_mode()?;
        let id = raw::ncclUniqueId { internal: id.0.map(|byte| byte as _) };
        let (nccl, size, rank) =
            (&gpu.libraries.nccl, rank_info.size as i32, rank_info.rank as i32);
        // SAFETY: `created` passes a handle to write.
        let handle = created(|to| unsafe { checked!(nccl, ncclCommInitRank(to, size, id, rank)) })?;
        let comm = Self { gpu, handle, lock: Mutex::new(()), retired: AtomicBool::new(false) };
        // SAFETY: no other thread has the communicator yet.
        unsafe { comm.settle("ncclCommInitRank", || Ok(()))? };
        Ok(comm)
    }

    fn nccl(&self) -> &'static raw::Nccl {
        &self.gpu.libraries.nccl
    }

    fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Acquire)
    }

    fn check_live(&self) -> Result<()> {
        if self.is_retired() {
            return Err(Error::System("the NCCL communicator has been closed".to_owned()));
        }
        Ok(())
    }

    /// Enqueues `steps` as one operation. It waits for the peers where NCCL has yet to connect.
    ///
    /// # Safety
    /// The steps' memory is this GPU's until they have run, or the communicator is aborted.
    pub(crate) unsafe fn enqueue(&self, steps: &[Step], stream: Stream) -> Result<()> {
        let _lock = self.lock.lock();
        self.check_live()?;
        let nccl = self.nccl();
        let mut made = SmallVec::new();
        // SAFETY: the lock is held and the communicator is live. The caller vouches for the memory.
        // A group that was opened is closed on every path, and the operators outlive it.
        unsafe {
            let mut call_all =
                || steps.iter().try_for_each(|step| self.call(step, stream, &mut made));
            let called = if steps.len() > 1 {
                checked!(nccl, ncclGroupStart())?;
                call_all().and(checked!(nccl, ncclGroupEnd()))
            } else {
                call_all()
            };
            called.and_then(|()| self.settle("an NCCL call", || self.check_live()))?;
            made.into_iter()
                .try_for_each(|op| checked!(nccl, ncclRedOpDestroy(op, pointer(self.handle))))
        }
    }

    /// # Safety
    /// As for `enqueue`, with the lock held.
    unsafe fn call(&self, step: &Step, on: Stream, made: &mut SmallVec<[i32; 1]>) -> Result<()> {
        let (nccl, comm, on) = (self.nccl(), pointer(self.handle), on.raw());
        let Step { count, dtype, .. } = *step;
        let (send, recv, peer) = (pointer(step.send), pointer(step.recv), step.peer as i32);
        // SAFETY: the caller's promise. NCCL reads a factor on the host before it returns.
        unsafe {
            let mut premultiply = |factor, residence| {
                let mut op = 0;
                checked!(nccl, ncclRedOpCreatePreMulSum(&mut op, factor, dtype, residence, comm))?;
                made.push(op);
                Ok::<_, Error>(op)
            };
            let op = match step.operator {
                Operator::Builtin(op) => op,
                Operator::TimesElement(at) => premultiply(pointer(at), raw::ncclScalarDevice)?,
                Operator::TimesScalar(mut bytes) => {
                    premultiply(bytes.as_mut_ptr().cast(), raw::ncclScalarHostImmediate)?
                }
            };
            match step.op_type {
                OpType::AllReduce => {
                    checked!(nccl, ncclAllReduce(send, recv, count, dtype, op, comm, on))
                }
                OpType::Reduce => {
                    checked!(nccl, ncclReduce(send, recv, count, dtype, op, peer, comm, on))
                }
                OpType::ReduceScatter => {
                    checked!(nccl, ncclReduceScatter(send, recv, count, dtype, op, comm, on))
                }
                OpType::Broadcast => {
                    checked!(nccl, ncclBroadcast(send, recv, count, dtype, peer, comm, on))
                }
                OpType::AllGather => {
                    checked!(nccl, ncclAllGather(send, recv, count, dtype, comm, on))
                }
                OpType::Send => checked!(nccl, ncclSend(send, count, dtype, peer, comm, on)),
                OpType::Recv => checked!(nccl, ncclRecv(recv, count, dtype, peer, comm, on)),
                _ => Err(Error::bug()),
            }
        }
    }

    /// # Safety
    /// The communicator is live, and no other thread is using it.
    unsafe fn status(&self) -> Result<raw::ncclResult_t> {
        let mut status = raw::ncclSuccess;
        // SAFETY: the caller's promise; `status` is a local.
        unsafe { checked!(self.nccl(), ncclCommGetAsyncError(pointer(self.handle), &mut status))? };
        Ok(status)
    }

    /// Waits, while `check` allows, for the last call to leave `ncclInProgress`: until then it is
    /// not on its stream.
    ///
    /// # Safety
    /// As for `status`.
    unsafe fn settle(&self, what: &str, check: impl Fn() -> Result<()>) -> Result<()> {
        // SAFETY: the caller's promise.
        let ended = || match unsafe { self.status() } {
            Ok(raw::ncclInProgress) => check().err().map(Err),
            status => Some(status.and_then(|status| self.nccl().check(what, status))),
        };
        let wait = || poll(Deadline::after(Duration::MAX), UNINTERRUPTED, ended);
        ended().or_else(wait).unwrap_or(Ok(()))
    }

    /// Fails if NCCL has met an error in the background. It never waits.
    pub(crate) fn check_health(&self) -> Result<()> {
        let Some(_lock) = self.lock.try_lock().filter(|_| !self.is_retired()) else {
            return Ok(());
        };
        // SAFETY: the lock is held and the communicator is live.
        self.nccl().check("an operation in flight", unsafe { self.status()? })
    }

    /// Stops the communicator's kernels and frees it. It returns only when every CUDA graph that
    /// holds one of its calls is gone, so call it on a thread that can be left waiting.
    pub(crate) fn abort(&self) -> Result<()> {
        if self.retired.swap(true, Ordering::AcqRel) {
            return Ok(());
        }
        let _context = self.gpu.enter()?.relax_capture_mode()?;
        let (nccl, comm) = (self.nccl(), pointer(self.handle));
        let _lock = self.lock.try_lock_for(ENQUEUE_TAKES).unwrap_or_else(|| {
            // SAFETY: only this thread frees the communicator, and has not yet.
            unsafe { (nccl.ncclCommRevoke)(comm, raw::NCCL_REVOKE_DEFAULT) };
            self.lock.lock()
        });
        // SAFETY: the lock is held, and whoever takes it later finds `retired` set.
        unsafe { checked!(nccl, ncclCommAbort(comm)) }
    }

    /// Frees an idle communicator after its last bytes have left this host. It may wait for the
    /// peers, and for graphs as `abort` does.
    pub(crate) fn destroy(&self) -> Result<()> {
        let _lock = self.lock.lock();
        if self.retired.swap(true, Ordering::AcqRel) {
            return Ok(());
        }
        let _context = self.gpu.enter()?.relax_capture_mode()?;
        let (nccl, comm) = (self.nccl(), pointer(self.handle));
        // SAFETY: the lock is held, and whoever takes it later finds `retired` set.
        unsafe {
            checked!(nccl, ncclCommFinalize(comm))?;
            // An error in the background leaves the communicator to be freed all the same.
            let finalized = self.settle("ncclCommFinalize", || Ok(()));
            checked!(nccl, ncclCommDestroy(comm)).and(finalized)
        }
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if self.gpu.libraries.check_process().is_ok()
            && let Err(error) = self.abort()
        {
            log::warn!("{error}");
        }
    }
}

//! An NCCL communicator, used as NCCL's guide to fault tolerance asks.
//!
//! It is non-blocking, so no call waits for a peer inside NCCL: what takes time goes on in a thread
//! of NCCL's, which the caller polls and `ncclCommAbort` stops. Every call is made under a lock,
//! and none once the communicator is retired. So no thread is inside NCCL when it is aborted, and
//! nothing is launched on it while it is freed.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringlet_call::{OpType, RankInfo};
use ringlet_work::{Deadline, Error, Interrupt, Result, UNINTERRUPTED};
use smallvec::SmallVec;

use super::checked::checked;
use super::gpu::pointer;
use super::{Config, Gpu, Libraries, Stream, raw};
use crate::wait::poll;

/// NCCL's thread launches a kernel in less, and the shortest sleep would double that.
const LAUNCH_TAKES: Duration = Duration::from_micros(200);
/// Only a blocking communicator, which a user must ask for, keeps a thread in NCCL for this long.
const STUCK_AFTER: Duration = Duration::from_secs(10);

/// What ends the wait for a call that NCCL has begun. After that it can only be aborted.
#[derive(Clone, Copy)]
pub(crate) struct Patience<'a> {
    pub(crate) check: &'a dyn Fn() -> Result<()>,
    pub(crate) interrupt: Interrupt<'a>,
}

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

/// The caller makes one init, split or enqueue at a time. Other threads may check or abort it.
pub(crate) struct Comm {
    gpu: &'static Gpu,
    config: Config,
    /// Null until NCCL has stored it, which in a split it does from its own thread.
    handle: Box<AtomicPtr<c_void>>,
    /// Held by the one thread that may pass `handle` to NCCL. It guards the child of a split that
    /// has not ended, which must be aborted after its parent.
    lock: Mutex<Option<Box<Self>>>,
    /// Set by the thread that frees the communicator, before it takes the lock to do so.
    retired: AtomicBool,
}

impl Comm {
    /// One that NCCL knows nothing of yet.
    pub(crate) fn new(gpu: &'static Gpu, config: Config) -> Self {
        let (handle, lock, retired) = Default::default();
        Self { gpu, config, handle, lock, retired }
    }

    fn nccl(&self) -> &'static raw::Nccl {
        &self.gpu.libraries.nccl
    }

    fn handle(&self) -> raw::ncclComm_t {
        self.handle.load(Ordering::Acquire)
    }

    /// Runs `calls` unless the communicator is retired, and keeps it from being freed meanwhile.
    fn while_live<T>(&self, calls: impl FnOnce(&mut Option<Box<Self>>) -> Result<T>) -> Result<T> {
        let mut child = self.lock.lock();
        if self.retired.load(Ordering::Acquire) {
            return Err(Error::System("the NCCL communicator has been closed".to_owned()));
        }
        calls(&mut child)
    }

    /// Returns when all ranks have joined.
    pub(crate) fn init(&self, id: UniqueId, at: RankInfo, patience: Patience<'_>) -> Result<()> {
        let _context = self.gpu.enter()?.relax_capture_mode()?;
        let id = raw::ncclUniqueId { internal: id.0.map(|byte| byte as _) };
        let (to, size, rank) = (self.handle.as_ptr(), at.size as i32, at.rank as i32);
        // SAFETY: the handle and the config's strings live until the communicator is freed.
        self.while_live(|_| unsafe {
            checked!(
                self.nccl(),
                ncclCommInitRankConfig(to, size, id, rank, &mut self.config.raw())
            )
        })?;
        self.settle("ncclCommInitRankConfig", patience)
    }

    /// Makes a communicator of the ranks that pass one color, in the order of their keys. Every
    /// rank calls it, with no operation outstanding.
    ///
    /// All have a color, since NCCL crashes if a split with `NCCL_SPLIT_NOCOLOR` fails or is aborted.
    pub(crate) fn split(
        &self,
        (color, key): (usize, usize),
        config: Config,
        patience: Patience<'_>,
    ) -> Result<Self> {
        let _context = self.gpu.enter()?.relax_capture_mode()?;
        let (color, key) = (color as i32, key as i32);
        self.while_live(|child| {
            let child = child.insert(Box::new(Self::new(self.gpu, config)));
            let (to, config) = (child.handle.as_ptr(), &mut child.config.raw());
            // SAFETY: it is live, and holds the child until the split has ended or is aborted.
            unsafe { checked!(self.nccl(), ncclCommSplit(self.handle(), color, key, to, config)) }
        })?;
        self.settle("ncclCommSplit", patience)?;
        let child = self.while_live(|child| Ok(child.take()))?;
        let child = child.filter(|it| !it.handle().is_null()).ok_or_else(Error::bug)?;
        child.settle("ncclCommSplit", patience).map(|()| *child)
    }

    /// Enqueues `steps` as one operation. It waits for the peers where NCCL has yet to connect.
    ///
    /// # Safety
    /// The steps' memory is this GPU's until they have run, or the communicator is aborted.
    pub(crate) unsafe fn enqueue(
        &self,
        steps: &[Step],
        stream: Stream,
        patience: Patience<'_>,
    ) -> Result<()> {
        let (nccl, mut made) = (self.nccl(), SmallVec::new());
        // SAFETY: it is live, the caller vouches for the memory, and a group that was opened is
        // closed on every path.
        self.while_live(|_| unsafe {
            let mut call_all =
                || steps.iter().try_for_each(|step| self.call(step, stream, &mut made));
            if steps.len() <= 1 {
                return call_all();
            }
            checked!(nccl, ncclGroupStart())?;
            call_all().and(checked!(nccl, ncclGroupEnd()))
        })?;
        self.settle("an NCCL call", patience)?;
        made.into_iter().try_for_each(|op| {
            // SAFETY: it is live, and the call that used the operator has been launched.
            self.while_live(|_| unsafe { checked!(nccl, ncclRedOpDestroy(op, self.handle())) })
        })
    }

    /// # Safety
    /// As for `enqueue`, with the lock held.
    unsafe fn call(&self, step: &Step, on: Stream, made: &mut SmallVec<[i32; 1]>) -> Result<()> {
        let (nccl, comm, on) = (self.nccl(), self.handle(), on.raw());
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

    /// Whether the last call has ended. Until then it is not on its stream, and no other may be
    /// made. It fails if NCCL has met an error in the background.
    ///
    /// # Safety
    /// The communicator is live, and the lock is held.
    unsafe fn is_settled(&self, what: &str) -> Result<bool> {
        let mut status = raw::ncclSuccess;
        // SAFETY: the caller's promise; `status` is a local.
        unsafe { checked!(self.nccl(), ncclCommGetAsyncError(self.handle(), &mut status))? };
        self.nccl().check(what, status).map(|()| status == raw::ncclSuccess)
    }

    /// Waits for the last call to end. The lock is free between looks, so an abort gets in.
    fn settle(&self, what: &str, Patience { check, interrupt }: Patience<'_>) -> Result<()> {
        // SAFETY: it is live, and the lock is held.
        let is_settled = || self.while_live(|_| unsafe { self.is_settled(what) });
        let start = Instant::now();
        while start.elapsed() < LAUNCH_TAKES {
            if is_settled()? {
                return Ok(());
            }
            thread::yield_now();
        }
        let ended = || match is_settled() {
            Ok(false) => check().err().map(Err),
            outcome => Some(outcome.map(drop)),
        };
        poll(Deadline::after(Duration::MAX), interrupt, ended).unwrap_or(Ok(()))
    }

    /// Fails if NCCL has met an error in the background. It never waits.
    pub(crate) fn check_health(&self) -> Result<()> {
        let is_live = |_: &_| !self.retired.load(Ordering::Acquire) && !self.handle().is_null();
        let Some(_lock) = self.lock.try_lock().filter(is_live) else { return Ok(()) };
        // SAFETY: it is live, and the lock is held.
        unsafe { self.is_settled("an operation in flight") }.map(drop)
    }

    /// Stops the communicator's kernels and frees it. It returns only when every CUDA graph that
    /// holds one of its calls is gone, so call it on a thread that can be left waiting.
    /// `if_stuck` is told if another thread does not leave NCCL.
    pub(crate) fn abort(&self, if_stuck: impl FnOnce()) -> Result<()> {
        if self.retired.swap(true, Ordering::AcqRel) {
            return Ok(());
        }
        let _context = self.gpu.enter()?.relax_capture_mode()?;
        let lock = self.lock.try_lock_for(STUCK_AFTER);
        let wait_on = || {
            if_stuck();
            self.lock.lock()
        };
        // The lock is not kept, since whoever takes it from now on finds `retired` set.
        let _child = lock.unwrap_or_else(wait_on).take();
        if self.handle().is_null() {
            return Ok(());
        }
        // SAFETY: no other thread is in NCCL with the handle, or will be.
        unsafe { checked!(self.nccl(), ncclCommAbort(self.handle())) }
    }

    /// Frees an idle communicator after its last bytes have left this host, or aborts it if that
    /// takes until `deadline`. It may wait for this host's other ranks to free theirs or end.
    pub(crate) fn destroy(&self, deadline: Deadline) -> Result<()> {
        let _context = self.gpu.enter()?.relax_capture_mode()?;
        let (nccl, what) = (self.nccl(), "ncclCommFinalize");
        let late = || Error::System(format!("{what} did not end in {:?}", deadline.allowed()));
        let check = &|| if deadline.expired() { Err(late()) } else { Ok(()) };
        // SAFETY: it is live, and the lock is held.
        let finalize = |_: &mut _| unsafe {
            let is_idle = !self.handle().is_null() && self.is_settled(what)?;
            is_idle.then(|| checked!(nccl, ncclCommFinalize(self.handle()))).transpose()
        };
        let finalized = self.while_live(finalize).and_then(|begun| {
            begun
                .map(|()| self.settle(what, Patience { check, interrupt: UNINTERRUPTED }))
                .transpose()
        });
        if finalized != Ok(Some(())) {
            return self.abort(|| ()).and(finalized.map(drop));
        }
        self.while_live(|_| Ok(self.retired.swap(true, Ordering::AcqRel)))?;
        // SAFETY: no other thread is in NCCL with the handle, or will be.
        unsafe { checked!(nccl, ncclCommDestroy(self.handle())) }
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if self.gpu.libraries.check_process().is_ok()
            && let Err(error) = self.abort(|| ())
        {
            log::warn!("{error}");
        }
    }
}

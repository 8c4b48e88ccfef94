//! A communicator's life, from its init to its end, and the rules of each state.
#![allow(non_upper_case_globals)]

use std::collections::{BTreeMap, HashSet};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_kernels::DType;
use ringlet_nccl::raw::{ncclComm_t, ncclInProgress, ncclRedOp_t, ncclResult_t, ncclSuccess};

use crate::Handles;
use crate::control::{note, setting, violation};
use crate::driver::uuid_of;
use crate::link::{Channel, Link};
use crate::operation::{self, Factor, Function, Operation};
use crate::stream::{Mark, Stream};

pub(crate) const CUDA_ERROR: ncclResult_t = 1;
const SYSTEM_ERROR: ncclResult_t = 2;
const INTERNAL_ERROR: ncclResult_t = 3;
pub(crate) const INVALID_ARGUMENT: ncclResult_t = 4;
pub(crate) const INVALID_USAGE: ncclResult_t = 5;

/// Smaller all_reduces take the tree. NCCL's own bound comes from a model of the machine, and so
/// is no round number.
const TREE_BELOW: usize = 48_000;
/// How long a non-blocking call's thread takes to begin.
const LATENESS: Duration = Duration::from_micros(100);

pub(crate) type Status = Result<(), ncclResult_t>;

pub(crate) static COMMS: Handles<Arc<Comm>> = Handles::new();

pub(crate) struct Comm {
    pub(crate) link: Link,
    pub(crate) premultipliers: Mutex<BTreeMap<ncclRedOp_t, (DType, Factor)>>,
    name: String,
    device: i32,
    is_blocking: bool,
    /// What `ncclCommGetAsyncError` gives.
    state: AtomicI32,
    /// The thread of the last non-blocking call.
    job: Mutex<Option<JoinHandle<()>>>,
    /// The last that was split off, which an abort stops for as long as it is being made.
    child: Mutex<Weak<Self>>,
    splits: AtomicUsize,
    /// The peers that it has connected to, and for what.
    connected: Mutex<HashSet<(usize, u8)>>,
    /// NCCL runs a communicator's operations in order, whatever their streams.
    latest: Mutex<Option<Mark>>,
    /// Each captured operation holds a clone.
    graphs: Arc<()>,
    threads_inside: AtomicUsize,
    /// It was finalized or revoked.
    is_quiet: AtomicBool,
    is_being_freed: AtomicBool,
}

pub(crate) fn refuse(status: ncclResult_t, what: &str) -> Status {
    Err(violation(status, what))
}

/// api/comms, ncclCommDestroy: it "should no longer be accessed".
pub(crate) fn find(handle: ncclComm_t) -> Result<Arc<Comm>, ncclResult_t> {
    let comm = COMMS.get(handle).filter(|comm| !comm.is_being_freed.load(SeqCst));
    comm.ok_or_else(|| violation(INVALID_ARGUMENT, "a communicator is freed, or being freed"))
}

impl Comm {
    pub(crate) fn new(name: String, link: Link, device: i32, is_blocking: bool) -> Arc<Self> {
        let (premultipliers, state, job, child, splits, connected) = Default::default();
        let (latest, graphs, threads_inside, is_quiet, is_being_freed) = Default::default();
        Arc::new(Self {
            link,
            premultipliers,
            name,
            device,
            is_blocking,
            state,
            job,
            child,
            splits,
            connected,
            latest,
            graphs,
            threads_inside,
            is_quiet,
            is_being_freed,
        })
    }

    pub(crate) fn state(&self) -> ncclResult_t {
        self.state.load(SeqCst)
    }

    pub(crate) fn check_ready(&self) -> Status {
        match self.state() {
            // init.cc, ncclCommEnsureReady.
            ncclInProgress => refuse(INVALID_ARGUMENT, "a call came before the last had ended"),
            // usage/communicators: after an error it can only be aborted.
            state if state != ncclSuccess => refuse(state, "a communicator that failed was used"),
            // init.cc, ncclCommFinalize, and enqueue.cc, ncclEnqueueCheck.
            _ if self.is_quiet.load(SeqCst) => {
                refuse(INVALID_USAGE, "a communicator was used after it was finalized or revoked")
            }
            _ => Ok(()),
        }
    }

    /// group.cc, ncclGroupEndInternal: a non-blocking communicator does all on a new thread.
    pub(crate) fn perform(
        self: &Arc<Self>,
        job: impl FnOnce(&Arc<Self>) -> Status + Send + 'static,
    ) -> Status {
        if self.is_blocking {
            // usage/threadsafety: "only one thread operates the communicator at a time".
            if self.threads_inside.fetch_add(1, SeqCst) > 0 {
                violation(0, "two threads used one communicator at once");
            }
            let outcome = job(self);
            self.threads_inside.fetch_sub(1, SeqCst);
            return outcome;
        }
        self.state.store(ncclInProgress, SeqCst);
        let comm = self.clone();
        *self.job.lock() = Some(thread::spawn(move || {
            thread::sleep(LATENESS);
            comm.state.store(job(&comm).err().unwrap_or(ncclSuccess), SeqCst);
        }));
        Err(ncclInProgress)
    }

    pub(crate) fn init(&self) -> Status {
        if setting("init_stalls").is_some() {
            return self.link.hang().ok_or(INTERNAL_ERROR);
        }
        self.link.join(&self.name).or(Err(SYSTEM_ERROR))?;
        let gpus = self.link.all_gather(Channel::Bootstrap, &uuid_of(self.device));
        // init.cc, initTransportsRank.
        if HashSet::<_>::from_iter(gpus.ok_or(INTERNAL_ERROR)?).len() < self.link.size {
            return refuse(INVALID_USAGE, "two ranks of a communicator have one GPU");
        }
        Ok(())
    }

    /// api/comms, ncclCommSplit: every rank calls it. The child is handed over even if its init
    /// fails, and must then be aborted (usage/communicators).
    pub(crate) fn split(
        &self,
        (color, key): (i32, i32),
        is_blocking: bool,
        hand_over: impl FnOnce(Arc<Self>),
    ) -> Status {
        let latest = self.latest.lock().clone();
        if matches!(latest, Some(mark @ Mark::Live(_)) if mark.has_passed() == Ok(false)) {
            violation(0, "a communicator was split while it had operations outstanding");
        }
        if setting("split_stalls").is_some() {
            return self.link.hang().ok_or(INTERNAL_ERROR);
        }
        let name = format!("{}-{}-{color}", self.name, self.splits.fetch_add(1, SeqCst));
        let own = [color.to_be_bytes(), key.to_be_bytes()].concat();
        let all = self.link.all_gather(Channel::Bootstrap, &own);
        if color < 0 {
            // init.cc, ncclCommInitRankFunc: it stores the error in the child, which is null.
            let crash = || violation(INTERNAL_ERROR, "a split with no color failed, which crashes");
            return all.map(drop).ok_or_else(crash);
        }
        let all = all.ok_or(INTERNAL_ERROR)?;
        let members = || all.iter().zip(0..).filter(|(theirs, _)| theirs[..4] == own[..4]);
        let rank = members().filter(|&member| member < (&own, self.link.rank)).count();
        let child = Self::new(name, Link::new(rank, members().count()), self.device, is_blocking);
        *self.child.lock() = Arc::downgrade(&child);
        let outcome = if self.link.is_stopped() { Err(INTERNAL_ERROR) } else { child.init() };
        *self.child.lock() = Weak::new();
        hand_over(child);
        outcome
    }

    /// group.cc, groupLaunch: the first use of each algorithm, and of each direction to a peer,
    /// waits for the ranks at the other end.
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
                (Function::AllReduce, _) if operation.count < TREE_BELOW => {
                    (0..self.link.size, Channel::ConnectTree, Channel::ConnectTree)
                }
                _ => (0..self.link.size, Channel::ConnectRing, Channel::ConnectRing),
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

    /// usage/groups: the kernel is not on its stream until the state has left `ncclInProgress`.
    pub(crate) fn launch(self: &Arc<Self>, stream: &Arc<Stream>, group: Vec<Operation>) -> Status {
        let to_self = |function| {
            group
                .iter()
                .filter(|one| one.function == function && one.peer == self.link.rank)
                .count()
        };
        // enqueue.cc, scheduleP2pTasksToPlan.
        if to_self(Function::Send) != to_self(Function::Recv) {
            return refuse(INVALID_USAGE, "a message to self has no other half in its group");
        }
        // usage/bufferreg: a capture registers its buffers, on all ranks or on none. What a pool
        // gives in a capture has no memory behind it yet.
        let live = !stream.is_capturing();
        if !live && group.iter().any(|operation| operation.uses_a_pool(&self.link)) {
            return refuse(
                CUDA_ERROR,
                "a captured buffer is from a pool, and cannot be registered",
            );
        }
        self.connect(&group).ok_or(INTERNAL_ERROR)?;
        note("launches", 1);
        while setting("launch_stalls") == Some(1) {
            thread::sleep(Duration::from_millis(1));
        }

        let mut latest = self.latest.lock();
        if let Some(earlier) = latest.clone().filter(|_| live) {
            stream.wait_for(earlier).or(Err(CUDA_ERROR))?;
        }
        let (comm, graph) = (self.clone(), (!live).then(|| self.graphs.clone()));
        stream.enqueue(move || {
            let _held = &graph;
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

    /// init.cc, commDestroySync: it waits for the kernels, and "until all graphs referencing us
    /// die". It is skipped once the communicator has been finalized or revoked.
    pub(crate) fn finalize(&self) {
        if !self.is_quiet.swap(true, SeqCst) {
            self.await_kernels();
            while Arc::strong_count(&self.graphs) > 1 {
                thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// init.cc, commRevokeAsync: the abort flags are cleared again before it returns, so a thread
    /// that is inside NCCL may never see them, and go on to launch.
    pub(crate) fn revoke(&self) {
        self.is_quiet.store(true, SeqCst);
        self.link.set_stopped(true);
        self.await_kernels();
        self.link.set_stopped(false);
    }

    fn begin_freeing(&self) {
        // usage/communicators: "no thread is calling any NCCL operations".
        if self.threads_inside.load(SeqCst) > 0 {
            violation(0, "a communicator was freed while another thread was using it");
        }
        self.is_being_freed.store(true, SeqCst);
    }

    /// init.cc, ncclCommAbort: it stops a call in progress, and joins its thread.
    pub(crate) fn abort(&self) {
        self.begin_freeing();
        self.link.set_stopped(true);
        self.child.lock().upgrade().inspect(|child| child.link.set_stopped(true));
        self.job.lock().take().map(JoinHandle::join);
        self.finalize();
        self.link.close(Shutdown::Both);
    }

    /// api/comms, ncclCommDestroy: "an intra-node collective call". All ranks are on one host.
    pub(crate) fn destroy(&self) -> Status {
        if self.state() == ncclInProgress {
            return refuse(
                INVALID_ARGUMENT,
                "a communicator was destroyed in the middle of a call",
            );
        }
        self.begin_freeing();
        // api/ops.
        if !self.premultipliers.lock().is_empty() {
            violation(0, "a PREMUL_SUM operator was never destroyed");
        }
        self.finalize();
        self.link.close(Shutdown::Write);
        let mut peers = (0..self.link.size).filter(|&peer| peer != self.link.rank);
        peers.try_for_each(|peer| self.link.receive(peer, Channel::Closed).map(drop));
        Ok(())
    }
}

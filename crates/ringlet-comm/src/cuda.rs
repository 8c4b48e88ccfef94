//! A communicator's side for CUDA memory: NCCL's engine, or else the CPU's behind staged copies.

use std::sync::{Arc, Once};

use parking_lot::Mutex;
use ringlet_call::{Call, Device, OpType};
use ringlet_cpu::{Group, WaitOptions};
use ringlet_nccl::{Allocator, Carrier, Engine, Gpu, Launch, Libraries, Route, Stager, Stream};
use ringlet_work::{Error, Interrupt, Rank, Result, setting};

use crate::CallOptions;
use crate::peers::CpuSide;
use crate::work::Part;

/// Where the arrays of a call on a GPU are in use.
pub struct Streams {
    /// The GPU's ordinal.
    pub gpu: i32,
    /// The stream that the call runs on, or beside.
    pub first: Stream,
    /// The call comes after all that is on these too, and a blocking one before what follows.
    pub others: Vec<Stream>,
    /// See [`Launch::allocator`].
    pub allocator: Option<Allocator>,
}

/// How a group treats CUDA memory.
#[derive(Clone, Debug, Default)]
pub struct CudaOptions {
    /// Whether all of it goes through the host, as with Gloo, on whichever GPU it is.
    pub is_staged: bool,
    /// For what does not.
    pub nccl: ringlet_nccl::Options,
}

pub(crate) struct Cuda {
    /// The first that was used, which for NCCL is the only one.
    pub(crate) gpu: &'static Gpu,
    libraries: &'static Libraries,
    nccl: Option<(Engine, Arc<CpuSide>)>,
    stagers: Mutex<Vec<Arc<Stager>>>,
}

impl Cuda {
    pub(crate) fn open(
        group: &Arc<Group>,
        libraries: &'static Libraries,
        gpu: i32,
        mut options: CudaOptions,
    ) -> Result<Self> {
        // First, as a duplicate that is made and dropped tells the peers that this rank has left.
        let gpu = Gpu::get(libraries, gpu)?;
        let mut cuda = Self { gpu, libraries, nccl: None, stagers: Mutex::default() };
        if options.is_staged {
            return Ok(cuda);
        }
        options.nccl.config.check()?;
        let spans_hosts = || (0..group.rank_info().size).any(|rank| !group.shares_host_with(rank));
        if group.config().settings.node.secret.is_some() && spans_hosts() {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                log::warn!(
                    "RINGLET_SECRET does not cover CUDA tensors: NCCL sends them in the clear"
                );
            });
        }
        let exits = setting::variable("RINGLET_EXIT_ON_GPU_FAULT", setting::boolean)?;
        options.nccl.exits_on_fault = exits.unwrap_or(true);
        let peers = Arc::new(CpuSide::new(group)?);
        cuda.nccl = Some((Engine::new(gpu, peers.clone(), options.nccl)?, peers));
        Ok(cuda)
    }

    pub(crate) fn engine(&self) -> Option<&Engine> {
        self.nccl.as_ref().map(|(engine, _)| engine)
    }

    /// The duplicate in which this rank waits for the peers' calls on the GPU.
    pub(crate) fn metadata(&self) -> Option<&Group> {
        self.nccl.as_ref().map(|(_, peers)| &peers.metadata)
    }

    /// See [`Engine::connect`].
    pub(crate) fn connect(
        &self,
        gpu: i32,
        parent: Option<(&Self, &[Rank])>,
        interrupt: Interrupt<'_>,
    ) -> Result<()> {
        let Some(engine) = self.engine() else { return Ok(()) };
        engine.check_device("`device_id`", Device::Cuda(gpu))?;
        engine.connect(parent.and_then(|(it, ranks)| Some((it.engine()?, ranks))), interrupt)
    }

    /// Also puts the first of `streams` behind the others.
    pub(crate) fn route(
        &self,
        calls: &[Call],
        is_batch: bool,
        streams: &Streams,
        wait: WaitOptions<'_>,
    ) -> Result<Route> {
        let mut route = Route::Host;
        if let Some(engine) = self.engine() {
            engine.check_device(calls[0].op_type().name(), Device::Cuda(streams.gpu))?;
            route = engine.route(calls, is_batch, wait.timeout, wait.interrupt)?;
        }
        for &other in &streams.others {
            Gpu::get(self.libraries, streams.gpu)?.chain(other, streams.first)?;
        }
        Ok(route)
    }

    pub(crate) fn launch(
        &self,
        carrier: &Carrier,
        calls: Vec<Call>,
        streams: &Streams,
        CallOptions { async_op, wait, .. }: CallOptions<'_>,
    ) -> Result<Part> {
        let (op_type, peer) = (calls[0].op_type(), calls[0].peer());
        let source = peer.filter(|_| op_type == OpType::Recv && calls.len() == 1);
        // Unlike any other call, a barrier on the GPU makes the host wait.
        let blocks_host = op_type == OpType::Barrier;
        let (stream, allocator) = (streams.first, streams.allocator.as_ref());
        let asynchronous = async_op || blocks_host;
        let launch = Launch { stream, asynchronous, allocator, timeout: wait.timeout };
        let engine = self.engine().ok_or_else(Error::bug)?;
        let pending = engine.run(carrier, calls, &launch, wait.interrupt)?;
        if !asynchronous {
            streams.others.iter().try_for_each(|&other| self.gpu.chain(stream, other))?;
        }
        Ok(Part::Cuda { pending, blocks_host, source })
    }

    pub(crate) fn stager(&self, gpu: i32) -> Result<Arc<Stager>> {
        let mut stagers = self.stagers.lock();
        if let Some(stager) = stagers.iter().find(|stager| stager.device() == gpu) {
            return Ok(stager.clone());
        }
        Stager::new(Gpu::get(self.libraries, gpu)?).inspect(|stager| stagers.push(stager.clone()))
    }

    pub(crate) fn close(&self, results_matter: bool, interrupt: Interrupt<'_>) {
        if let Some((engine, peers)) = &self.nccl {
            engine.close(results_matter, interrupt);
            peers.close(interrupt);
        }
    }
}

//! A communicator's CUDA engine, with the CPU engine as its way to the peers.

use std::sync::{Arc, Once};
use std::time::Duration;

use ringlet_call::{Call, CallMetadata, RankInfo};
use ringlet_cpu::{Group, GroupConfig};
use ringlet_nccl::{Completion, Engine, Gpu, Launch, Libraries, Peers, Pending, Stream};
use ringlet_work::{CallSite, Error, Interrupt, NamedRanks, Rank, Result};

use crate::CallOptions;

/// Where the arrays of a call on a GPU are in use.
pub struct Streams {
    /// The GPU's ordinal.
    pub gpu: i32,
    /// The stream that the call runs on, or beside.
    pub first: Stream,
    /// The call comes after all that is on these too, and a blocking one before what follows.
    pub others: Vec<Stream>,
    /// See [`Launch::stream_ordered_memory`].
    pub stream_ordered_memory: bool,
}

pub(crate) struct Cuda {
    pub(crate) engine: Engine,
    peers: CpuSide,
}

impl Cuda {
    pub(crate) fn open(
        group: &Arc<Group>,
        libraries: &'static Libraries,
        gpu: i32,
    ) -> Result<Self> {
        // First, as a duplicate that is made and dropped tells the peers that this rank has left.
        let gpu = Gpu::get(libraries, gpu)?;
        let (metadata, out_of_band) =
            (group.dup("metadata")?.into(), group.dup("out of band")?.into());
        let peers = CpuSide { group: group.clone(), metadata, out_of_band, config: group.config() };
        let spans_hosts = || (0..group.rank_info().size).any(|rank| !group.shares_host_with(rank));
        if peers.config.settings.node.secret.is_some() && spans_hosts() {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                log::warn!(
                    "RINGLET_SECRET does not cover CUDA tensors: NCCL sends them in the clear"
                );
            });
        }
        Ok(Self { engine: Engine::new(gpu, Arc::new(peers.clone()))?, peers })
    }

    /// The duplicate in which this rank waits for the peers' calls on the GPU.
    pub(crate) fn metadata(&self) -> &Group {
        &self.peers.metadata
    }

    pub(crate) fn launch(
        &self,
        mut calls: Vec<Call>,
        is_batch: bool,
        streams: &Streams,
        options: CallOptions<'_>,
    ) -> Result<Pending> {
        let Streams { first: stream, ref others, stream_ordered_memory, .. } = *streams;
        let CallOptions { async_op: asynchronous, wait, .. } = options;
        let launch = Launch { stream, asynchronous, stream_ordered_memory, timeout: wait.timeout };
        others.iter().try_for_each(|&other| self.engine.chain(other, stream))?;
        let is_lone = calls.len() == 1 && !is_batch;
        let pending = match calls.pop_if(|_| is_lone) {
            Some(call) => self.engine.run(call, &launch, wait.interrupt),
            None => self.engine.run_batch(calls, &launch, wait.interrupt),
        }?;
        if !asynchronous {
            others.iter().try_for_each(|&other| self.engine.chain(stream, other))?;
        }
        Ok(pending)
    }

    pub(crate) fn close(&self, results_matter: bool, interrupt: Interrupt<'_>) {
        self.engine.close(results_matter, interrupt);
        self.peers.metadata.close(interrupt);
        self.peers.out_of_band.close(interrupt);
    }
}

/// The user's group, whose faults the engine shares, and two duplicates for its traffic.
#[derive(Clone)]
struct CpuSide {
    group: Arc<Group>,
    /// Compares the GPU's collectives and does nothing else, so its numbers are theirs.
    metadata: Arc<Group>,
    out_of_band: Arc<Group>,
    config: GroupConfig,
}

impl CpuSide {
    fn groups(&self) -> impl Iterator<Item = &Group> {
        [&*self.group, &self.metadata, &self.out_of_band].into_iter()
    }
}

fn completion(pending: ringlet_cpu::Pending) -> Completion {
    Box::new(move || pending.work().outcome())
}

impl Peers for CpuSide {
    fn name(&self) -> &str {
        &self.config.name
    }

    fn rank_info(&self) -> RankInfo {
        self.group.rank_info()
    }

    fn named(&self, ranks: &[Rank]) -> NamedRanks {
        self.group.named(ranks)
    }

    fn timeout(&self) -> Duration {
        self.group.timeout()
    }

    fn start(&self, call: Call, timeout: Duration) -> Result<Completion> {
        self.out_of_band.start(vec![call], Some(timeout)).map(completion)
    }

    fn compare(&self, call: CallMetadata, timeout: Duration) -> Result<Completion> {
        self.metadata.compare(call, timeout).map(completion)
    }

    fn lost_among(&self, ranks: &[Rank]) -> Option<Error> {
        self.metadata.lost_among(ranks)
    }

    fn explain(&self, site: CallSite, ranks: &[Rank], waited: Duration) -> Vec<String> {
        self.group.explain(site, ranks, waited)
    }

    fn fault(&self) -> Option<Error> {
        self.groups().find_map(Group::fault)
    }

    fn fail(&self, error: Error) {
        self.groups().fold(error, |cause, group| group.fail(cause));
    }
}

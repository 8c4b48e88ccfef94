//! The CPU engine as the CUDA engine's way to its peers.

use std::sync::Arc;
use std::time::Duration;

use ringlet_call::{Call, CallMetadata, RankInfo};
use ringlet_cpu::{Group, GroupConfig};
use ringlet_nccl::{Completion, Peers};
use ringlet_work::{CallSite, Error, Interrupt, NamedRanks, Rank, Result};

/// The user's group, whose faults the engine shares, and two duplicates for its traffic.
pub(crate) struct CpuSide {
    group: Arc<Group>,
    /// Compares the GPU's collectives and does nothing else, so its numbers are theirs.
    pub(crate) metadata: Group,
    out_of_band: Group,
    config: GroupConfig,
}

impl CpuSide {
    pub(crate) fn new(group: &Arc<Group>) -> Result<Self> {
        let (metadata, out_of_band) = (group.dup("metadata")?, group.dup("out of band")?);
        Ok(Self { group: group.clone(), metadata, out_of_band, config: group.config() })
    }

    /// Closes the duplicates.
    pub(crate) fn close(&self, interrupt: Interrupt<'_>) {
        self.metadata.close(interrupt);
        self.out_of_band.close(interrupt);
    }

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

    fn gone_among(&self, ranks: &[Rank]) -> Option<Error> {
        self.metadata.gone_among(ranks)
    }

    fn explain(&self, site: CallSite, ranks: &[Rank], waited: Duration) -> Vec<String> {
        self.group.explain(site, ranks, waited)
    }

    fn fault(&self) -> Option<Error> {
        self.groups().find_map(Group::fault)
    }

    fn fail(&self, error: Error) -> Error {
        self.groups().fold(error, |cause, group| group.fail(cause))
    }
}

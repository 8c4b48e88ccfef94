//! The steps of one collective, within the host and across hosts, and the agreement that is
//! piggybacked on them.
//!
//! Steps: the first step within a host merges its ranks' fingerprints. The leaders' first step
//!   across merges the hosts'. In the next step within, a leader that found a mismatch stops its
//!   ranks, and then tells them the merged fingerprint. Where a collective lacks one of the three
//!   steps, a barrier takes its place.
//! Cost: nothing beyond the collective's own steps, and those barriers.
//! Safe: each of the three begins the same way whatever the collective, and touches no peer's data
//!   unless the fingerprints so far agree. Only leaders use the network before the last of them.

use std::time::Duration;

use ringlet_call::{CollectiveArgs, Collectives, Exit, Fingerprint, OpType, Span, SpanMut, Spans};
use ringlet_net::{Tcp, Tuning};
use ringlet_work::{Monitor, Rank, Result};
use smallvec::SmallVec;

use super::placement::Placement;

/// How far the agreement has got.
#[derive(Clone, Copy)]
pub(super) enum Phase {
    /// With this rank's fingerprint.
    Entered(Fingerprint),
    /// With the merged fingerprint of this host.
    HostMerged(Fingerprint),
    /// The leader knows that all agree. The other ranks assume so, until the next step.
    LeadersMerged,
    Agreed,
}

/// No other fingerprint agrees with this one.
const NO_MATCH: Fingerprint = Fingerprint { hash: 0, balance: 0 };

pub(super) struct Steps<'a> {
    pub(super) placement: &'a Placement,
    pub(super) tuning: Tuning,
    pub(super) shm: &'a mut dyn Collectives,
    pub(super) tcp: &'a mut Tcp,
    pub(super) monitor: &'a mut dyn Monitor,
    pub(super) phase: Phase,
}

impl Steps<'_> {
    /// Runs `step` among this host's ranks, which it numbers by their local ranks.
    pub(super) fn within(&mut self, mut step: CollectiveArgs<'_>) -> Result<(), Exit> {
        if let Phase::Entered(fingerprint) = self.phase {
            step.fingerprint = fingerprint;
            let merged =
                self.run_within(&step)?.unwrap_or(Fingerprint { balance: 0, ..fingerprint });
            self.phase = Phase::HostMerged(merged);
            // The balance comes out even only over all hosts.
            return if merged.hash == 0 { self.agree() } else { Ok(()) };
        }
        if self.run_within(&step)?.is_some() {
            return Err(self.broadcast_mismatch(NO_MATCH)?);
        }
        if let Phase::LeadersMerged = self.phase {
            self.phase = Phase::Agreed;
        }
        Ok(())
    }

    /// Runs `step` among the leaders, which it numbers by their hosts. Every rank calls this.
    pub(super) fn across(&mut self, mut step: CollectiveArgs<'_>) -> Result<(), Exit> {
        if let Phase::Entered(_) = self.phase {
            self.within(CollectiveArgs::barrier(Fingerprint::INTERNAL))?;
        }
        if let Phase::HostMerged(fingerprint) = self.phase {
            (step.fingerprint, self.phase) = (fingerprint, Phase::LeadersMerged);
        }
        match if self.placement.leads() { self.along_rail(&step) } else { Ok(()) } {
            Err(Exit::Mismatch(merged)) => {
                self.run_within(&CollectiveArgs::barrier(NO_MATCH))?;
                Err(self.broadcast_mismatch(merged)?)
            }
            outcome => outcome,
        }
    }

    /// Takes those of the agreement's steps that have not been taken.
    pub(super) fn agree(&mut self) -> Result<(), Exit> {
        if let Phase::Entered(_) | Phase::HostMerged(_) = self.phase {
            self.across(CollectiveArgs::barrier(Fingerprint::INTERNAL))?;
        }
        if let Phase::LeadersMerged = self.phase {
            self.within(CollectiveArgs::barrier(Fingerprint::INTERNAL))?;
        }
        Ok(())
    }

    /// How many rails a collective of `len` bytes fills: all of them, or the leaders' alone.
    pub(super) fn rails_for(&self, len: usize) -> usize {
        let Placement { rails, hosts, .. } = self.placement;
        if len >= rails * hosts.len() * self.tuning.segment { *rails } else { 1 }
    }

    /// Like [`Self::across`], on each of the first `rails` rails with a step of its own.
    pub(super) fn across_rails(
        &mut self,
        rails: usize,
        step: CollectiveArgs<'_>,
    ) -> Result<(), Exit> {
        if rails == 1 {
            return self.across(step);
        }
        self.agree()?;
        if self.placement.local_rank < rails { self.along_rail(&step) } else { Ok(()) }
    }

    /// A part of `span` for each rank on this host: equal ones for the rails, and empty ones after.
    pub(super) fn cut<'s, const MUT: bool>(
        &self,
        span: Span<'s, MUT>,
        rails: usize,
    ) -> Spans<'s, MUT> {
        let width = span.len().div_ceil(rails).next_multiple_of(Tuning::GRAIN);
        span.cut(self.placement.local_ranks().iter().map(|_| width))
    }

    /// Runs `step` among the ranks that have this one's local rank. Until all have
    /// agreed, only leaders may.
    fn along_rail(&mut self, step: &CollectiveArgs<'_>) -> Result<(), Exit> {
        self.tcp.run_among(&self.placement.cross_ranks, self.placement.host, step, self.monitor)
    }

    /// Copies the part of each of `rails` to the other ranks of its host, which has one for each.
    pub(super) fn share(&mut self, rails: usize, parts: &[SpanMut<'_>]) -> Result<(), Exit> {
        if rails == 1 {
            return self.within(broadcast(&[parts[0].read_only()], &parts[..1], 0));
        }
        let own = [parts[self.placement.local_rank].read_only()];
        self.within(CollectiveArgs::internal(OpType::AllGather, &own, parts))
    }

    /// Only the leader's `merged` counts.
    #[cold]
    fn broadcast_mismatch(&mut self, merged: Fingerprint) -> Result<Exit> {
        let mut words = [merged.hash, merged.balance].map(u64::to_ne_bytes);
        let data = Span::of_mut(words.as_flattened_mut());
        self.run_within(&broadcast(&[data.read_only()], &[data], 0))?;
        let [hash, balance] = words.map(u64::from_ne_bytes);
        Ok(Exit::Mismatch(Fingerprint { hash, balance }))
    }

    /// The merged fingerprint, if it is a mismatch.
    fn run_within(&mut self, step: &CollectiveArgs<'_>) -> Result<Option<Fingerprint>> {
        let ranks = self.placement.local_ranks();
        match self.shm.run(step, &mut ByLocalRank { ranks, monitor: self.monitor }) {
            Ok(()) => Ok(None),
            Err(Exit::Mismatch(merged)) => Ok(Some(merged)),
            Err(Exit::Failed(error)) => Err(error),
        }
    }
}

/// A step that copies the `input` of `root` to everyone else's `output`.
pub(super) fn broadcast<'a>(
    input: &'a [Span<'a>],
    output: &'a [SpanMut<'a>],
    root: usize,
) -> CollectiveArgs<'a> {
    CollectiveArgs { root, ..CollectiveArgs::internal(OpType::Broadcast, input, output) }
}

/// Turns local ranks on a host into ranks of the group.
struct ByLocalRank<'a> {
    ranks: &'a [Rank],
    monitor: &'a mut dyn Monitor,
}

impl Monitor for ByLocalRank<'_> {
    fn blocked(&mut self, local_ranks: &[Rank]) -> Result<Duration> {
        let ranks: SmallVec<[Rank; 16]> =
            local_ranks.iter().map(|&local_rank| self.ranks[local_rank]).collect();
        self.monitor.blocked(&ranks)
    }

    fn resumed(&mut self) {
        self.monitor.resumed();
    }
}

//! The steps of one collective, within the host and across hosts, and the agreement that rides
//! on them.
//!
//! Steps: the first step within a host merges its ranks' fingerprints. The leaders' first step across
//!   merges the hosts'. In the next step within, a leader that found a mismatch stops its ranks,
//!   and then tells them the merged fingerprint. Where a collective lacks one of the three steps, a
//!   barrier takes its place.
//! Cost: nothing beyond the collective's own steps, and those barriers.
//! Safe: each of the three begins the same way whatever the collective, and touches no peer's data
//!   unless the fingerprints so far agree. Only leaders use the network before the last of them.

use std::time::Duration;

use ringlet_call::{CollectiveArgs, Collectives, Fingerprint, OpType, Span};
use ringlet_net::Tcp;
use ringlet_work::{Error, Monitor, Rank, Result};
use smallvec::SmallVec;

use super::placement::Placement;

/// Why a collective ends early.
pub(super) enum Stop {
    /// With the merge of every rank's fingerprint.
    Disagreed(Fingerprint),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// How far the agreement has got.
#[derive(Clone, Copy)]
enum Phase {
    /// With this rank's fingerprint.
    Entered(Fingerprint),
    /// With the merged fingerprint of this host.
    HostMerged(Fingerprint),
    /// The leader knows that all agree. The other ranks assume so, until the next step.
    LeadersMerged,
    Settled,
}

/// No other fingerprint agrees with this one.
const VETO: Fingerprint = Fingerprint { hash: 0, balance: 0 };

pub(super) struct Steps<'a> {
    pub(super) placement: &'a Placement,
    host: &'a mut dyn Collectives,
    tcp: &'a mut Tcp,
    watch: &'a mut dyn Monitor,
    phase: Phase,
}

impl<'a> Steps<'a> {
    pub(super) fn new(
        placement: &'a Placement,
        host: &'a mut dyn Collectives,
        tcp: &'a mut Tcp,
        watch: &'a mut dyn Monitor,
        fingerprint: Fingerprint,
    ) -> Self {
        Self { placement, host, tcp, watch, phase: Phase::Entered(fingerprint) }
    }

    /// Runs `step` among this host's ranks, which it numbers by their places.
    pub(super) fn within(&mut self, mut step: CollectiveArgs<'_>) -> Result<(), Stop> {
        if let Phase::Entered(fingerprint) = self.phase {
            step.fingerprint = fingerprint;
            let merged = self.run_within(&step)?;
            self.phase = Phase::HostMerged(merged);
            // The balance comes out even only over all hosts.
            return if merged.hash == 0 { self.settle() } else { Ok(()) };
        }
        if !self.run_within(&step)?.is_agreed() {
            return Err(self.pass_verdict_down(VETO)?);
        }
        if let Phase::LeadersMerged = self.phase {
            self.phase = Phase::Settled;
        }
        Ok(())
    }

    /// Runs `step` among the leaders, which it numbers by their hosts. Every rank calls this.
    pub(super) fn across(&mut self, mut step: CollectiveArgs<'_>) -> Result<(), Stop> {
        if let Phase::Entered(_) = self.phase {
            self.within(CollectiveArgs::barrier(Fingerprint::INTERNAL))?;
        }
        if let Phase::HostMerged(fingerprint) = self.phase {
            (step.fingerprint, self.phase) = (fingerprint, Phase::LeadersMerged);
        }
        if self.placement.leads() {
            let merged = self.tcp.run_among(&self.placement.team, &step, self.watch)?;
            if !merged.is_agreed() {
                self.run_within(&CollectiveArgs::barrier(VETO))?;
                return Err(self.pass_verdict_down(merged)?);
            }
        }
        Ok(())
    }

    /// Takes those of the agreement's steps that have not been taken.
    pub(super) fn settle(&mut self) -> Result<(), Stop> {
        if let Phase::Entered(_) | Phase::HostMerged(_) = self.phase {
            self.across(CollectiveArgs::barrier(Fingerprint::INTERNAL))?;
        }
        if let Phase::LeadersMerged = self.phase {
            self.within(CollectiveArgs::barrier(Fingerprint::INTERNAL))?;
        }
        Ok(())
    }

    /// Runs `step` among the ranks in this rank's place on every host. Only once settled.
    pub(super) fn along_lane(&mut self, step: &CollectiveArgs<'_>) -> Result<()> {
        self.tcp.run_among(&self.placement.team, step, self.watch).map(drop)
    }

    /// Trades parts with ranks on other hosts, directly. Only once settled.
    pub(super) fn swap(&mut self, sends: &[Span<'_>], receives: &[Span<'_>]) -> Result<()> {
        self.tcp.swap(sends, receives, self.watch)
    }

    /// Only the leader's `merged` counts.
    #[cold]
    fn pass_verdict_down(&mut self, merged: Fingerprint) -> Result<Stop> {
        let mut words = [merged.hash, merged.balance].map(u64::to_ne_bytes);
        self.run_within(&broadcast(&Span::of(words.as_flattened_mut()), 0))?;
        let [hash, balance] = words.map(u64::from_ne_bytes);
        Ok(Stop::Disagreed(Fingerprint { hash, balance }))
    }

    fn run_within(&mut self, step: &CollectiveArgs<'_>) -> Result<Fingerprint> {
        self.host.run(step, &mut ByPlace { ranks: self.placement.neighbours(), watch: self.watch })
    }
}

/// A step that copies the `data` of `root` to everyone else's.
pub(super) fn broadcast<'a>(data: &'a Span<'a>, root: usize) -> CollectiveArgs<'a> {
    let data = std::slice::from_ref(data);
    CollectiveArgs { root, ..CollectiveArgs::internal(OpType::Broadcast, data, data) }
}

/// Turns places on a host into ranks of the group.
struct ByPlace<'a> {
    ranks: &'a [Rank],
    watch: &'a mut dyn Monitor,
}

impl Monitor for ByPlace<'_> {
    fn blocked(&mut self, places: &[Rank]) -> Result<Duration> {
        let ranks: SmallVec<[Rank; 16]> = places.iter().map(|&place| self.ranks[place]).collect();
        self.watch.blocked(&ranks)
    }

    fn resumed(&mut self) {
        self.watch.resumed();
    }
}

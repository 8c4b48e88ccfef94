//! The steps of one collective, within the host and across hosts, and the agreement that rides
//! on them.
//!
//! Steps: the first step within a host merges its ranks' stamps. The leaders' first step across
//!   merges the hosts'. In the next step within, a leader that found a mismatch stops its ranks,
//!   and then tells them the merged stamp. Where a collective lacks one of the three steps, a
//!   barrier takes its place.
//! Cost: nothing beyond the collective's own steps, and those barriers.
//! Safe: each of the three begins the same way whatever the exchange, and touches no peer's data
//!   unless the stamps so far agree. Only leaders use the network before the last of them.

use std::time::Duration;

use ringlet_call::{Exchange, Kind, Span, Stamp, Transport};
use ringlet_net::Tcp;
use ringlet_work::{Error, Rank, Result, Watch};
use smallvec::SmallVec;

use super::placement::Placement;

/// Why a collective ends early.
pub(super) enum Stop {
    /// With the merge of every rank's stamp.
    Disagreed(Stamp),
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
    /// With this rank's stamp.
    Entered(Stamp),
    /// With the merged stamp of this host.
    HostMerged(Stamp),
    /// The leader knows that all agree. The other ranks assume so, until the next step.
    LeadersMerged,
    Settled,
}

/// No other stamp agrees with this one.
const VETO: Stamp = Stamp { fingerprint: 0, balance: 0 };

pub(super) struct Steps<'a> {
    pub(super) placement: &'a Placement,
    host: &'a mut dyn Transport,
    tcp: &'a mut Tcp,
    watch: &'a mut dyn Watch,
    phase: Phase,
}

impl<'a> Steps<'a> {
    pub(super) fn new(
        placement: &'a Placement,
        host: &'a mut dyn Transport,
        tcp: &'a mut Tcp,
        watch: &'a mut dyn Watch,
        stamp: Stamp,
    ) -> Self {
        Self { placement, host, tcp, watch, phase: Phase::Entered(stamp) }
    }

    /// Runs `step` among this host's ranks, which it numbers by their places.
    pub(super) fn within(&mut self, mut step: Exchange<'_>) -> Result<(), Stop> {
        if let Phase::Entered(stamp) = self.phase {
            step.stamp = stamp;
            let merged = self.run_within(&step)?;
            self.phase = Phase::HostMerged(merged);
            // The balance comes out even only over all hosts.
            return if merged.fingerprint == 0 { self.settle() } else { Ok(()) };
        }
        if !self.run_within(&step)?.is_unanimous() {
            return Err(self.pass_verdict_down(VETO)?);
        }
        if let Phase::LeadersMerged = self.phase {
            self.phase = Phase::Settled;
        }
        Ok(())
    }

    /// Runs `step` among the leaders, which it numbers by their hosts. Every rank calls this.
    pub(super) fn across(&mut self, mut step: Exchange<'_>) -> Result<(), Stop> {
        if let Phase::Entered(_) = self.phase {
            self.within(Exchange::barrier(Stamp::INTERNAL))?;
        }
        if let Phase::HostMerged(stamp) = self.phase {
            (step.stamp, self.phase) = (stamp, Phase::LeadersMerged);
        }
        if self.placement.leads() {
            let merged = self.tcp.run_among(&self.placement.team, &step, self.watch)?;
            if !merged.is_unanimous() {
                self.run_within(&Exchange::barrier(VETO))?;
                return Err(self.pass_verdict_down(merged)?);
            }
        }
        Ok(())
    }

    /// Takes those of the agreement's steps that have not been taken.
    pub(super) fn settle(&mut self) -> Result<(), Stop> {
        if let Phase::Entered(_) | Phase::HostMerged(_) = self.phase {
            self.across(Exchange::barrier(Stamp::INTERNAL))?;
        }
        if let Phase::LeadersMerged = self.phase {
            self.within(Exchange::barrier(Stamp::INTERNAL))?;
        }
        Ok(())
    }

    /// Runs `step` among the ranks in this rank's place on every host. Only once settled.
    pub(super) fn along_lane(&mut self, step: &Exchange<'_>) -> Result<()> {
        self.tcp.run_among(&self.placement.team, step, self.watch).map(drop)
    }

    /// Trades parts with ranks on other hosts, directly. Only once settled.
    pub(super) fn swap(&mut self, sends: &[Span<'_>], receives: &[Span<'_>]) -> Result<()> {
        self.tcp.swap(sends, receives, self.watch)
    }

    /// Only the leader's `merged` counts.
    #[cold]
    fn pass_verdict_down(&mut self, merged: Stamp) -> Result<Stop> {
        let mut words = [merged.fingerprint, merged.balance].map(u64::to_ne_bytes);
        self.run_within(&broadcast(&Span::of(words.as_flattened_mut()), 0))?;
        let [fingerprint, balance] = words.map(u64::from_ne_bytes);
        Ok(Stop::Disagreed(Stamp { fingerprint, balance }))
    }

    fn run_within(&mut self, step: &Exchange<'_>) -> Result<Stamp> {
        self.host.run(step, &mut ByPlace { ranks: self.placement.neighbours(), watch: self.watch })
    }
}

/// A step that copies the `data` of `root` to everyone else's.
pub(super) fn broadcast<'a>(data: &'a Span<'a>, root: usize) -> Exchange<'a> {
    let data = std::slice::from_ref(data);
    Exchange { root, ..Exchange::internal(Kind::Broadcast, data, data) }
}

/// Turns places on a host into ranks of the group.
struct ByPlace<'a> {
    ranks: &'a [Rank],
    watch: &'a mut dyn Watch,
}

impl Watch for ByPlace<'_> {
    fn blocked(&mut self, places: &[Rank]) -> Result<Duration> {
        let ranks: SmallVec<[Rank; 16]> = places.iter().map(|&place| self.ranks[place]).collect();
        self.watch.blocked(&ranks)
    }

    fn resumed(&mut self) {
        self.watch.resumed();
    }
}

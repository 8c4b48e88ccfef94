//! Collectives among the ranks of one host, through shared memory.
//!
//! A collective is a series of rounds in which every rank fills its share of a slot and then reads
//! the others' ([`lockstep`]). A rank's share is bounded ([`layout`]), so memory grows with the
//! ranks, and not with pairs of them or with the message.
//!
//! Before a [`large`] call the ranks may agree on a [`plan`]: to read each other's buffers where
//! they lie ([`direct`]), and to divide the call among threads ([`lanes`]).

mod all_gather;
mod all_reduce;
mod all_to_all;
mod autotune;
mod direct;
mod lanes;
mod large;
mod layout;
mod lockstep;
mod opener;
mod plan;
mod rounds;
mod slots;

use ringlet_call::{Cache, CollectiveArgs, Collectives, Exit, Fold, OpType, Terms, total_len};
use ringlet_work::{Error, Monitor, Rank, Result};

use self::large::Large;
pub(crate) use self::layout::ShmLayout;
use self::opener::Opener;
use self::rounds::{Rounds, Stop};
use self::slots::Slots;
use crate::membership::Membership;

/// Segments are cut at multiples of this, which every reducible element's size divides.
const LINE: usize = 64;

/// What one thread runs collectives with.
struct Lane {
    slots: Slots,
    fold: Fold,
}

impl Lane {
    #[inline]
    fn through_slots(
        &mut self,
        call: &CollectiveArgs<'_>,
        monitor: &mut dyn Monitor,
    ) -> Result<(), Stop> {
        let (rounds, fold) = (&mut Rounds::new(&mut self.slots, call, monitor), &mut self.fold);
        match (call.op_type, &call.reducer) {
            (OpType::Barrier, _) => rounds.barrier(),
            (OpType::AllReduce | OpType::Reduce, Some(op)) => {
                all_reduce::run(rounds, fold, op, call)
            }
            (OpType::ReduceScatter, Some(op)) => all_to_all::reduce_scatter(rounds, fold, op, call),
            (OpType::Scatter | OpType::AllToAll, _) => all_to_all::all_to_all(rounds, call),
            (OpType::Broadcast | OpType::Gather | OpType::AllGather, _) => {
                all_gather::run(rounds, call)
            }
            (op_type, _) => Err(Error::System(format!("{op_type} is not a collective")).into()),
        }
    }
}

/// One rank's end of its host's shared memory.
pub(crate) struct Shm {
    lane: Lane,
    large: Large,
}

impl Shm {
    /// The transport among `ranks`, which are all the group's ranks on this host, in order. It
    /// numbers them from 0; `monitor` here takes ranks of the group.
    pub(crate) fn open(
        group: &Membership,
        ranks: &[Rank],
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let mut opener = Opener::new(group, ranks);
        Ok(Self { lane: opener.open(ranks[0], monitor)?, large: Large::new(group, opener) })
    }
}

impl Collectives for Shm {
    fn run(&mut self, call: &CollectiveArgs<'_>, monitor: &mut dyn Monitor) -> Result<(), Exit> {
        let bytes = total_len(call.inputs).max(total_len(call.outputs));
        let plain = match self.large.wants_plan(call, bytes) {
            true => Err(Stop::Restart),
            false => self.lane.through_slots(call, monitor),
        };
        let outcome = plain.or_else(|stop| match stop {
            Stop::Exit(exit) => Err(exit),
            Stop::Restart => self.large.run(&mut self.lane, call, bytes, monitor),
        });
        if let Err(Exit::Failed(_)) = outcome {
            self.large.close();
        }
        outcome
    }
}

/// The transport of a rank that has no peers. Reductions still run, for their factor.
#[derive(Default)]
pub(crate) struct SingleRank {
    fold: Fold,
}

impl Collectives for SingleRank {
    fn run(&mut self, call: &CollectiveArgs<'_>, _: &mut dyn Monitor) -> Result<(), Exit> {
        const STEP: usize = 256 << 10;
        // As one host of several, it reports a balance that only the other hosts can even out.
        if !call.fingerprint.is_agreed() {
            return Err(Exit::Mismatch(call.fingerprint));
        }
        let (input, output) = (call.input(), call.output());
        for offset in (0..input.len().min(output.len())).step_by(STEP) {
            let (own, output) = (input.window(offset, STEP), output.window(offset, STEP));
            let Some(reducer) = &call.reducer else {
                output.copy_from(Cache::Keep, own);
                continue;
            };
            let terms = Terms { own, own_position: 0, others: &[], factors: &[call.factor] };
            self.fold.run(reducer, terms, Some(output), None);
        }
        Ok(())
    }
}

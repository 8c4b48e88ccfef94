//! Collectives among the ranks of one host, through shared memory.
//!
//! A collective is a series of rounds in which every rank fills its share of a slot and then reads
//! the others' ([`lockstep`]). A rank's share is bounded ([`layout`]), so memory grows with the
//! ranks, and not with pairs of them or with the message.

mod all_gather;
mod all_reduce;
mod all_to_all;
mod autotune;
mod cache;
mod layout;
mod lockstep;
mod rounds;
mod slots;

use std::sync::Arc;

use ringlet_call::{Cache, CollectiveArgs, Collectives, Exit, Fold, OpType, Terms};
use ringlet_sys::memory::Region;
use ringlet_work::{Error, Monitor, Rank, Result, Spin};

pub(crate) use self::layout::ShmLayout;
use self::rounds::Rounds;
use self::slots::Slots;

/// Segments are cut at multiples of this, which every reducible element's size divides.
const LINE: usize = 64;

/// One rank's end of its host's shared memory.
pub(crate) struct Shm {
    slots: Slots,
    fold: Fold,
}

impl Shm {
    pub(crate) fn new(
        region: Arc<Region>,
        layout: ShmLayout,
        rank: Rank,
        spin: Spin,
    ) -> Result<Self> {
        Ok(Self { slots: Slots::new(region, layout, rank, spin)?, fold: Fold::default() })
    }
}

impl Collectives for Shm {
    fn run(&mut self, call: &CollectiveArgs<'_>, monitor: &mut dyn Monitor) -> Result<(), Exit> {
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

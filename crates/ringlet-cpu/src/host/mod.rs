//! Collectives among the ranks of one host, through shared memory.
//!
//! A collective is a series of rounds in which every rank fills its share of a slot and then reads
//! the others' ([`lockstep`]). A rank's share is bounded ([`plan`]), so memory grows with the
//! ranks, and not with pairs of them or with the message.

mod all_reduce;
mod deal;
mod footprint;
mod lockstep;
mod outboxes;
mod plan;
mod rounds;
mod spread;
mod trial;

use std::sync::Arc;

use ringlet_call::{CollectiveArgs, Collectives, Fingerprint, Fold, OpType, Terms};
use ringlet_work::{Error, Monitor, Rank, Result};

use self::outboxes::Outboxes;
pub(crate) use self::plan::Plan;
use self::rounds::{Rounds, Stop};
use crate::region::Region;
use crate::spin::Spin;

/// Segments are cut at multiples of this, which every reducible element's size divides.
const LINE: usize = 64;

/// One rank's end of its host's shared memory.
pub(crate) struct Host {
    outboxes: Outboxes,
    fold: Fold,
}

impl Host {
    pub(crate) fn new(region: Arc<Region>, plan: Plan, rank: Rank, spin: Spin) -> Result<Self> {
        Ok(Self { outboxes: Outboxes::new(region, plan, rank, spin)?, fold: Fold::default() })
    }
}

impl Collectives for Host {
    fn run(
        &mut self,
        collective: &CollectiveArgs<'_>,
        watch: &mut dyn Monitor,
    ) -> Result<Fingerprint> {
        let mut rounds = Rounds::new(&mut self.outboxes, collective, watch);
        let (rounds, fold) = (&mut rounds, &mut self.fold);
        let outcome = match (collective.op_type, &collective.reducer) {
            (OpType::Barrier, _) => rounds.barrier(),
            (OpType::AllReduce | OpType::Reduce, Some(op)) => {
                all_reduce::run(rounds, fold, op, collective)
            }
            (OpType::ReduceScatter, Some(op)) => deal::reduce_scatter(rounds, fold, op, collective),
            (OpType::Scatter | OpType::AllToAll, _) => deal::all_to_all(rounds, collective),
            (OpType::Broadcast | OpType::Gather | OpType::AllGather, _) => {
                spread::run(rounds, collective)
            }
            (op_type, _) => {
                return Err(Error::System(format!("{op_type} is not a host collective")));
            }
        };
        match outcome {
            Ok(()) | Err(Stop::Disagreed) => Ok(rounds.merged_fingerprint()),
            Err(Stop::Failed(error)) => Err(error),
        }
    }
}

/// The transport of a rank that has no peers. Reductions still run, for their factor.
#[derive(Default)]
pub(crate) struct Alone {
    fold: Fold,
}

impl Collectives for Alone {
    fn run(&mut self, collective: &CollectiveArgs<'_>, _: &mut dyn Monitor) -> Result<Fingerprint> {
        const STEP: usize = 256 << 10;
        let (input, output) = (collective.input(), collective.output());
        for offset in (0..input.len().min(output.len())).step_by(STEP) {
            let (own, output) = (input.window(offset, STEP), output.window(offset, STEP));
            let Some(reducer) = &collective.reducer else {
                output.copy_from(own);
                continue;
            };
            let terms = Terms { own, own_position: 0, others: &[], factors: &[collective.factor] };
            self.fold.run(reducer, terms, Some(output), None);
        }
        Ok(collective.fingerprint)
    }
}

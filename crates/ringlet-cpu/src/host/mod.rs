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

use ringlet_call::{Exchange, Fold, Kind, Stamp, Terms, Transport};
use ringlet_work::{Error, Rank, Result, Watch};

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

impl Transport for Host {
    fn run(&mut self, exchange: &Exchange<'_>, watch: &mut dyn Watch) -> Result<Stamp> {
        let mut rounds = Rounds::new(&mut self.outboxes, exchange, watch);
        let (rounds, fold) = (&mut rounds, &mut self.fold);
        let outcome = match (exchange.kind, &exchange.reducer) {
            (Kind::Barrier, _) => rounds.barrier(),
            (Kind::AllReduce | Kind::Reduce, Some(op)) => {
                all_reduce::run(rounds, fold, op, exchange)
            }
            (Kind::ReduceScatter, Some(op)) => deal::reduce_scatter(rounds, fold, op, exchange),
            (Kind::Scatter | Kind::AllToAll, _) => deal::all_to_all(rounds, exchange),
            (Kind::Broadcast | Kind::Gather | Kind::AllGather, _) => spread::run(rounds, exchange),
            (kind, _) => return Err(Error::System(format!("{kind} is not a host collective"))),
        };
        match outcome {
            Ok(()) | Err(Stop::Disagreed) => Ok(rounds.merged_stamp()),
            Err(Stop::Failed(error)) => Err(error),
        }
    }
}

/// The transport of a rank that has no peers. Reductions still run, for their factor.
#[derive(Default)]
pub(crate) struct Alone {
    fold: Fold,
}

impl Transport for Alone {
    fn run(&mut self, exchange: &Exchange<'_>, _: &mut dyn Watch) -> Result<Stamp> {
        const STEP: usize = 256 << 10;
        let (input, output) = (exchange.input(), exchange.output());
        for offset in (0..input.len().min(output.len())).step_by(STEP) {
            let (own, output) = (input.window(offset, STEP), output.window(offset, STEP));
            let Some(reducer) = &exchange.reducer else {
                output.copy_from(own);
                continue;
            };
            let terms = Terms { own, own_position: 0, others: &[], factors: &[exchange.factor] };
            self.fold.run(reducer, terms, Some(output), None);
        }
        Ok(exchange.stamp)
    }
}

//! Collectives in a group that spans hosts: shared memory within each, TCP between them.
//!
//! A host's first rank leads it. A collective goes up to the leaders, across the network and down
//! again, so what a host's ranks have in common crosses the network once. A large one is shared
//! among *rails*: the second rank of every host takes a part across, and so on. Ranks may be placed
//! in any numbers and any order.

mod copy;
mod dialer;
mod placement;
mod reduce;
mod steps;

use ringlet_call::{CollectiveArgs, Collectives, Exit, OpType};
use ringlet_net::{Tcp, Tuning};
use ringlet_work::{Error, Monitor, Rank, Result, Spin};

use self::placement::Placement;
use self::steps::{Phase, Steps};
use crate::membership::Membership;

/// `open_shm` makes the transport among the given ranks, which are those on this host.
pub(crate) fn open(
    group: &Membership,
    open_shm: impl FnOnce(&[Rank]) -> Result<Box<dyn Collectives>>,
) -> Result<Box<dyn Collectives>> {
    let tuning = tuning(group);
    let spin = if group.spin().is_oversubscribed() { Spin::Never } else { Spin::Network };
    let tcp = Tcp::new(group.rank_info, dialer::open(group)?, tuning, spin);
    let hosts = group.peers.iter().map(|&peer| group.node.host_of(peer));
    let placement = Placement::new(hosts, group.rank_info.rank);
    if placement.hosts.len() == group.rank_info.size {
        return Ok(Box::new(tcp));
    }
    let shm = open_shm(placement.local_ranks())?;
    Ok(Box::new(Hierarchical { placement, tuning, shm, tcp, staging: Vec::new() }))
}

pub(crate) fn tuning(group: &Membership) -> Tuning {
    let usual = Tuning::default();
    let segment = group.settings.slot_size.filter(|&slot| slot < usual.segment);
    segment.map_or(usual, Tuning::with_segment)
}

struct Hierarchical {
    placement: Placement,
    tuning: Tuning,
    shm: Box<dyn Collectives>,
    tcp: Tcp,
    /// Where a rank keeps its host's partial results, if it has no output to keep them in.
    staging: Vec<u8>,
}

impl Collectives for Hierarchical {
    fn run(&mut self, call: &CollectiveArgs<'_>, monitor: &mut dyn Monitor) -> Result<(), Exit> {
        let Self { placement, tuning, shm, tcp, staging } = self;
        let phase = Phase::Entered(call.fingerprint);
        let steps =
            &mut Steps { placement, tuning: *tuning, shm: shm.as_mut(), tcp, monitor, phase };
        match (call.op_type, call.reducer) {
            (OpType::Barrier, _) => Ok(()),
            (OpType::Broadcast, _) => copy::broadcast(steps, call),
            (OpType::AllGather, _) => copy::all_gather(steps, call),
            (op_type, _) if op_type.is_pairwise() => copy::pairwise(steps, call),
            (_, Some(reducer)) => reduce::run(steps, call, reducer, staging),
            (op_type, None) => Err(Error::System(format!("{op_type} is not a collective")).into()),
        }?;
        steps.agree()
    }
}

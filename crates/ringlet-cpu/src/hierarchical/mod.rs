//! Collectives in a group that spans hosts: shared memory within each, TCP between them.
//!
//! A host's first rank leads it. A collective goes up to the leaders, across the network and down
//! again, so what a host's ranks have in common crosses the network once. Ranks may be placed in
//! any numbers and any order.

mod copy;
mod dialer;
mod placement;
mod reduce;
mod steps;

use ringlet_call::{CollectiveArgs, Collectives, Fingerprint, OpType};
use ringlet_net::{Tcp, Tuning};
use ringlet_work::{Error, Monitor, Rank, Result};

use self::dialer::NodeDialer;
use self::placement::Placement;
use self::steps::{Exit, Steps};
use crate::membership::Membership;

/// `open_shm` makes the transport among the given ranks, which are those on this host.
pub(crate) fn open(
    group: &Membership,
    open_shm: impl FnOnce(&[Rank]) -> Result<Box<dyn Collectives>>,
) -> Result<Box<dyn Collectives>> {
    let usual = Tuning::default();
    let tuning = group.settings.slot_size.filter(|&slot| slot < usual.segment);
    let tuning = tuning.map_or(usual, Tuning::with_segment);
    let dialer = Box::new(NodeDialer::new(group)?);
    let tcp = Tcp::new(group.rank_info, dialer, tuning, !group.spin().is_oversubscribed());
    let hosts = group.peers.iter().map(|&peer| group.node.host_of(peer));
    let placement = Placement::new(hosts, group.rank_info.rank);
    if placement.hosts.len() == group.rank_info.size {
        return Ok(Box::new(tcp));
    }
    let host = open_shm(placement.local_ranks())?;
    Ok(Box::new(Hierarchical { placement, tuning, host, tcp, staging: Vec::new() }))
}

struct Hierarchical {
    placement: Placement,
    tuning: Tuning,
    host: Box<dyn Collectives>,
    tcp: Tcp,
    /// Where a leader keeps its host's partial results, if it has no output to keep them in.
    staging: Vec<u8>,
}

impl Collectives for Hierarchical {
    fn run(
        &mut self,
        collective: &CollectiveArgs<'_>,
        monitor: &mut dyn Monitor,
    ) -> Result<Fingerprint> {
        let Self { placement, tuning, host, tcp, staging } = self;
        let mut steps = Steps::new(placement, host.as_mut(), tcp, monitor, collective.fingerprint);
        let outcome = match (collective.op_type, collective.reducer) {
            (OpType::Barrier, _) => Ok(()),
            (OpType::Broadcast, _) => copy::broadcast(&mut steps, collective),
            (OpType::AllGather, _) => copy::all_gather(&mut steps, collective),
            (op_type, _) if op_type.is_pairwise() => copy::pairwise(&mut steps, collective),
            (_, Some(reducer)) => reduce::run(&mut steps, collective, reducer, *tuning, staging),
            (op_type, None) => return Err(Error::System(format!("{op_type} is not a collective"))),
        };
        match outcome.and_then(|()| steps.agree()) {
            Ok(()) => Ok(Fingerprint { balance: 0, ..collective.fingerprint }),
            Err(Exit::Mismatch(merged)) => Ok(merged),
            Err(Exit::Failed(error)) => Err(error),
        }
    }
}

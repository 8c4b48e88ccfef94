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

use ringlet_call::{Exchange, Kind, Stamp, Transport};
use ringlet_net::{Tcp, Tuning};
use ringlet_work::{Error, Rank, Result, Watch};

use self::dialer::NodeDialer;
use self::placement::Placement;
use self::steps::{Steps, Stop};
use crate::membership::Membership;

/// `open_host` makes the transport among the given ranks, which are those on this host.
pub(crate) fn open(
    group: &Membership,
    open_host: impl FnOnce(&[Rank]) -> Result<Box<dyn Transport>>,
) -> Result<Box<dyn Transport>> {
    let usual = Tuning::default();
    let tuning = group.settings.slot_size.filter(|&slot| slot < usual.segment);
    let tuning = tuning.map_or(usual, Tuning::with_segment);
    let dialer = Box::new(NodeDialer::new(group)?);
    let tcp = Tcp::new(group.seat, dialer, tuning, !group.spin().is_crowded());
    let hosts = group.peers.iter().map(|&peer| group.node.host_of(peer));
    let placement = Placement::new(hosts, group.seat.rank);
    if placement.hosts.len() == group.seat.size {
        return Ok(Box::new(tcp));
    }
    let host = open_host(placement.neighbours())?;
    Ok(Box::new(Cluster { placement, tuning, host, tcp, stage: Vec::new() }))
}

struct Cluster {
    placement: Placement,
    tuning: Tuning,
    host: Box<dyn Transport>,
    tcp: Tcp,
    /// Where a leader keeps its host's partial results, if it has no output to keep them in.
    stage: Vec<u8>,
}

impl Transport for Cluster {
    fn run(&mut self, exchange: &Exchange<'_>, watch: &mut dyn Watch) -> Result<Stamp> {
        let Self { placement, tuning, host, tcp, stage } = self;
        let mut steps = Steps::new(placement, host.as_mut(), tcp, watch, exchange.stamp);
        let outcome = match (exchange.kind, exchange.reducer) {
            (Kind::Barrier, _) => Ok(()),
            (Kind::Broadcast, _) => copy::broadcast(&mut steps, exchange),
            (Kind::AllGather, _) => copy::all_gather(&mut steps, exchange),
            (kind, _) if kind.is_pairwise() => copy::pairwise(&mut steps, exchange),
            (_, Some(reducer)) => reduce::run(&mut steps, exchange, reducer, *tuning, stage),
            (kind, None) => return Err(Error::System(format!("{kind} is not a collective"))),
        };
        match outcome.and_then(|()| steps.settle()) {
            Ok(()) => Ok(Stamp { balance: 0, ..exchange.stamp }),
            Err(Stop::Disagreed(merged)) => Ok(merged),
            Err(Stop::Failed(error)) => Err(error),
        }
    }
}

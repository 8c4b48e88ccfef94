//! Picks how a group's collectives travel, at the first of them.

use ringlet_call::Collectives;
use ringlet_work::{Monitor, Rank, Result};

use crate::control::{Channel, Endpoint};
use crate::hierarchical;
use crate::membership::Membership;
use crate::shm::{Shm, ShmLayout, SingleRank};

pub(super) fn open(group: &Membership, monitor: &mut dyn Monitor) -> Result<Box<dyn Collectives>> {
    if !group.is_on_one_host() {
        return hierarchical::open(group, |ranks| open_shm(group, ranks, monitor));
    }
    open_shm(group, &(0..group.rank_info.size).collect::<Vec<_>>(), monitor)
}

/// The transport among `ranks`, which are all the group's ranks on this host, in order. It numbers
/// them from 0; `monitor` here takes ranks of the group.
fn open_shm(
    group: &Membership,
    ranks: &[Rank],
    monitor: &mut dyn Monitor,
) -> Result<Box<dyn Collectives>> {
    let [leader, _, ..] = ranks else { return Ok(Box::new(SingleRank::default())) };
    let layout = ShmLayout::new(ranks.len(), group.settings.slot_size, group.spin());
    let mut connector = group.connector(Channel::Slots);
    let region = if *leader == group.rank_info.rank {
        connector.share(layout.bytes(), &ranks[1..])?
    } else {
        loop {
            let arrival = connector.wait(monitor.blocked(&[*leader])?).pop();
            if let Some((_, Endpoint::Memory(region))) = arrival {
                monitor.resumed();
                break region;
            }
        }
    };
    let place = ranks.partition_point(|&rank| rank < group.rank_info.rank);
    Ok(Box::new(Shm::new(region, layout, place, group.spin())?))
}

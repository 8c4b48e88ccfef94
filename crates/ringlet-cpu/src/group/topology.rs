//! Picks how a group's collectives travel, at the first of them.

use ringlet_call::Collectives;
use ringlet_work::{Monitor, Rank, Result};

use crate::control::Message;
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
    let [leader, followers @ ..] = ranks else { return Ok(Box::new(SingleRank::default())) };
    if followers.is_empty() {
        return Ok(Box::new(SingleRank::default()));
    }
    let layout = ShmLayout::new(ranks.len(), group.settings.slot_size, group.spin());
    let region = if *leader == group.rank_info.rank {
        let shared = group.node.allocate(layout.bytes())?;
        followers.iter().for_each(|&rank| group.send(rank, Message::Slots, Some(shared.clone())));
        shared.region
    } else {
        loop {
            if let Some(region) =
                group.group_state.find(monitor.blocked(&[*leader])?, |p| p.slots.take())
            {
                monitor.resumed();
                break region;
            }
        }
    };
    let place = ranks.partition_point(|&rank| rank < group.rank_info.rank);
    Ok(Box::new(Shm::new(region, layout, place, group.spin())?))
}

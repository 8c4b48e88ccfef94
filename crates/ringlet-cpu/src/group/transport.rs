//! Picks how a group's collectives travel, at the first of them.

use ringlet_call::Collectives;
use ringlet_work::{Monitor, Rank, Result};

use crate::cluster;
use crate::host::{Alone, Host, Plan};
use crate::membership::Membership;
use crate::node::Message;

pub(super) fn open(group: &Membership, watch: &mut dyn Monitor) -> Result<Box<dyn Collectives>> {
    if !group.is_on_one_host() {
        return cluster::open(group, |ranks| open_host(group, ranks, watch));
    }
    open_host(group, &(0..group.rank_info.size).collect::<Vec<_>>(), watch)
}

/// The transport among `ranks`, which are all the group's ranks on this host, in order. It numbers
/// them from 0; `watch` here takes ranks of the group.
fn open_host(
    group: &Membership,
    ranks: &[Rank],
    watch: &mut dyn Monitor,
) -> Result<Box<dyn Collectives>> {
    let [leader, followers @ ..] = ranks else { return Ok(Box::new(Alone::default())) };
    if followers.is_empty() {
        return Ok(Box::new(Alone::default()));
    }
    let plan = Plan::new(ranks.len(), group.settings.slot_size, group.spin());
    let region = if *leader == group.rank_info.rank {
        let parcel = group.node.allocate(plan.bytes())?;
        followers
            .iter()
            .for_each(|&rank| group.send(rank, Message::Outboxes, Some(parcel.clone())));
        parcel.region
    } else {
        loop {
            if let Some(region) = group.desk.find(watch.blocked(&[*leader])?, |p| p.outboxes.take())
            {
                watch.resumed();
                break region;
            }
        }
    };
    let place = ranks.partition_point(|&rank| rank < group.rank_info.rank);
    Ok(Box::new(Host::new(region, plan, place, group.spin())?))
}

//! Picks how a group's collectives travel, at the first of them.

use ringlet_call::Collectives;
use ringlet_work::{Monitor, Rank, Result};

use crate::hierarchical;
use crate::membership::Membership;
use crate::shm::{Shm, SingleRank};

pub(super) fn open(group: &Membership, monitor: &mut dyn Monitor) -> Result<Box<dyn Collectives>> {
    if !group.is_on_one_host() {
        return hierarchical::open(group, |ranks| open_shm(group, ranks, monitor));
    }
    open_shm(group, &(0..group.rank_info.size).collect::<Vec<_>>(), monitor)
}

/// The transport among `ranks`, which are all the group's ranks on this host.
fn open_shm(
    group: &Membership,
    ranks: &[Rank],
    monitor: &mut dyn Monitor,
) -> Result<Box<dyn Collectives>> {
    if ranks.len() == 1 {
        return Ok(Box::new(SingleRank::default()));
    }
    Ok(Box::new(Shm::open(group, ranks, monitor)?))
}

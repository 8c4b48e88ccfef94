//! Picks how a group's collectives travel, at the first of them.

use ringlet_call::Collectives;
use ringlet_work::{Monitor, NamedRanks, Rank, Result};

use crate::hierarchical;
use crate::membership::Membership;
use crate::shm::{Shm, ShmLayout, SingleRank};

pub(super) fn open(group: &Membership, monitor: &mut dyn Monitor) -> Result<Box<dyn Collectives>> {
    describe(group);
    if !group.is_on_one_host() {
        return hierarchical::open(group, |ranks| open_shm(group, ranks, monitor));
    }
    open_shm(group, &(0..group.rank_info.size).collect::<Vec<_>>(), monitor)
}

fn describe(group: &Membership) {
    let (near, far): (Vec<_>, Vec<_>) = group.others().partition(|&r| group.shares_host_with(r));
    let names = |ranks: &[Rank]| NamedRanks::unmet(group.labels_of(ranks));
    let mut ways = Vec::new();
    if !near.is_empty() {
        let (peers, spin) = (names(&near), group.spin());
        let layout = ShmLayout::new(near.len() + 1, group.settings.slot_size, spin);
        ways.push(format!("shared memory to {peers}: {layout}; waits: {spin:?}"));
    }
    if !far.is_empty() {
        ways.push(format!("TCP to {}: {}", names(&far), hierarchical::tuning(group)));
    }
    let ways = String::from_iter(ways.iter().map(|way| format!("\n  {way}")));
    log::debug!(
        "group {:?}: {} of {}{ways}",
        group.name,
        names(&[group.rank_info.rank]),
        group.rank_info.size
    );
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

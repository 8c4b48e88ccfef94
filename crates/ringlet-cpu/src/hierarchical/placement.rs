//! Which of a group's ranks share a host.

use std::collections::HashMap;

use ringlet_call::RankInfo;
use ringlet_work::Rank;

pub(super) struct Placement {
    pub(super) rank_info: RankInfo,
    /// Each host's ranks, in order. Hosts go by their first ranks.
    pub(super) hosts: Vec<Vec<Rank>>,
    /// This rank's host.
    pub(super) host: usize,
    /// This rank's position on its host. The leader's is 0.
    pub(super) local_rank: usize,
    /// The rank of each host that has this one's local rank; empty if some host has none.
    pub(super) cross_ranks: Vec<Rank>,
    /// How many ranks of each host share a large collective's network traffic.
    pub(super) rails: usize,
}

impl Placement {
    /// `host_ids` has one for each rank, equal for those that share a host.
    pub(super) fn new(host_ids: impl Iterator<Item = usize>, rank: Rank) -> Self {
        let mut hosts: Vec<Vec<Rank>> = Vec::new();
        let mut numbers = HashMap::new();
        for (rank, id) in host_ids.enumerate() {
            let number = *numbers.entry(id).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            hosts[number].push(rank);
        }
        let (host, local_rank) = locate(&hosts, rank);
        let cross_ranks = hosts.iter().map(|ranks| ranks.get(local_rank).copied());
        let cross_ranks = cross_ranks.collect::<Option<_>>().unwrap_or_default();
        let counts = || hosts.iter().map(Vec::len);
        let (fewest, most) = (counts().min().unwrap_or(1), counts().max().unwrap_or(1));
        // The ranks in rails do all their host's adding, so they must be a fair share of it.
        let rails = if 2 * fewest >= most { fewest } else { 1 };
        let rank_info = RankInfo { rank, size: counts().sum() };
        Self { rank_info, hosts, host, local_rank, cross_ranks, rails }
    }

    /// The ranks on this host, this one included.
    pub(super) fn local_ranks(&self) -> &[Rank] {
        &self.hosts[self.host]
    }

    /// The host of `rank`, and its local rank there.
    pub(super) fn locate(&self, rank: Rank) -> (usize, usize) {
        locate(&self.hosts, rank)
    }

    pub(super) fn leads(&self) -> bool {
        self.local_rank == 0
    }
}

fn locate(hosts: &[Vec<Rank>], rank: Rank) -> (usize, usize) {
    let mut hosts = hosts.iter().enumerate();
    hosts
        .find_map(|(host, ranks)| Some((host, ranks.binary_search(&rank).ok()?)))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_may_be_placed_unevenly_and_in_any_order() {
        let placed = |rank| Placement::new([7, 2, 7, 2, 2].into_iter(), rank);
        assert_eq!(placed(3).hosts, [vec![0, 2], vec![1, 3, 4]]);
        assert_eq!((placed(3).host, placed(3).local_rank, placed(3).rails), (1, 1, 2));
        assert_eq!((placed(3).cross_ranks, placed(4).cross_ranks), (vec![2, 3], vec![]));
        assert_eq!(placed(0).locate(4), (1, 2));
    }
}

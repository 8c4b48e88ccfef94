//! Who talks to whom in the first step: recursive doubling, for any radix and any P.
//!
//! The hosts are cut into at most `radix` blocks whose sizes differ by one at most, each block is
//! cut again, and so on down to single hosts. Rounds run from the smallest blocks up. Before a
//! round, all hosts of a block know the same. In it, each hears from one host of every sibling
//! block: the one at its own offset, wrapped round if that block is shorter. So after
//! ceil(log_radix P) rounds each host has heard of every host exactly once, and all have combined
//! the same blocks in the same order. No host sits out a round for P not being a power.

use std::ops::Range;

use smallvec::SmallVec;

/// One host's view of one round.
#[derive(Clone, Debug)]
pub(super) struct Round {
    /// The hosts that know the same after this round.
    pub(super) hosts: Range<usize>,
    blocks: usize,
    /// The host whose view this is.
    pub(super) me: usize,
    /// The one among `hosts` whose knowledge goes on to the root in later rounds.
    pub(super) towards_root: usize,
}

/// The rounds of host `me`, first to last. A lone host has one, with nobody in it.
pub(super) fn rounds(me: usize, hosts: usize, radix: usize, root: usize) -> SmallVec<[Round; 4]> {
    let mut rounds = SmallVec::new();
    let (mut hosts, mut towards_root) = (0..hosts, root);
    loop {
        // The fewest blocks that add no round.
        let blocks = hosts.len().div_ceil(radix.pow(depth(hosts.len(), radix) - 1));
        let round = Round { hosts, blocks, me, towards_root };
        hosts = round.block_of(me);
        towards_root = round.source(towards_root, &hosts);
        rounds.insert(0, round);
        if hosts.len() == 1 {
            return rounds;
        }
    }
}

/// The most rounds that any host has.
pub(super) fn depth(hosts: usize, radix: usize) -> u32 {
    (hosts - 1).checked_ilog(radix).map_or(1, |log| log + 1)
}

impl Round {
    /// The blocks that meet, in order.
    pub(super) fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (start, len, blocks) = (self.hosts.start, self.hosts.len(), self.blocks);
        (0..blocks)
            .map(move |index| start + index * len / blocks..start + (index + 1) * len / blocks)
    }

    pub(super) fn block_of(&self, host: usize) -> Range<usize> {
        self.blocks().find(|block| block.contains(&host)).unwrap_or(host..host + 1)
    }

    /// The host that speaks for `block` to `destination`: itself, in its own block.
    fn source(&self, destination: usize, block: &Range<usize>) -> usize {
        block.start + (destination - self.block_of(destination).start) % block.len()
    }

    fn other_blocks(&self) -> impl Iterator<Item = Range<usize>> {
        self.blocks().filter(|block| !block.contains(&self.me))
    }

    /// The hosts that this one hears from, in order.
    pub(super) fn sources(&self) -> impl Iterator<Item = usize> {
        self.other_blocks().map(|block| self.source(self.me, &block))
    }

    /// The hosts that hear from this one: none, one or two in each other block.
    pub(super) fn destinations(&self) -> impl Iterator<Item = usize> {
        let mine = self.block_of(self.me);
        self.other_blocks()
            .flat_map(move |block| block.skip(self.me - mine.start).step_by(mine.len()))
    }

    /// How many of the sources come before this host.
    pub(super) fn position(&self) -> usize {
        self.blocks().take_while(|block| !block.contains(&self.me)).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_host_hears_of_every_host_once_from_hosts_that_speak_to_it() {
        for (hosts, radix) in (1..70).flat_map(|hosts| [2, 3, 4].map(|radix| (hosts, radix))) {
            let all: Vec<_> = (0..hosts).map(|me| rounds(me, hosts, radix, 0)).collect();
            let view = |host: usize, of: &Round| all[host].iter().find(|r| r.hosts == of.hosts);
            for (me, mine) in all.iter().enumerate() {
                assert!(mine.len() <= depth(hosts, radix) as usize);
                let mut heard = vec![me];
                for round in mine {
                    heard.extend(round.sources().flat_map(|source| round.block_of(source)));
                    for peer in round.hosts.clone() {
                        let speaks = view(peer, round).unwrap().destinations().any(|to| to == me);
                        assert_eq!(speaks, round.sources().any(|from| from == peer));
                    }
                }
                heard.sort_unstable();
                assert!(heard.into_iter().eq(0..hosts));
            }
        }
    }
}

//! How many cores the ranks on a machine have each.

use ringlet_sys::host;
use serde::{Deserialize, Serialize};

/// The cores that a process may run on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Cores {
    /// Its affinity, a bit for each core.
    mask: Vec<u8>,
    /// What its cgroup's quota allows, where that is less than the affinity does.
    quota: Option<usize>,
}

impl Cores {
    pub(super) fn of_this_process() -> Self {
        let (usable, mut mask) = (host::usable_cores(), Vec::new());
        for core in host::affinity() {
            mask.resize(core / 8 + 1, 0);
            mask[core / 8] |= 1 << (core % 8);
        }
        let quota = (usable < count(&mask)).then_some(usable);
        Self { mask, quota }
    }

    /// The whole cores for each of one machine's ranks. Ranks pinned to a core each have one,
    /// though each sees no other.
    pub(super) fn for_each<'a>(ranks: impl Iterator<Item = &'a Self>) -> usize {
        let (mut union, mut quota, mut total) = (Vec::new(), usize::MAX, 0);
        for cores in ranks {
            union.resize(union.len().max(cores.mask.len()), 0);
            union.iter_mut().zip(&cores.mask).for_each(|(all, own)| *all |= own);
            quota = quota.min(cores.quota.unwrap_or(usize::MAX));
            total += 1;
        }
        count(&union).min(quota) / total.max(1)
    }
}

fn count(mask: &[u8]) -> usize {
    mask.iter().map(|byte| byte.count_ones() as usize).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn each(ranks: &[(u8, Option<usize>)]) -> usize {
        let cores: Vec<_> =
            ranks.iter().map(|&(mask, quota)| Cores { mask: vec![mask], quota }).collect();
        Cores::for_each(cores.iter())
    }

    #[test]
    fn ranks_share_the_cores_that_any_of_them_may_use() {
        assert_eq!(each(&[(0b01, None), (0b10, None)]), 1);
        assert_eq!(each(&[(0xff, None), (0xff, None), (0xff, None)]), 2);
        assert_eq!(each(&[(0b01, None), (0b01, None)]), 0);
        assert_eq!(each(&[(0xff, Some(1)), (0xff, Some(1))]), 0);
    }
}

//! Whether the ranks on a machine have a core each.

use ringlet_sys::host;
use ringlet_work::Spin;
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

    /// How the ranks of one machine should wait. Ranks pinned to a core each have room, though
    /// each sees only one.
    pub(super) fn spin_for<'a>(ranks: impl Iterator<Item = &'a Self>) -> Spin {
        let (mut union, mut quota, mut total) = (Vec::new(), usize::MAX, 0);
        for cores in ranks {
            union.resize(union.len().max(cores.mask.len()), 0);
            union.iter_mut().zip(&cores.mask).for_each(|(all, own)| *all |= own);
            quota = quota.min(cores.quota.unwrap_or(usize::MAX));
            total += 1;
        }
        if total <= count(&union).min(quota) { Spin::Dedicated } else { Spin::Oversubscribed }
    }
}

fn count(mask: &[u8]) -> usize {
    mask.iter().map(|byte| byte.count_ones() as usize).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spin(ranks: &[(u8, Option<usize>)]) -> Spin {
        let cores: Vec<_> =
            ranks.iter().map(|&(mask, quota)| Cores { mask: vec![mask], quota }).collect();
        Cores::spin_for(cores.iter())
    }

    #[test]
    fn ranks_spin_only_if_each_can_have_a_core() {
        assert_eq!(spin(&[(0b01, None), (0b10, None)]), Spin::Dedicated);
        assert_eq!(spin(&[(0b01, None), (0b01, None)]), Spin::Oversubscribed);
        assert_eq!(spin(&[(0xff, Some(1)), (0xff, Some(1))]), Spin::Oversubscribed);
    }
}

//! What a rank can tell about the machine that it runs on.

use std::os::unix::fs::MetadataExt;

use ringlet_call::stable_hash;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::spin::Spin;

/// Equal for processes that share a kernel. Clones of one virtual machine may share it too.
pub(super) fn kernel_id() -> u64 {
    stable_hash(std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default())
}

/// Differs between processes that cannot share memory, which spares trying to reach them.
pub(super) fn host_hint(label: Option<&str>) -> u64 {
    let network = std::fs::metadata("/proc/thread-self/ns/net").map(|file| file.ino()).ok();
    stable_hash((kernel_id(), network, rustix::process::geteuid().as_raw(), label))
}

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
        let usable = usable_cores();
        let affinity = sched_getaffinity(None).ok();
        let allowed = |core| affinity.as_ref().map_or(core < usable, |set| set.is_set(core));
        let mut mask = Vec::new();
        for core in (0..CpuSet::MAX_CPU).filter(|&core| allowed(core)) {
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

/// The cores that this process may use, by its affinity and its cgroup's quota.
pub fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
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

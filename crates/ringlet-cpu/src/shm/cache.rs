//! Whether the copies of a call should leave its output in the cache.
//!
//! `memcpy` makes this choice too, but it sees only one piece of the call.

use std::sync::LazyLock;

use ringlet_call::{Cache, CollectiveArgs, OpType, Span};

/// A message this small goes through the cache on any machine.
const ALWAYS_KEPT: usize = 4 << 20;
/// A virtual machine's few cores may report a whole socket's cache.
const LARGEST_SHARE: usize = 16 << 20;

/// Bypasses the cache once no more than half of what a rank touches could stay there.
#[inline]
pub(super) fn cache_for(collective: &CollectiveArgs<'_>) -> Cache {
    static SHARE: LazyLock<usize> = LazyLock::new(|| share_of_a_core().unwrap_or(0));
    let total = |spans: &[Span<'_>]| spans.iter().map(Span::len).sum::<usize>();
    let (read, written) = (total(collective.inputs), total(collective.outputs));
    let touched =
        if collective.op_type == OpType::Broadcast { read.max(written) } else { read + written };
    if read.max(written) > ALWAYS_KEPT && touched >= 2 * LARGEST_SHARE.min(*SHARE) {
        Cache::Bypass
    } else {
        Cache::Keep
    }
}

/// The third-level cache, divided among the processors that share it.
fn share_of_a_core() -> Option<usize> {
    let read = |name| std::fs::read_to_string(format!("{THIRD_LEVEL}/{name}")).ok();
    share(&read("size")?, &read("shared_cpu_map")?)
}

const THIRD_LEVEL: &str = "/sys/devices/system/cpu/cpu0/cache/index3";

fn share(size: &str, hexadecimal_mask: &str) -> Option<usize> {
    let digits = hexadecimal_mask.chars().filter_map(|digit| digit.to_digit(16));
    let sharers: u32 = digits.map(u32::count_ones).sum();
    ringlet_work::units::parse_size(size).ok()?.checked_div(sharers as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_read_as_the_kernel_writes_it() {
        assert_eq!(share("32768K\n", "000000ff,000000ff\n"), Some(2 << 20));
        assert_eq!(share("32768K\n", "0\n"), None);
    }
}

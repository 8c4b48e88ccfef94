//! Whether the copies of a call should leave its output in the cache.
//!
//! `memcpy` makes this choice too, but it sees only one piece of the call.

use std::sync::LazyLock;

use ringlet_call::{Cache, CollectiveArgs, OpType, total_len};

/// A message this small goes through the cache on any machine.
const ALWAYS_KEPT: usize = 4 << 20;
/// A virtual machine's few cores may report a whole socket's cache.
const LARGEST_SHARE: usize = 16 << 20;

#[inline]
pub(crate) fn cache_for(call: &CollectiveArgs<'_>) -> Cache {
    let (read, written) = (total_len(call.inputs), total_len(call.outputs));
    let touched =
        if call.op_type == OpType::Broadcast { read.max(written) } else { read + written };
    cache_for_sizes(read.max(written), touched)
}

/// For `len` bytes that a rank copies straight from where they lie.
pub(crate) fn cache_for_copy(len: usize) -> Cache {
    cache_for_sizes(len, 2 * len)
}

/// Bypasses the cache once no more than two thirds of what a rank touches could stay there.
#[inline]
fn cache_for_sizes(message: usize, touched: usize) -> Cache {
    static SHARE: LazyLock<usize> =
        LazyLock::new(|| ringlet_sys::host::cache_per_core().unwrap_or(0));
    if message > ALWAYS_KEPT && touched >= LARGEST_SHARE.min(*SHARE) / 2 * 3 {
        Cache::Bypass
    } else {
        Cache::Keep
    }
}

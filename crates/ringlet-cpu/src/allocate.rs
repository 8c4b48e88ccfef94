//! Memory whose size a caller or a peer chooses.

use ringlet_work::{Error, Result};

/// From this size on, faulting pages in one at a time takes longer than filling them.
const HUGE: usize = 4 << 20;

/// A lack of memory is an error here, not an abort.
pub(crate) fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| Error::system(format!("allocate {len} bytes"), "out of memory"))?;
    if len >= HUGE {
        ringlet_sys::memory::prefer_huge_pages(&mut bytes);
    }
    Ok(bytes)
}

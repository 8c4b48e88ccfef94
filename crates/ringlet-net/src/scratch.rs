//! Buffers that are kept from call to call, since fresh memory costs a page fault a page.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// A pool. It holds as many buffers as were ever leased together.
#[derive(Default)]
pub(crate) struct Scratch {
    free: RefCell<Vec<Vec<u8>>>,
}

/// Bytes of no particular value, leased from a [`Scratch`].
pub(crate) struct Lease<'a> {
    pool: &'a Scratch,
    buffer: Vec<u8>,
    len: usize,
}

impl Scratch {
    /// The smallest buffer that fits, or else the largest, grown.
    pub(crate) fn lease(&self, len: usize) -> Lease<'_> {
        let mut free = self.free.borrow_mut();
        let misfit = |index: &usize| (free[*index].len() < len, free[*index].len().abs_diff(len));
        let best = if len == 0 { None } else { (0..free.len()).min_by_key(misfit) };
        let mut buffer = best.map(|index| free.swap_remove(index)).unwrap_or_default();
        if buffer.len() < len {
            buffer = vec![0; len];
        }
        Lease { pool: self, buffer, len }
    }

    /// The bytes held, when none are leased.
    pub(crate) fn size(&self) -> usize {
        self.free.borrow().iter().map(Vec::len).sum()
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if !self.buffer.is_empty() {
            self.pool.free.borrow_mut().push(std::mem::take(&mut self.buffer));
        }
    }
}

impl Deref for Lease<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[..self.len]
    }
}

impl DerefMut for Lease<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.len]
    }
}

//! A queue of bytes that has memory only while it holds some. A rank may have thousands of streams,
//! of which few are in use at a time.

use std::cell::RefCell;
use std::ops::Range;

/// Holds a collective's segment as records, so that it goes to the kernel in one call.
pub(super) const CAPACITY: usize = 576 << 10;
/// Enough for the streams of one connection.
const MOST_SPARE: usize = 20;

thread_local! {
    /// Fresh memory costs a page fault a page.
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
pub(super) struct Buffer {
    memory: Vec<u8>,
    filled: Range<usize>,
}

impl Buffer {
    pub(super) fn contents(&self) -> &[u8] {
        &self.memory[self.filled.clone()]
    }

    /// Gives `write` all the room behind the contents, and keeps as many bytes as it says.
    pub(super) fn fill<E>(
        &mut self,
        write: impl FnOnce(&mut [u8]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if self.memory.is_empty() {
            self.memory = SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| vec![0; CAPACITY]);
        }
        let written = write(&mut self.memory[self.filled.end..]);
        self.filled.end += written.as_ref().unwrap_or(&0);
        self.consume(0);
        written
    }

    pub(super) fn consume(&mut self, len: usize) {
        self.filled.start += len;
        if self.filled.is_empty() && !self.memory.is_empty() {
            let Self { memory, .. } = std::mem::take(self);
            SPARE.with_borrow_mut(|spare| {
                spare.extend((spare.len() < MOST_SPARE).then_some(memory))
            });
        }
    }

    /// Moves the contents to the front, to make room.
    pub(super) fn compact(&mut self) {
        self.memory.copy_within(self.filled.clone(), 0);
        self.filled = 0..self.filled.len();
    }
}

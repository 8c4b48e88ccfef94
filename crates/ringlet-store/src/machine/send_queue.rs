//! The replies that a client has yet to be sent.

use std::collections::VecDeque;

use super::table::Value;

/// A longer value is shared with the table, so that many readers of it cost no memory.
const COPIED_BYTES: usize = 256;

#[derive(Debug)]
enum Chunk {
    Own(Vec<u8>),
    Shared(Value),
}

impl Chunk {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Shared(value) => value,
        }
    }
}

/// Bytes for one client, in order.
#[derive(Debug, Default)]
pub struct SendQueue {
    chunks: VecDeque<Chunk>,
    /// How much of the first chunk is gone.
    sent: usize,
    len: usize,
}

impl SendQueue {
    /// The number of bytes waiting.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether all has been sent.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The waiting bytes.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let mut skip = self.sent;
        self.chunks.iter().map(move |chunk| &chunk.bytes()[std::mem::take(&mut skip)..])
    }

    /// Forgets the first `count` waiting bytes.
    pub fn advance(&mut self, count: usize) {
        self.len -= count;
        self.sent += count;
        while let Some(len) = self.chunks.front().map(|chunk| chunk.bytes().len())
            && len <= self.sent
        {
            self.sent -= len;
            self.chunks.pop_front();
        }
        if self.chunks.is_empty() {
            self.chunks.shrink_to(4);
        }
    }

    pub(super) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        if bytes.is_empty() {
            return self;
        }
        self.len += bytes.len();
        // A chunk that is partly sent must not grow, or a slow reader would never let it go.
        let in_flight = self.chunks.len() == 1 && self.sent > 0;
        match self.chunks.back_mut() {
            Some(Chunk::Own(last)) if !in_flight => last.extend_from_slice(bytes),
            _ => {
                let mut own = Vec::with_capacity(bytes.len().max(64));
                own.extend_from_slice(bytes);
                self.chunks.push_back(Chunk::Own(own));
            }
        }
        self
    }

    pub(super) fn number(&mut self, number: i64) -> &mut Self {
        self.raw(&number.to_le_bytes())
    }

    pub(super) fn count(&mut self, count: usize) -> &mut Self {
        self.raw(&(count as u64).to_le_bytes())
    }

    pub(super) fn field(&mut self, bytes: &[u8]) -> &mut Self {
        self.count(bytes.len()).raw(bytes)
    }

    /// An absent value goes out as an empty one.
    pub(super) fn value(&mut self, value: Option<&Value>) -> &mut Self {
        match value {
            None => self.count(0),
            Some(value) if value.len() <= COPIED_BYTES => self.field(value),
            Some(value) => {
                self.count(value.len());
                self.len += value.len();
                self.chunks.push_back(Chunk::Shared(value.clone()));
                self
            }
        }
    }
}

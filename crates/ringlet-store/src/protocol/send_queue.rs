//! The requests or the replies that have yet to be sent.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Write};
use std::ops::Deref;

/// The most pieces that one system call sends.
const PIECES: usize = 64;

#[derive(Debug)]
enum Chunk<V> {
    Own(Vec<u8>),
    Shared(V),
}

impl<V: Deref<Target: AsRef<[u8]>>> Chunk<V> {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Shared(value) => (**value).as_ref(),
        }
    }
}

/// Bytes in order. A value of over `COPIED` bytes is sent from where it lies, through a `V`.
#[derive(Debug, Default)]
pub struct SendQueue<V, const COPIED: usize> {
    chunks: VecDeque<Chunk<V>>,
    /// How much of the first chunk is gone.
    sent: usize,
    len: usize,
}

impl<V: Clone + Deref<Target: AsRef<[u8]>>, const COPIED: usize> SendQueue<V, COPIED> {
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

    /// Sends what one write takes, and returns its length. With nothing left, it flushes.
    pub fn write_to(&mut self, mut socket: impl Write) -> io::Result<usize> {
        if self.is_empty() {
            return socket.flush().map(|()| 0);
        }
        let pieces: Vec<_> = self.pieces().take(PIECES).map(IoSlice::new).collect();
        socket.write_vectored(&pieces).inspect(|&sent| self.advance(sent))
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

    pub(crate) fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        if bytes.is_empty() {
            return self;
        }
        self.len += bytes.len();
        // A chunk that is partly sent must not grow, or a slow reader would never let it go.
        let in_flight = self.chunks.len() == 1 && self.sent > 0;
        match self.chunks.back_mut() {
            Some(Chunk::Own(last)) if !in_flight => last.extend_from_slice(bytes),
            _ => {
                let mut own = Vec::with_capacity(bytes.len().max(256));
                own.extend_from_slice(bytes);
                self.chunks.push_back(Chunk::Own(own));
            }
        }
        self
    }

    pub(crate) fn number(&mut self, number: i64) -> &mut Self {
        self.raw(&number.to_le_bytes())
    }

    pub(crate) fn count(&mut self, count: usize) -> &mut Self {
        self.raw(&(count as u64).to_le_bytes())
    }

    pub(crate) fn field(&mut self, bytes: &[u8]) -> &mut Self {
        self.count(bytes.len()).raw(bytes)
    }

    pub(crate) fn value(&mut self, value: &V) -> &mut Self {
        let bytes = (**value).as_ref();
        if bytes.len() <= COPIED {
            return self.field(bytes);
        }
        self.count(bytes.len()).len += bytes.len();
        self.chunks.push_back(Chunk::Shared(value.clone()));
        self
    }

    /// An absent value goes out as an empty one.
    pub(crate) fn value_or_empty(&mut self, value: Option<&V>) -> &mut Self {
        if let Some(value) = value { self.value(value) } else { self.count(0) }
    }
}

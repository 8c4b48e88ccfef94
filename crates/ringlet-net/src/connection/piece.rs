//! What precedes each run of a connection's bytes on one of its streams.

/// Names a stream among those that one end sends on. It is never used for another.
pub type StreamId = u32;

/// The stream that a connection begins with, and the only one that goes both ways.
pub const PRIMARY: StreamId = 0;

/// On the wire: the three fields, in little-endian.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// How many of the connection's bytes came before, wrapping round.
    pub offset: u32,
    /// The bytes that follow. With none, the piece only leads to another stream.
    pub len: u32,
    /// Where the next piece is.
    pub next: StreamId,
}

impl Piece {
    /// The size on the wire.
    pub const SIZE: usize = 12;

    /// The header as it is sent.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let words = [self.offset, self.len, self.next].map(u32::to_le_bytes);
        std::array::from_fn(|index| words.as_flattened()[index])
    }

    pub(super) fn decode(bytes: &[u8; Self::SIZE]) -> Self {
        let [offset, len, next] =
            [0, 1, 2].map(|index| u32::from_le_bytes(bytes.as_chunks().0[index]));
        Self { offset, len, next }
    }

    /// The offset of the next piece.
    pub(super) fn end(&self) -> u32 {
        self.offset.wrapping_add(self.len)
    }
}

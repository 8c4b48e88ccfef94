//! Where a run of bytes lies, in index order, over one or more buffers of any layout.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use crate::layout::{Layout, Strides};

/// A stretch of one buffer, placed in a longer sequence.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    /// Where it begins in the sequence.
    pub(crate) at: usize,
    pub(crate) len: usize,
    /// The buffer's address.
    pub(crate) address: usize,
    /// Where it begins in the buffer's index order.
    pub(crate) skip: usize,
    pub(crate) layout: Option<Arc<Layout>>,
}

impl Piece {
    /// Addresses between which all of the piece lies.
    pub(crate) fn bounds(&self) -> Range<usize> {
        match &self.layout {
            None => self.address + self.skip..self.address + self.skip + self.len,
            Some(layout) => {
                let Range { start, end } = layout.bounds();
                self.address.wrapping_add_signed(start)..self.address.wrapping_add_signed(end)
            }
        }
    }
}

/// The addresses of some bytes, on any device. It gives no access to them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Location<'a> {
    /// Empty where the bytes are plain contiguous memory.
    pieces: &'a [Piece],
    /// An address if `pieces` is empty, else a position in their sequence.
    start: usize,
    len: usize,
}

impl<'a> Location<'a> {
    pub(crate) fn flat(address: usize, len: usize) -> Self {
        Self { pieces: &[], start: address, len }
    }

    /// `bytes` of the sequence of `pieces`, none of which is empty.
    #[inline]
    pub(crate) fn over(mut pieces: &'a [Piece], bytes: Range<usize>) -> Self {
        if bytes.is_empty() {
            return Self::default();
        }
        if pieces.len() > 1 {
            let first = pieces.partition_point(|piece| piece.at + piece.len <= bytes.start);
            pieces = &pieces[first..pieces.partition_point(|piece| piece.at < bytes.end)];
        }
        match pieces {
            [only] if only.layout.is_none() => {
                Self::flat(only.address + only.skip + (bytes.start - only.at), bytes.len())
            }
            pieces => Self { pieces, start: bytes.start, len: bytes.len() },
        }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// At most `len` bytes from `offset` on: fewer, or none, where they end first.
    #[inline]
    pub(crate) fn window(&self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        let (start, len) = (self.start + offset, len.min(self.len - offset));
        if self.pieces.is_empty() {
            Self::flat(start, len)
        } else {
            Self::over(self.pieces, start..start + len)
        }
    }

    /// The address, if this is plain contiguous memory.
    pub fn address(&self) -> Option<usize> {
        self.pieces.is_empty().then_some(self.start)
    }

    /// Where the bytes lie, if this is a stretch of one buffer that is not plain memory.
    pub fn strides(&self) -> Option<Strides> {
        let [piece] = self.pieces else { return None };
        let skip = piece.skip + (self.start - piece.at);
        Some(piece.layout.as_ref()?.describe(piece.address, skip..skip + self.len))
    }

    /// The part of each buffer that it covers, in order.
    pub fn buffers(&self) -> impl Iterator<Item = Self> + use<'a> {
        let this = *self;
        let whole = (this.pieces.is_empty() && !this.is_empty()).then_some(this);
        whole.into_iter().chain(this.pieces.iter().map(move |piece| {
            let end = (piece.at + piece.len).min(this.start + this.len);
            Self::over(slice::from_ref(piece), piece.at.max(this.start)..end)
        }))
    }

    /// The bytes as pieces of their own, numbered from 0.
    pub(crate) fn to_pieces(self) -> impl Iterator<Item = Piece> + use<'a> {
        self.buffers().map(|one| match one.pieces.first() {
            None => Piece { at: 0, len: one.len, address: one.start, skip: 0, layout: None },
            Some(piece) => {
                let skip = piece.skip + (one.start - piece.at);
                Piece { at: 0, len: one.len, skip, ..piece.clone() }
            }
        })
    }

    /// Whether both are the same elements in the same order.
    #[inline]
    pub fn is_same(&self, other: &Location<'_>) -> bool {
        if self.len != other.len || self.pieces.len() != other.pieces.len() {
            return false;
        }
        if self.pieces.is_empty() {
            return self.start == other.start || self.is_empty();
        }
        self.to_pieces().zip(other.to_pieces()).all(|(a, b)| {
            (a.address, a.skip, a.len) == (b.address, b.skip, b.len) && a.layout == b.layout
        })
    }

    /// Whether the two may share memory. Interleaved buffers count.
    #[inline]
    pub(crate) fn may_meet(&self, other: &Location<'_>) -> bool {
        let bounds = |of: &Location<'_>| {
            let hull = of.pieces.iter().map(Piece::bounds);
            let hull = hull.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            hull.unwrap_or(of.start..of.start + of.len)
        };
        let (a, b) = (bounds(self), bounds(other));
        a.start < b.end && b.start < a.end
    }
}

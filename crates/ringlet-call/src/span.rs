//! A run of bytes in index order, over one or more buffers of any layout.
//!
//! Strided memory is packed and unpacked here, a segment at a time and only when the call runs,
//! since an earlier call in the queue may still be writing it.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use ringlet_kernels::Cache;

use crate::buffer::Lazy;
use crate::layout::{Layout, Row, Strides};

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

/// A view of memory that a call may read or write. Like a `&[Cell<u8>]` it is `Copy`, and
/// writes go through a shared reference.
///
/// Only spans of host memory may be read or written, and only outputs may be written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span<'a> {
    /// Empty where the span is plain contiguous memory.
    pieces: &'a [Piece],
    /// An address if `pieces` is empty, else a position in their sequence.
    start: usize,
    len: usize,
    memory: PhantomData<&'a [std::cell::Cell<u8>]>,
}

#[derive(Clone, Copy)]
enum Direction {
    Pack,
    Unpack,
}

impl<'a> Span<'a> {
    /// A view of an engine's own memory.
    pub fn of(bytes: &'a mut [u8]) -> Self {
        Self::flat(bytes.as_mut_ptr().expose_provenance(), bytes.len())
    }

    fn flat(address: usize, len: usize) -> Self {
        Self { pieces: &[], start: address, len, memory: PhantomData }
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
            pieces => Self { pieces, start: bytes.start, len: bytes.len(), memory: PhantomData },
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

    /// At most `len` bytes from `offset` on: fewer, or none, where the span ends first.
    #[inline]
    pub fn window(&self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        let (start, len) = (self.start + offset, len.min(self.len - offset));
        if self.pieces.is_empty() {
            Self::flat(start, len)
        } else {
            Self::over(self.pieces, start..start + len)
        }
    }

    /// Cuts off at most `len` bytes from the front, and returns them.
    #[inline]
    pub fn take(&mut self, len: usize) -> Self {
        let head = self.window(0, len);
        *self = self.window(len, usize::MAX);
        head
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

    /// The part of each buffer that the span covers, in order.
    pub fn buffers(&self) -> impl Iterator<Item = Self> + use<'a> {
        let this = *self;
        let whole = (this.pieces.is_empty() && !this.is_empty()).then_some(this);
        whole.into_iter().chain(this.pieces.iter().map(move |piece| {
            let end = (piece.at + piece.len).min(this.start + this.len);
            Self::over(slice::from_ref(piece), piece.at.max(this.start)..end)
        }))
    }

    /// The span as pieces of their own, numbered from 0.
    pub(crate) fn to_pieces(self) -> impl Iterator<Item = Piece> + use<'a> {
        self.buffers().map(|one| match one.pieces.first() {
            None => Piece { at: 0, len: one.len, address: one.start, skip: 0, layout: None },
            Some(piece) => {
                let skip = piece.skip + (one.start - piece.at);
                Piece { at: 0, len: one.len, skip, ..piece.clone() }
            }
        })
    }

    /// Whether both spans are the same elements in the same order.
    #[inline]
    pub fn is_same(&self, other: &Span<'_>) -> bool {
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

    /// The memory itself, if it is plain and contiguous.
    ///
    /// # Safety
    /// Nothing may write these bytes while the slice is in use.
    pub unsafe fn as_slice(&self) -> Option<&'a [u8]> {
        // SAFETY: `Buffer::new` or `Span::of` vouched for the bytes for 'a; the caller keeps
        // writers away.
        self.pointer().map(|data| unsafe { slice::from_raw_parts(data, self.len) })
    }

    /// The memory itself, for writing, if it is plain and contiguous.
    ///
    /// # Safety
    /// Nothing else may read or write these bytes while the slice is in use.
    pub unsafe fn as_mut_slice(&self) -> Option<&'a mut [u8]> {
        // SAFETY: as in `as_slice`, and the caller keeps readers away too.
        self.pointer().map(|data| unsafe { slice::from_raw_parts_mut(data, self.len) })
    }

    fn pointer(&self) -> Option<*mut u8> {
        let address = self.address()?;
        Some(if self.is_empty() { ptr::dangling_mut() } else { pointer_to(address, 0) })
    }

    /// Copies the span into `packed`, which has its length.
    #[inline]
    pub fn read(&self, packed: &mut [u8]) {
        assert_eq!(packed.len(), self.len);
        // SAFETY: `packed` is writable for `len` bytes, and exclusive, so not part of the span.
        unsafe { self.transfer(packed.as_mut_ptr(), Direction::Pack) }
    }

    /// Fills the span from `packed`, which has its length.
    #[inline]
    pub fn write(&self, packed: &[u8]) {
        assert_eq!(packed.len(), self.len);
        // SAFETY: unpacking only reads `packed`. It is borrowed, so it is not being written, and
        // so it is not part of the span.
        unsafe { self.transfer(packed.as_ptr().cast_mut(), Direction::Unpack) }
    }

    /// Like [`Span::read`], with a say in whether `packed` stays in the cache.
    #[inline]
    pub fn read_through(&self, cache: Cache, packed: &mut [u8]) {
        // SAFETY: `packed` is exclusive, so it is not part of the span, and the slice ends here.
        match unsafe { self.as_slice() } {
            Some(memory) => cache.copy(packed, memory),
            None => self.read(packed),
        }
    }

    /// Like [`Span::write`], for a piece of an output that may be too large to stay in `cache`.
    #[inline]
    pub fn write_through(&self, cache: Cache, packed: &[u8]) {
        // SAFETY: `packed` is borrowed, so it is not part of the span, and the slice ends here.
        match unsafe { self.as_mut_slice() } {
            Some(memory) => cache.copy(memory, packed),
            None => self.write(packed),
        }
    }

    /// Like [`Span::copy_from`], for a piece of an output that may be too large to stay in `cache`.
    pub fn copy_through(&self, cache: Cache, source: Span<'_>) {
        if !self.is_same(&source) {
            // SAFETY: the spans are disjoint, so writing this one leaves the slice alone.
            match unsafe { source.as_slice() } {
                Some(packed) => self.write_through(cache, packed),
                None => self.copy_from(source),
            }
        }
    }

    /// Fills the span from `source`, which has its length and is the same span or a disjoint one.
    pub fn copy_from(&self, source: Span<'_>) {
        assert_eq!(source.len, self.len);
        if self.is_same(&source) {
            return;
        }
        match (self.pointer(), source.pointer()) {
            // SAFETY: both are valid for `len` bytes, and `ptr::copy` allows any overlap.
            (Some(to), Some(from)) => unsafe { ptr::copy(from, to, self.len) },
            _ => {
                let mut bounce = [0; 16 << 10];
                for offset in (0..self.len).step_by(bounce.len()) {
                    let from = source.window(offset, bounce.len());
                    from.read(&mut bounce[..from.len]);
                    self.window(offset, from.len).write(&bounce[..from.len]);
                }
            }
        }
    }

    /// # Safety
    /// `packed` is `len` bytes outside the span, and writable when packing.
    #[inline]
    unsafe fn transfer(&self, mut packed: *mut u8, direction: Direction) {
        if let Some(data) = self.pointer() {
            // SAFETY: the span is valid for `len` bytes; the caller vouches for `packed`.
            return unsafe { copy_run(data, packed, self.len, direction) };
        }
        for piece in self.to_pieces() {
            // SAFETY: the pieces' lengths add up to `len`, so `packed` stays in bounds, and each
            // piece lies within a buffer that `Buffer::new` vouched for.
            unsafe {
                transfer_piece(&piece, packed, direction);
                packed = packed.add(piece.len);
            }
        }
    }
}

fn pointer_to(address: usize, offset: isize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address.wrapping_add_signed(offset))
}

/// # Safety
/// `piece` is valid memory, and `packed` is `piece.len` bytes outside it.
unsafe fn transfer_piece(piece: &Piece, packed: *mut u8, direction: Direction) {
    let bytes = piece.skip..piece.skip + piece.len;
    // SAFETY: the caller's promise. The lazy case widens `bytes` to whole elements, which are
    // still the buffer's, and `values` has that length.
    unsafe {
        match piece.layout.as_deref() {
            None => {
                let data = pointer_to(piece.address + piece.skip, 0);
                copy_run(data, packed, piece.len, direction);
            }
            Some(layout) if layout.lazy == Lazy::default() => {
                copy_strided(piece.address, layout, bytes, packed, direction);
            }
            Some(layout) => {
                let size = layout.dtype.size();
                let whole = bytes.start / size * size..bytes.end.next_multiple_of(size);
                let mut values = vec![0; whole.len()];
                let pack = Direction::Pack;
                copy_strided(piece.address, layout, whole.clone(), values.as_mut_ptr(), pack);
                layout.flip(&mut values);
                let wanted = values[bytes.start - whole.start..].as_mut_ptr();
                copy_run(wanted, packed, piece.len, direction);
                if let Direction::Unpack = direction {
                    layout.flip(&mut values);
                    copy_strided(piece.address, layout, whole, values.as_mut_ptr(), direction);
                }
            }
        }
    }
}

/// # Safety
/// `bytes` lies within the buffer at `address`, and `packed` is as many bytes outside it.
unsafe fn copy_strided(
    address: usize,
    layout: &Layout,
    bytes: Range<usize>,
    mut packed: *mut u8,
    direction: Direction,
) {
    layout.for_each_row(bytes, |row| {
        let data = pointer_to(address, row.offset);
        // SAFETY: the rows cover exactly `bytes`, so both pointers stay in bounds.
        unsafe {
            // With a constant length, copying an element is one load and one store.
            match row.len {
                1 => copy_row(data, packed, Row { len: 1, ..row }, direction),
                2 => copy_row(data, packed, Row { len: 2, ..row }, direction),
                4 => copy_row(data, packed, Row { len: 4, ..row }, direction),
                8 => copy_row(data, packed, Row { len: 8, ..row }, direction),
                _ => copy_row(data, packed, row, direction),
            }
            packed = packed.add(row.len * row.count);
        }
    });
}

/// # Safety
/// The row's runs from `data` on are valid, and `packed` is their total length outside them.
#[inline(always)]
unsafe fn copy_row(data: *mut u8, packed: *mut u8, row: Row, direction: Direction) {
    for index in 0..row.count {
        let run = data.wrapping_offset(index as isize * row.stride);
        // SAFETY: the caller's promise, for this run.
        unsafe { copy_run(run, packed.add(index * row.len), row.len, direction) };
    }
}

/// # Safety
/// Both pointers are valid for `len` bytes, the destination for writing, and they are disjoint.
#[inline(always)]
unsafe fn copy_run(data: *mut u8, packed: *mut u8, len: usize, direction: Direction) {
    let (from, to) = match direction {
        Direction::Pack => (data, packed),
        Direction::Unpack => (packed, data),
    };
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(from, to, len) }
}

//! Copies between memory of any layout and packed bytes.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use crate::layout::{Layout, Row};
use crate::location::Piece;
use crate::{Lazy, Location};

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Into the packed bytes.
    Pack,
    /// Out of them.
    Unpack,
}

/// # Safety
/// `location` is host memory, `packed` is as many bytes outside it, and the one that `direction`
/// fills may be written.
pub(crate) unsafe fn transfer(location: Location<'_>, mut packed: *mut u8, direction: Direction) {
    for piece in location.to_pieces() {
        // SAFETY: the caller's promise. The pieces' lengths add up to that of `packed`.
        unsafe {
            transfer_piece(&piece, packed, direction);
            packed = packed.add(piece.len);
        }
    }
}

pub(crate) fn pointer_to(address: usize, offset: isize) -> *mut u8 {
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

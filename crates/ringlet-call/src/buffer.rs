//! A user's array: an address, a type, a shape, strides and a device.
#![allow(unsafe_code)]

use std::fmt;

use ringlet_kernels::DType;
use smallbox::{SmallBox, smallbox, space::S1};

use crate::layout::Layout;
use crate::location::Piece;

/// Keeps a buffer's memory alive for as long as it is held.
pub struct Owner {
    _held: SmallBox<dyn Send + Sync, S1>,
}

impl Owner {
    /// Holding one pointer allocates nothing.
    #[inline]
    pub fn new(held: impl Send + Sync + 'static) -> Self {
        Self { _held: smallbox!(held) }
    }
}

/// Where a buffer's memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// Host memory.
    Cpu,
    /// The memory of the GPU with this ordinal.
    Cuda(i32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// What stands between the stored bits and the values, as in torch's lazy views.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lazy {
    /// Each value is the negative of what is stored.
    pub negated: bool,
    /// Each value is the conjugate of what is stored.
    pub conjugated: bool,
}

/// Where a buffer's elements are.
#[derive(Clone, Copy, Debug)]
pub struct Geometry<'a> {
    /// The address of the element whose indices are all 0.
    pub address: usize,
    /// The extent of each dimension.
    pub shape: &'a [usize],
    /// The step along each dimension, in units. With none, the array is contiguous.
    pub strides: &'a [isize],
    /// The bytes in a unit.
    pub unit: usize,
    /// How to read the stored bits.
    pub lazy: Lazy,
}

/// One array that a call reads or writes.
pub struct Buffer {
    pub(crate) piece: Piece,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) writable: bool,
    /// The extent of the first dimension, which split sizes count.
    pub(crate) rows: usize,
    pub(crate) owner: Owner,
}

impl Buffer {
    /// Describes an array.
    ///
    /// # Safety
    /// While `owner` lives, every element of `geometry` must be valid to read on `device`, and
    /// to write if `writable`, and their bytes must number at most `isize::MAX`. While a call's
    /// spans are in use, or its GPU runs it, nothing else may write them or read those it writes.
    #[inline(always)]
    pub unsafe fn new(
        geometry: Geometry<'_>,
        dtype: DType,
        device: Device,
        writable: bool,
        owner: Owner,
    ) -> Self {
        let len = geometry.shape.iter().product::<usize>() * dtype.size();
        let layout = Layout::of(&geometry, dtype);
        let piece = Piece { at: 0, len, address: geometry.address, skip: 0, layout };
        let rows = geometry.shape.first().copied().unwrap_or(1);
        Self { piece, dtype, device, writable, rows, owner }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.piece.len.checked_div(self.dtype.size()).unwrap_or(0)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The address of the first element.
    pub fn address(&self) -> usize {
        self.piece.address
    }
}

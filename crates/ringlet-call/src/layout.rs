//! Strided memory as a sequence of equal contiguous runs, in index order.

use std::ops::Range;
use std::sync::Arc;

use ringlet_kernels::DType;

use crate::buffer::{Geometry, Lazy};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Dim {
    extent: usize,
    stride: isize,
}

/// How a buffer that is not plain contiguous memory lies around its address.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    /// Bytes that are contiguous: one element at least.
    run: usize,
    /// The dimensions over runs, innermost first and merged where they can be. Never empty.
    dims: Vec<Dim>,
    pub(crate) dtype: DType,
    pub(crate) lazy: Lazy,
}

/// A stretch of a strided buffer, for an engine that copies it where the host cannot.
#[derive(Clone, Debug)]
pub struct Strides {
    /// The buffer's address.
    pub address: usize,
    /// The stretch, in the buffer's index order.
    pub bytes: Range<usize>,
    /// Bytes that are contiguous.
    pub run: usize,
    /// The extent, in runs, and the stride, in bytes, of each dimension, innermost first.
    pub dims: Vec<(usize, isize)>,
    /// How to read the stored bits.
    pub lazy: Lazy,
}

/// `count` runs of `len` bytes, the first at `offset` from the buffer's address.
#[derive(Clone, Copy)]
pub(crate) struct Row {
    pub(crate) offset: isize,
    pub(crate) len: usize,
    pub(crate) count: usize,
    pub(crate) stride: isize,
}

impl Geometry<'_> {
    /// Innermost first, with strides in bytes.
    #[inline]
    fn dims(&self) -> impl Iterator<Item = Dim> {
        let dim = |(&extent, &stride): (_, &isize)| Dim {
            extent,
            stride: stride.wrapping_mul(self.unit as isize),
        };
        self.shape.iter().zip(self.strides).rev().map(dim)
    }
}

impl Layout {
    /// `None` where the bytes in memory are the values in index order.
    #[inline]
    pub(crate) fn of(geometry: &Geometry<'_>, dtype: DType) -> Option<Arc<Self>> {
        let mut run = dtype.size() as isize;
        let is_dense = geometry.dims().all(|Dim { extent, stride }| {
            let follows = extent == 1 || stride == run;
            run = run.wrapping_mul(extent as isize);
            follows
        });
        let is_plain = is_dense && geometry.lazy == Lazy::default();
        (!is_plain && !geometry.shape.contains(&0) && dtype.size() > 0)
            .then(|| Arc::new(Self::strided(geometry, dtype)))
    }

    fn strided(geometry: &Geometry<'_>, dtype: DType) -> Self {
        let mut run = dtype.size();
        let mut dims: Vec<Dim> = Vec::new();
        for Dim { extent, stride } in geometry.dims() {
            match dims.last_mut() {
                _ if extent == 1 => {}
                None if stride == run as isize => run *= extent,
                Some(inner) if stride == inner.stride * inner.extent as isize => {
                    inner.extent *= extent;
                }
                _ => dims.push(Dim { extent, stride }),
            }
        }
        if dims.is_empty() {
            run = geometry.shape.iter().product::<usize>() * dtype.size();
            dims.push(Dim { extent: 1, stride: run as isize });
        }
        Self { run, dims, dtype, lazy: geometry.lazy }
    }

    pub(crate) fn describe(&self, address: usize, bytes: Range<usize>) -> Strides {
        let dims = self.dims.iter().map(|dim| (dim.extent, dim.stride)).collect();
        Strides { address, bytes, run: self.run, dims, lazy: self.lazy }
    }

    /// Visits the memory behind `bytes` of the buffer's index order, in that order.
    pub(crate) fn for_each_row(&self, bytes: Range<usize>, mut visit: impl FnMut(Row)) {
        let Dim { extent, stride } = self.dims[0];
        let mut at = bytes.start;
        while at < bytes.end {
            let (index, within, left) = (at / self.run, at % self.run, bytes.end - at);
            let offset = self.offset_of_run(index) + within as isize;
            let row = if within > 0 || left < self.run {
                Row { offset, len: left.min(self.run - within), count: 1, stride }
            } else {
                let count = (extent - index % extent).min(left / self.run);
                Row { offset, len: self.run, count, stride }
            };
            visit(row);
            at += row.len * row.count;
        }
    }

    fn offset_of_run(&self, mut index: usize) -> isize {
        let mut offset = 0;
        for dim in &self.dims {
            offset += (index % dim.extent) as isize * dim.stride;
            index /= dim.extent;
        }
        offset
    }

    /// The offsets between which all of the buffer lies.
    pub(crate) fn bounds(&self) -> Range<isize> {
        let reaches = self.dims.iter().map(|dim| (dim.extent as isize - 1) * dim.stride);
        let low: isize = reaches.clone().filter(|reach| *reach < 0).sum();
        let high: isize = reaches.filter(|reach| *reach > 0).sum();
        low..high + self.run as isize
    }

    /// Whether each dimension steps over all of those with smaller strides. If so no two
    /// elements share memory; if not, some may.
    pub(crate) fn is_nested(&self) -> bool {
        let mut dims = self.dims.clone();
        dims.sort_by_key(|dim| dim.stride.unsigned_abs());
        let mut covered = self.run;
        dims.iter().all(|dim| {
            let clear = dim.stride.unsigned_abs() >= covered;
            covered += (dim.extent - 1) * dim.stride.unsigned_abs();
            clear
        })
    }

    /// Turns stored bits into values, or values into stored bits.
    pub(crate) fn flip(&self, elements: &mut [u8]) {
        if self.lazy.negated {
            ringlet_kernels::negate(self.dtype, elements);
        }
        if self.lazy.conjugated {
            ringlet_kernels::conjugate(self.dtype, elements);
        }
    }
}

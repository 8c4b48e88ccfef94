//! The complex product, an element at a time. The other complex ops work on components.

use std::marker::PhantomData;
use std::ops::{Add, Mul, Sub};

use super::{Kernel, KernelSpec};
use crate::format::Format;
use crate::vector::{NAN, Portable, Vector};

#[inline(always)]
pub(super) fn product<T>([a, b]: [T; 2], [c, d]: [T; 2]) -> [T; 2]
where
    T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    [a * c - b * d, a * d + b * c]
}

/// For components that accumulate in float32.
#[derive(Clone, Copy)]
pub(super) struct ComplexProduct<F>(PhantomData<F>);

impl<F: Format> Kernel for ComplexProduct<F> {
    type Block = Portable<2>;
    const BYTES: usize = 2 * F::SIZE;

    fn new(_: &KernelSpec) -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    unsafe fn load(self, src: *const u8) -> Portable<2> {
        // SAFETY: the caller's promise.
        unsafe { F::load(src) }
    }

    #[inline(always)]
    fn combine(self, earlier: Portable<2>, later: Portable<2>) -> Portable<2> {
        let parts = product(earlier.0.map(f32::from_bits), later.0.map(f32::from_bits));
        Portable(parts.map(f32::to_bits))
    }

    #[inline(always)]
    fn finish(self, parts: Portable<2>) -> Portable<2> {
        parts.replace(parts.is_nan(), NAN)
    }

    #[inline(always)]
    unsafe fn store(self, parts: Portable<2>, dst: *mut u8) {
        // SAFETY: the caller's promise. `finish` has left no NaN with a payload.
        unsafe { F::store(parts, dst) }
    }
}

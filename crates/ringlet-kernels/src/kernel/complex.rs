//! The complex product, an element at a time. The other complex ops work on components.

use super::plain::{ElementOp, Product, one_nan};
use super::{Kernel, KernelSpec};
use crate::format::Format;
use crate::vector::{NAN, Portable, Vector};

macro_rules! product {
    ($earlier:expr, $later:expr) => {{
        let ([a, b], [c, d]) = ($earlier, $later);
        [a * c - b * d, a * d + b * c]
    }};
}

/// For components that accumulate in float32.
#[derive(Clone, Copy)]
pub(super) struct ComplexProduct<F>(F);

impl<F: Format> Kernel for ComplexProduct<F> {
    type Block = Portable<2>;
    const BYTES: usize = 2 * F::SIZE;

    fn new(_: &KernelSpec) -> Self {
        Self(F::default())
    }

    #[inline(always)]
    unsafe fn load(self, src: *const u8) -> Portable<2> {
        // SAFETY: the caller's promise.
        unsafe { self.0.load(src) }
    }

    #[inline(always)]
    fn combine(self, earlier: Portable<2>, later: Portable<2>) -> Portable<2> {
        let parts = product!(earlier.0.map(f32::from_bits), later.0.map(f32::from_bits));
        Portable(parts.map(f32::to_bits))
    }

    #[inline(always)]
    fn finish(self, parts: Portable<2>) -> Portable<2> {
        parts.replace(parts.is_nan(), NAN)
    }

    #[inline(always)]
    unsafe fn store(self, parts: Portable<2>, dst: *mut u8) {
        // SAFETY: the caller's promise. `finish` has left no NaN with a payload.
        unsafe { self.0.store(parts, dst) }
    }
}

impl ElementOp<[f64; 2]> for Product {
    fn new(spec: &KernelSpec) -> Self {
        <Self as ElementOp<f64>>::new(spec)
    }

    #[inline(always)]
    fn combine(self, earlier: [f64; 2], later: [f64; 2]) -> [f64; 2] {
        product!(earlier, later)
    }

    #[inline(always)]
    fn leave(self, parts: [f64; 2]) -> [f64; 2] {
        parts.map(one_nan)
    }
}

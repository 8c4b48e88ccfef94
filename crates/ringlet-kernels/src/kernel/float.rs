//! Kernels for the floats that accumulate in float32.

use std::marker::PhantomData;

use super::{Kernel, KernelSpec};
use crate::ReduceOp;
use crate::format::Format;
use crate::vector::{NAN, SIGN, Vector};

/// SUM and AVG.
pub(super) const SUM: u8 = 0;
pub(super) const PREMUL_SUM: u8 = 1;
pub(super) const PRODUCT: u8 = 2;
/// MIN, and MAX as the negated MIN of the negated sources.
pub(super) const EXTREME: u8 = 3;

/// Folds `N` vectors at a time.
#[derive(Clone, Copy)]
pub(super) struct Float<V, F, const N: usize, const OP: u8> {
    scale: Scale,
    flip: u32,
    types: PhantomData<(V, F)>,
}

/// What becomes of a sum. The numbers are float32 bits.
#[derive(Clone, Copy)]
enum Scale {
    Keep,
    Multiply(u32),
    Divide(u32),
}

impl Scale {
    #[inline(always)]
    fn dividing_by(divisor: f32) -> Self {
        // Multiplying is faster, and gives the same bits where the reciprocal is exact.
        let power_of_two = divisor.is_normal() && divisor.to_bits() << 9 == 0;
        if power_of_two {
            Self::Multiply(divisor.recip().to_bits())
        } else {
            Self::Divide(divisor.to_bits())
        }
    }
}

impl<V: Vector, F: Format, const N: usize, const OP: u8> Kernel for Float<V, F, N, OP> {
    type Block = [V; N];
    const BYTES: usize = N * V::LANES * F::SIZE;
    const HOT: bool = OP == SUM && F::SIZE > 1;

    #[inline(always)]
    fn new(&KernelSpec { op, divisor, .. }: &KernelSpec) -> Self {
        Self {
            scale: if op == ReduceOp::Avg {
                Scale::dividing_by(divisor as f32)
            } else {
                Scale::Keep
            },
            flip: if op == ReduceOp::Max { SIGN } else { 0 },
            types: PhantomData,
        }
    }

    #[inline(always)]
    unsafe fn load(self, src: *const u8) -> [V; N] {
        // SAFETY: the caller's promise.
        let block: [V; N] = unsafe { F::load_block(src) };
        if OP == EXTREME { map!(block, |x| x.xor(self.flip)) } else { block }
    }

    #[inline(always)]
    fn premultiply(self, block: [V; N], factors: &[f64], source: usize) -> [V; N] {
        if OP != PREMUL_SUM {
            return block;
        }
        let factor = (factors[source] as f32).to_bits();
        map!(block, |x| x.fmul(factor))
    }

    #[inline(always)]
    fn combine(self, mut earlier: [V; N], later: [V; N]) -> [V; N] {
        for i in 0..N {
            earlier[i] = match OP {
                PRODUCT => earlier[i].fmul(later[i]),
                EXTREME => earlier[i].fmin(later[i]),
                _ => earlier[i].fadd(later[i]),
            };
        }
        earlier
    }

    #[inline(always)]
    fn finish(self, block: [V; N]) -> [V; N] {
        let block = match OP {
            SUM => match self.scale {
                Scale::Keep => block,
                Scale::Multiply(reciprocal) => map!(block, |x| x.fmul(reciprocal)),
                Scale::Divide(divisor) => map!(block, |x| x.fdiv(divisor)),
            },
            EXTREME => map!(block, |x| x.xor(self.flip)),
            _ => block,
        };
        // Which NaN comes out of an instruction depends on the CPU and on the compiler.
        if V::any_nan(&block) { map!(block, |x| x.replace(x.is_nan(), NAN)) } else { block }
    }

    #[inline(always)]
    unsafe fn store(self, block: [V; N], dst: *mut u8) {
        // SAFETY: the caller's promise. `finish` has left no NaN with a payload.
        unsafe { F::store_block(block, dst) }
    }
}

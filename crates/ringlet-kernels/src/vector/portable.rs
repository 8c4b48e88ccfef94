//! Lanes in plain Rust, for any CPU. The compiler vectorises them as far as the target allows.

use super::{IntoVector, Routine, Vector};
use crate::minifloat::Minifloat;

#[derive(Clone, Copy)]
pub(crate) struct Portable<const N: usize>(pub [u32; N]);

/// One lane, for the last few elements of a slice.
pub(crate) type Scalar = Portable<1>;

macro_rules! each_lane {
    ($($name:ident($a:ident, $b:ident) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(mut self, other: impl IntoVector<Self>) -> Self {
            let other = other.like(self);
            for lane in 0..N {
                let ($a, $b) = (self.0[lane], other.0[lane]);
                self.0[lane] = $body;
            }
            self
        }
    )*};
}

macro_rules! integer_transfers {
    ($($load:ident $store:ident $int:ty;)*) => {$(
        #[inline(always)]
        unsafe fn $load(src: *const u8) -> Self {
            // SAFETY: the caller's promise.
            Self(unsafe { src.cast::<[$int; N]>().read_unaligned() }.map(u32::from))
        }

        #[inline(always)]
        unsafe fn $store(self, dst: *mut u8) {
            // SAFETY: the caller's promise.
            unsafe { dst.cast::<[$int; N]>().write_unaligned(self.0.map(|lane| lane as $int)) }
        }
    )*};
}

impl<const N: usize> Vector for Portable<N> {
    const LANES: usize = N;
    type Mask = [bool; N];

    #[inline(never)]
    unsafe fn run<R: Routine>(args: &R::Args<'_>) {
        // SAFETY: the caller's promise.
        unsafe { R::run(args) }
    }

    #[inline(always)]
    unsafe fn splat(bits: u32) -> Self {
        Self([bits; N])
    }

    integer_transfers! {
        load_u32 store_u32 u32;
        load_u16 store_u16 u16;
        load_u8 store_u8 u8;
    }

    #[inline(always)]
    unsafe fn load_f16(src: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Minifloat::F16.decode(unsafe { Self::load_u16(src) })
    }

    #[inline(always)]
    unsafe fn store_f16(self, dst: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { Minifloat::F16.encode(self).store_u16(dst) }
    }

    each_lane! {
        and(a, b) => a & b;
        or(a, b) => a | b;
        xor(a, b) => a ^ b;
        add(a, b) => a.wrapping_add(b);
        min(a, b) => a.min(b);
        shl(a, b) => a.wrapping_shl(b);
        shr(a, b) => a.wrapping_shr(b);
        with_low_half(a, b) => a & 0xffff_0000 | b & 0xffff;
        fadd(a, b) => (f32::from_bits(a) + f32::from_bits(b)).to_bits();
        fmul(a, b) => (f32::from_bits(a) * f32::from_bits(b)).to_bits();
        fdiv(a, b) => (f32::from_bits(a) / f32::from_bits(b)).to_bits();
        fmin(a, b) => lesser(a, b) | lesser(b, a);
    }

    #[inline(always)]
    fn only_lane(self) -> Option<u32> {
        (N == 1).then_some(self.0[0])
    }

    #[inline(always)]
    fn equals(self, value: u32) -> [bool; N] {
        self.0.map(|lane| lane == value)
    }

    #[inline(always)]
    fn exceeds(self, value: u32) -> [bool; N] {
        self.0.map(|lane| lane.cast_signed() > value.cast_signed())
    }

    #[inline(always)]
    fn replace(self, mask: [bool; N], other: impl IntoVector<Self>) -> Self {
        let other = other.like(self);
        Self(std::array::from_fn(|lane| if mask[lane] { other.0[lane] } else { self.0[lane] }))
    }

    #[inline(always)]
    fn any_nan<const M: usize>(vectors: &[Self; M]) -> bool {
        let lanes = vectors.iter().flat_map(|vector| vector.0);
        lanes.fold(false, |any, lane| any | f32::from_bits(lane).is_nan())
    }
}

/// `b` on a tie or a NaN. Or-ing both orders therefore keeps a NaN, and the sign of either zero.
#[inline(always)]
fn lesser(a: u32, b: u32) -> u32 {
    let (a, b) = (f32::from_bits(a), f32::from_bits(b));
    (if a < b { a } else { b }).to_bits()
}

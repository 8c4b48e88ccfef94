//! A vector of 32-bit lanes on each instruction set. Code for floats is written once, over this.
#![allow(unsafe_code)]

/// Defines methods of [`Vector`] that take two operands, from expressions over the raw registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! lanewise {
    ($($name:ident($a:ident, $b:ident) => $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, other: impl IntoVector<Self>) -> Self {
            let ($a, $b) = (self.0, other.like(self).0);
            // SAFETY: `self` exists, so the CPU has the instructions.
            Self(unsafe { $body })
        }
    )*};
}

/// Defines the methods of [`Vector`] that each have a shape of their own, in the same way.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! primitives {
    (features = $features:literal; splat($bits:ident) => $splat:expr;
     replace($old:ident, $mask:ident, $new:ident) => $replace:expr;
     $($compare:ident($a:ident, $b:ident) => $truth:expr;)*) => {
        #[target_feature(enable = $features)]
        unsafe fn run<R: Routine>(args: &R::Args<'_>) {
            // SAFETY: the caller's promise.
            unsafe { R::run(args) }
        }

        #[inline(always)]
        unsafe fn splat($bits: u32) -> Self {
            // SAFETY: the caller's promise.
            Self(unsafe { $splat })
        }

        #[inline(always)]
        fn replace(self, $mask: Self::Mask, other: impl IntoVector<Self>) -> Self {
            let ($old, $new) = (self.0, other.like(self).0);
            // SAFETY: `self` exists, so the CPU has the instructions.
            Self(unsafe { $replace })
        }

        $(#[inline(always)]
        fn $compare(self, value: u32) -> Self::Mask {
            let ($a, $b) = (self.0, value.like(self).0);
            // SAFETY: `self` exists, so the CPU has the instructions.
            unsafe { $truth }
        })*
    };
}

/// Defines the loads and stores of [`Vector`], from expressions over a pointer and a raw register.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! transfers {
    ($($load:ident($src:ident) => $read:expr; $store:ident($v:ident, $dst:ident) => $write:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $load($src: *const u8) -> Self {
            // SAFETY: the caller's promise. The access needs no alignment.
            Self(unsafe { $read })
        }

        #[inline(always)]
        unsafe fn $store(self, $dst: *mut u8) {
            let $v = self.0;
            // SAFETY: the caller's promise. The access needs no alignment.
            unsafe { $write }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::{Portable, Scalar};
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

use crate::minifloat::round_off;

/// float32's sign bit.
pub(crate) const SIGN: u32 = 1 << 31;
/// float32's infinity.
pub(crate) const INFINITY: u32 = 0x7f80_0000;
/// The one float32 NaN that reductions give.
pub(crate) const NAN: u32 = 0x7fc0_0000;

/// A loop that is compiled once for each instruction set, by inlining it in [`Vector::run`].
pub(crate) trait Routine {
    type Args<'a>;

    /// # Safety
    ///
    /// The CPU has the instructions that the routine uses, and `args` are as their type demands.
    unsafe fn run(args: &Self::Args<'_>);
}

/// Lanes that are read as `u32`, or as float32 by the methods that start with `f`.
///
/// # Safety
///
/// Whoever makes a vector, or calls [`Self::run`], promises that the CPU has its instructions, so
/// the methods that start from a vector are safe. Loads and stores need a pointer that is valid for
/// [`Self::LANES`] items of the width in their name, at any alignment.
pub(crate) trait Vector: Copy {
    const LANES: usize;
    /// One truth value a lane.
    type Mask: Copy;

    /// Runs `R` with this vector's instructions enabled.
    unsafe fn run<R: Routine>(args: &R::Args<'_>);

    unsafe fn splat(bits: u32) -> Self;
    unsafe fn load_u32(src: *const u8) -> Self;
    unsafe fn store_u32(self, dst: *mut u8);
    unsafe fn load_u16(src: *const u8) -> Self;
    /// Every lane must fit.
    unsafe fn store_u16(self, dst: *mut u8);
    unsafe fn load_u8(src: *const u8) -> Self;
    /// Every lane must fit.
    unsafe fn store_u8(self, dst: *mut u8);
    /// Widens float16 to float32.
    unsafe fn load_f16(src: *const u8) -> Self;
    /// Rounds float32 to the nearest float16, ties to even.
    unsafe fn store_f16(self, dst: *mut u8);

    fn and(self, other: impl IntoVector<Self>) -> Self;
    fn or(self, other: impl IntoVector<Self>) -> Self;
    fn xor(self, other: impl IntoVector<Self>) -> Self;
    /// Wraps.
    fn add(self, other: impl IntoVector<Self>) -> Self;
    fn min(self, other: impl IntoVector<Self>) -> Self;
    fn shl(self, bits: impl IntoVector<Self>) -> Self;
    fn shr(self, bits: impl IntoVector<Self>) -> Self;
    /// The high 16 bits of each lane of `self` with the low 16 bits of `low`.
    fn with_low_half(self, low: impl IntoVector<Self>) -> Self;

    fn fadd(self, other: impl IntoVector<Self>) -> Self;
    fn fmul(self, other: impl IntoVector<Self>) -> Self;
    fn fdiv(self, other: impl IntoVector<Self>) -> Self;
    /// Some NaN if either is NaN, and -0.0 is less than +0.0.
    fn fmin(self, other: impl IntoVector<Self>) -> Self;

    fn equals(self, value: u32) -> Self::Mask;
    /// Both sides must be less than 2^31.
    fn exceeds(self, value: u32) -> Self::Mask;
    /// `other` in the lanes where `mask` is true, else `self`.
    fn replace(self, mask: Self::Mask, other: impl IntoVector<Self>) -> Self;
    /// Whether any lane of any vector is NaN.
    fn any_nan<const N: usize>(vectors: &[Self; N]) -> bool;

    /// The lane, if there is just one: then a branch is cheaper than computing every case.
    #[inline(always)]
    fn only_lane(self) -> Option<u32> {
        None
    }

    /// Rounds to bfloat16 and interleaves. A NaN must have no payload.
    #[inline(always)]
    fn pack_bf16(even: Self, odd: Self) -> Self {
        round_off(odd, 16).with_low_half(round_off(even, 16).shr(16))
    }

    #[inline(always)]
    fn is_nan(self) -> Self::Mask {
        self.and(!SIGN).exceeds(INFINITY)
    }
}

/// A vector, or bits to repeat in every lane.
pub(crate) trait IntoVector<V>: Copy {
    /// `witness` shows that the CPU has the instructions.
    fn like(self, witness: V) -> V;
}

impl<V: Vector> IntoVector<V> for V {
    #[inline(always)]
    fn like(self, _: V) -> V {
        self
    }
}

impl<V: Vector> IntoVector<V> for u32 {
    #[inline(always)]
    fn like(self, _: V) -> V {
        // SAFETY: the witness exists, so the CPU has the instructions.
        unsafe { V::splat(self) }
    }
}

//! How each float that accumulates in float32 moves between memory and vectors.
#![allow(unsafe_code)]

use crate::minifloat::{Minifloat, decode_exponent, encode_exponent, round_off};
use crate::vector::Vector;

/// # Safety
///
/// The CPU must have `V`'s instructions, and a pointer must be valid for as many elements as the
/// vectors have lanes. A NaN that is stored must have no payload.
pub(crate) trait Format: Copy {
    /// Bytes in an element.
    const SIZE: usize;

    unsafe fn load<V: Vector>(src: *const u8) -> V;
    unsafe fn store<V: Vector>(value: V, dst: *mut u8);

    /// Loads `N` vectors, with the elements in any order that [`Self::store_block`] undoes.
    #[inline(always)]
    unsafe fn load_block<V: Vector, const N: usize>(src: *const u8) -> [V; N] {
        // SAFETY: the caller's promise covers `N` vectors.
        unsafe {
            let mut block = [V::splat(0); N];
            for (i, vector) in block.iter_mut().enumerate() {
                *vector = Self::load(src.add(i * V::LANES * Self::SIZE));
            }
            block
        }
    }

    #[inline(always)]
    unsafe fn store_block<V: Vector, const N: usize>(block: [V; N], dst: *mut u8) {
        for (i, &vector) in block.iter().enumerate() {
            // SAFETY: the caller's promise covers `N` vectors.
            unsafe { Self::store(vector, dst.add(i * V::LANES * Self::SIZE)) };
        }
    }
}

macro_rules! format_of {
    ($name:ident, $size:literal, |$src:ident| $load:expr, |$value:ident, $dst:ident| $store:expr
        $(, $($methods:tt)*)?) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name;

        impl Format for $name {
            const SIZE: usize = $size;

            #[inline(always)]
            unsafe fn load<V: Vector>($src: *const u8) -> V {
                // SAFETY: the caller's promise.
                unsafe { $load }
            }

            #[inline(always)]
            unsafe fn store<V: Vector>($value: V, $dst: *mut u8) {
                // SAFETY: the caller's promise.
                unsafe { $store }
            }

            $($($methods)*)?
        }
    };
}

format_of!(F32, 4, |src| V::load_u32(src), |value, dst| value.store_u32(dst));
format_of!(F16, 2, |src| V::load_f16(src), |value, dst| value.store_f16(dst));
format_of! {
    E8M0, 1,
    |src| decode_exponent(V::load_u8(src)),
    |value, dst| encode_exponent(value).store_u8(dst)
}
format_of! {
    BF16, 2,
    |src| V::load_u16(src).shl(16),
    |value, dst| round_off(value, 16).shr(16).store_u16(dst),

    /// Splits full-width loads into even and odd elements, which moves nothing between lanes.
    #[inline(always)]
    unsafe fn load_block<V: Vector, const N: usize>(src: *const u8) -> [V; N] {
        const { assert!(N == 1 || N.is_multiple_of(2)) };
        // SAFETY: the caller's promise covers `N` vectors of elements, which is `N / 2` of pairs.
        unsafe {
            let mut block = [Self::load(src); N];
            for i in 0..N / 2 {
                let pairs = V::load_u32(src.add(i * V::LANES * 4));
                (block[2 * i], block[2 * i + 1]) = (pairs.shl(16), pairs.and(0xffff_0000));
            }
            block
        }
    }

    #[inline(always)]
    unsafe fn store_block<V: Vector, const N: usize>(block: [V; N], dst: *mut u8) {
        // SAFETY: as in `load_block`.
        unsafe {
            if N == 1 {
                Self::store(block[0], dst);
            }
            for i in 0..N / 2 {
                V::pack_bf16(block[2 * i], block[2 * i + 1]).store_u32(dst.add(i * V::LANES * 4));
            }
        }
    }
}

macro_rules! float8_formats {
    ($($name:ident)*) => {$(
        format_of! {
            $name, 1,
            |src| Minifloat::$name.decode(V::load_u8(src)),
            |value, dst| Minifloat::$name.encode(value).store_u8(dst)
        }
    )*};
}

float8_formats!(E4M3 E4M3FNUZ E5M2 E5M2FNUZ);

//! Eight lanes, with AVX2 and F16C.

use std::arch::x86_64::{_mm256_castps_si256 as bits, _mm256_castsi256_ps as floats, *};

use super::{IntoVector, Routine, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256i);

impl Vector for Avx2 {
    const LANES: usize = 8;
    type Mask = __m256i;

    primitives! {
        features = "avx2,f16c";
        splat(x) => _mm256_set1_epi32(x.cast_signed());
        replace(a, mask, b) => _mm256_blendv_epi8(a, b, mask);
        equals(a, b) => _mm256_cmpeq_epi32(a, b);
        exceeds(a, b) => _mm256_cmpgt_epi32(a, b);
    }

    transfers! {
        load_u32(src) => _mm256_loadu_si256(src.cast());
        store_u32(v, dst) => _mm256_storeu_si256(dst.cast(), v);
        load_u16(src) => _mm256_cvtepu16_epi32(_mm_loadu_si128(src.cast()));
        store_u16(v, dst) => _mm_storeu_si128(dst.cast(), pack(v));
        load_u8(src) => _mm256_cvtepu8_epi32(_mm_loadu_si64(src));
        store_u8(v, dst) => _mm_storeu_si64(dst, _mm_packus_epi16(pack(v), pack(v)));
        load_f16(src) => bits(_mm256_cvtph_ps(_mm_loadu_si128(src.cast())));
        store_f16(v, dst) => {
            _mm_storeu_si128(dst.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats(v)))
        };
    }

    lanewise! {
        and(a, b) => _mm256_and_si256(a, b);
        or(a, b) => _mm256_or_si256(a, b);
        xor(a, b) => _mm256_xor_si256(a, b);
        add(a, b) => _mm256_add_epi32(a, b);
        min(a, b) => _mm256_min_epu32(a, b);
        shl(a, b) => _mm256_sllv_epi32(a, b);
        shr(a, b) => _mm256_srlv_epi32(a, b);
        with_low_half(a, b) => _mm256_blend_epi16::<0b0101_0101>(a, b);
        fadd(a, b) => bits(_mm256_add_ps(floats(a), floats(b)));
        fmul(a, b) => bits(_mm256_mul_ps(floats(a), floats(b)));
        fdiv(a, b) => bits(_mm256_div_ps(floats(a), floats(b)));
        // The instruction gives its second operand on a tie or a NaN, so take both orders.
        fmin(a, b) => {
            let (a, b) = (floats(a), floats(b));
            bits(_mm256_or_ps(_mm256_min_ps(a, b), _mm256_min_ps(b, a)))
        };
    }

    /// Rounds all sixteen at once, in 16-bit lanes.
    #[inline(always)]
    fn pack_bf16(even: Self, odd: Self) -> Self {
        let (kept, dropped) = (odd.with_low_half(even.shr(16)), odd.shl(16).with_low_half(even));
        // Positive past the tie, and on it if `kept` is odd. A true comparison is -1.
        let excess = dropped.or(kept.and(0x0001_0001)).xor(0x8000_8000);
        // SAFETY: a vector exists, so the CPU has the instructions.
        Self(unsafe {
            _mm256_sub_epi16(kept.0, _mm256_cmpgt_epi16(excess.0, _mm256_setzero_si256()))
        })
    }

    #[inline(always)]
    fn any_nan<const N: usize>(vectors: &[Self; N]) -> bool {
        let mut any = 0.like(vectors[0]);
        // SAFETY: a vector exists, so the CPU has the instructions.
        unsafe {
            for i in 0..N.div_ceil(2) {
                let (a, b) = (floats(vectors[i].0), floats(vectors[N - 1 - i].0));
                any = any.or(Self(bits(_mm256_cmp_ps::<_CMP_UNORD_Q>(a, b))));
            }
            _mm256_movemask_ps(floats(any.0)) != 0
        }
    }
}

/// Eight 32-bit lanes as eight 16-bit lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn pack(v: __m256i) -> __m128i {
    _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256::<1>(v))
}

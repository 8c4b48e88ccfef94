//! Sixteen lanes, with AVX-512 F, BW and DQ.

use std::arch::x86_64::{_mm512_castps_si512 as bits, _mm512_castsi512_ps as floats, *};

use super::{IntoVector, Routine, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512i);

impl Vector for Avx512 {
    const LANES: usize = 16;
    type Mask = __mmask16;

    primitives! {
        features = "avx512f,avx512bw,avx512dq";
        splat(x) => _mm512_set1_epi32(x.cast_signed());
        replace(a, mask, b) => _mm512_mask_blend_epi32(mask, a, b);
        equals(a, b) => _mm512_cmpeq_epi32_mask(a, b);
        exceeds(a, b) => _mm512_cmpgt_epi32_mask(a, b);
    }

    transfers! {
        load_u32(src) => _mm512_loadu_si512(src.cast());
        store_u32(v, dst) => _mm512_storeu_si512(dst.cast(), v);
        load_u16(src) => _mm512_cvtepu16_epi32(_mm256_loadu_si256(src.cast()));
        store_u16(v, dst) => _mm256_storeu_si256(dst.cast(), _mm512_cvtepi32_epi16(v));
        load_u8(src) => _mm512_cvtepu8_epi32(_mm_loadu_si128(src.cast()));
        store_u8(v, dst) => _mm_storeu_si128(dst.cast(), _mm512_cvtepi32_epi8(v));
        load_f16(src) => bits(_mm512_cvtph_ps(_mm256_loadu_si256(src.cast())));
        store_f16(v, dst) => {
            _mm256_storeu_si256(dst.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats(v)))
        };
    }

    lanewise! {
        and(a, b) => _mm512_and_si512(a, b);
        or(a, b) => _mm512_or_si512(a, b);
        xor(a, b) => _mm512_xor_si512(a, b);
        add(a, b) => _mm512_add_epi32(a, b);
        min(a, b) => _mm512_min_epu32(a, b);
        shl(a, b) => _mm512_sllv_epi32(a, b);
        shr(a, b) => _mm512_srlv_epi32(a, b);
        with_low_half(a, b) => _mm512_mask_blend_epi16(0x5555_5555, a, b);
        fadd(a, b) => bits(_mm512_add_ps(floats(a), floats(b)));
        fmul(a, b) => bits(_mm512_mul_ps(floats(a), floats(b)));
        fdiv(a, b) => bits(_mm512_div_ps(floats(a), floats(b)));
        // The instruction gives its second operand on a tie or a NaN, so take both orders.
        fmin(a, b) => {
            let (a, b) = (floats(a), floats(b));
            bits(_mm512_or_ps(_mm512_min_ps(a, b), _mm512_min_ps(b, a)))
        };
    }

    #[inline(always)]
    fn any_nan<const N: usize>(vectors: &[Self; N]) -> bool {
        let mut numbers = __mmask16::MAX;
        for i in 0..N.div_ceil(2) {
            let (a, b) = (vectors[i].0, vectors[N - 1 - i].0);
            // SAFETY: a vector exists, so the CPU has the instructions.
            numbers = unsafe { _mm512_mask_cmpord_ps_mask(numbers, floats(a), floats(b)) };
        }
        numbers != __mmask16::MAX
    }
}

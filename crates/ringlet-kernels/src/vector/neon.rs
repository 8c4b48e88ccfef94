//! Four lanes, with NEON.

use std::arch::aarch64::{vreinterpretq_f32_u32 as floats, vreinterpretq_u32_f32 as bits, *};
use std::arch::asm;

use super::{IntoVector, Routine, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Neon(uint32x4_t);

impl Vector for Neon {
    const LANES: usize = 4;
    type Mask = uint32x4_t;

    primitives! {
        features = "neon";
        splat(x) => vdupq_n_u32(x);
        replace(a, mask, b) => vbslq_u32(mask, b, a);
        equals(a, b) => vceqq_u32(a, b);
        exceeds(a, b) => vcgtq_u32(a, b);
    }

    transfers! {
        load_u32(src) => vreinterpretq_u32_u8(vld1q_u8(src));
        store_u32(v, dst) => vst1q_u8(dst, vreinterpretq_u8_u32(v));
        load_u16(src) => vmovl_u16(vreinterpret_u16_u8(vld1_u8(src)));
        store_u16(v, dst) => vst1_u8(dst, vreinterpret_u8_u16(vmovn_u32(v)));
        load_u8(src) => {
            let bytes = vcreate_u8(src.cast::<u32>().read_unaligned().into());
            vmovl_u16(vget_low_u16(vmovl_u8(bytes)))
        };
        store_u8(v, dst) => {
            let bytes = vmovn_u16(vcombine_u16(vmovn_u32(v), vmovn_u32(v)));
            dst.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)))
        };
        // The float16 intrinsics are newer than the oldest Rust that builds this crate.
        load_f16(src) => {
            let wide;
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) vld1_u8(src),
                options(pure, nomem, nostack));
            wide
        };
        store_f16(v, dst) => {
            let narrow;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) v,
                options(pure, nomem, nostack));
            vst1_u8(dst, narrow)
        };
    }

    lanewise! {
        and(a, b) => vandq_u32(a, b);
        or(a, b) => vorrq_u32(a, b);
        xor(a, b) => veorq_u32(a, b);
        add(a, b) => vaddq_u32(a, b);
        min(a, b) => vminq_u32(a, b);
        shl(a, b) => vshlq_u32(a, vreinterpretq_s32_u32(b));
        shr(a, b) => vshlq_u32(a, vnegq_s32(vreinterpretq_s32_u32(b)));
        with_low_half(a, b) => vbslq_u32(vdupq_n_u32(0xffff), b, a);
        fadd(a, b) => bits(vaddq_f32(floats(a), floats(b)));
        fmul(a, b) => bits(vmulq_f32(floats(a), floats(b)));
        fdiv(a, b) => bits(vdivq_f32(floats(a), floats(b)));
        fmin(a, b) => bits(vminq_f32(floats(a), floats(b)));
    }

    #[inline(always)]
    fn any_nan<const N: usize>(vectors: &[Self; N]) -> bool {
        let least = vectors[1..].iter().fold(vectors[0], |least, &vector| least.fmin(vector));
        // SAFETY: a vector exists, so the CPU has the instructions.
        unsafe { vminvq_f32(floats(least.0)) }.is_nan()
    }
}

//! Conversions between float32 and the floats with a narrower exponent.
//!
//! A *code* is a narrow float's bits, in the low end of a lane. What overflow gives follows torch's
//! casts: float8_e4m3fn saturates, float8_e5m2 has infinities, and the other float8s give NaN.

use crate::vector::{INFINITY, NAN, SIGN, Vector};

/// Stands for a code that a format lacks. No lane holds it.
const ABSENT: u32 = 1 << 16;

/// A float with a sign, an exponent, a mantissa and subnormals.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    width: u32,
    mantissa: u32,
    bias: u32,
    largest: u32,
    infinity: u32,
    /// The code of a magnitude that is too large.
    overflow: u32,
    nan: u32,
    /// Where there is no -0.0, its code is the NaN.
    signed_zero: bool,
}

impl Minifloat {
    pub const F16: Self = Self::ieee(16, 10);
    pub const E5M2: Self = Self { nan: 0x7f, ..Self::ieee(8, 2) };
    pub const E5M2FNUZ: Self = Self::E5M2.fnuz();
    pub const E4M3: Self =
        Self { largest: 0x7e, overflow: 0x7e, infinity: ABSENT, nan: 0x7f, ..Self::ieee(8, 3) };
    pub const E4M3FNUZ: Self = Self::E4M3.fnuz();

    const fn ieee(width: u32, mantissa: u32) -> Self {
        let infinity = (1 << (width - 1)) - (1 << mantissa);
        Self {
            width,
            mantissa,
            bias: infinity >> (mantissa + 1),
            largest: infinity - 1,
            infinity,
            overflow: infinity,
            nan: infinity | 1 << (mantissa - 1),
            signed_zero: true,
        }
    }

    /// The variant that is finite, with one NaN and an unsigned zero.
    const fn fnuz(self) -> Self {
        Self {
            bias: self.bias + 1,
            largest: 0x7f,
            infinity: ABSENT,
            overflow: 0x80,
            nan: 0x80,
            signed_zero: false,
            ..self
        }
    }

    /// The smallest normal number, as float32 bits.
    #[inline(always)]
    const fn smallest_normal(self) -> u32 {
        (128 - self.bias) << 23
    }

    /// Exact. A NaN gives some NaN.
    #[inline(always)]
    pub fn decode<V: Vector>(self, code: V) -> V {
        let sign_bit = 1 << (self.width - 1);
        let magnitude = code.and(sign_bit - 1);
        let aligned = magnitude.shl(23 - self.mantissa);
        let normal = aligned.add((127 - self.bias) << 23);
        let sign = code.xor(magnitude).shl(32 - self.width);
        if let Some(only) = magnitude.only_lane()
            && (1 << self.mantissa..=self.largest).contains(&only)
        {
            return normal.or(sign);
        }
        // Give a subnormal a leading one, then take its value away again.
        let subnormal = aligned.add(self.smallest_normal()).fadd(self.smallest_normal() | SIGN);
        let finite = subnormal.replace(magnitude.exceeds((1 << self.mantissa) - 1), normal);
        let value = if self.signed_zero {
            finite
                .replace(magnitude.exceeds(self.largest), NAN)
                .replace(magnitude.equals(self.infinity), INFINITY)
        } else {
            finite.replace(code.equals(sign_bit), NAN)
        };
        value.or(sign)
    }

    /// Rounds to nearest, ties to even.
    #[inline(always)]
    pub fn encode<V: Vector>(self, value: V) -> V {
        let dropped = 23 - self.mantissa;
        let magnitude = value.and(!SIGN);
        let normal = round_off(magnitude.add(((127 - self.bias) << 23).wrapping_neg()), dropped);
        let sign = value.xor(magnitude).shr(32 - self.width);
        let largest = (self.largest << dropped) + ((127 - self.bias) << 23);
        if let Some(only) = magnitude.only_lane()
            && (self.smallest_normal()..=largest).contains(&only)
        {
            return normal.shr(dropped).or(sign);
        }
        // This power of two's last place is worth one subnormal step, so adding it does the rounding.
        let anchor = self.smallest_normal() + (dropped << 23);
        let subnormal = magnitude.fadd(anchor).add(anchor.wrapping_neg());
        let code = subnormal
            .replace(magnitude.exceeds(self.smallest_normal() - 1), normal.shr(dropped))
            .min(self.overflow)
            .replace(magnitude.exceeds(INFINITY), self.nan);
        let signed = code.or(sign);
        if self.signed_zero { signed } else { signed.replace(code.equals(0), 0) }
    }
}

/// Carries into the higher bits so that dropping the low `bits` rounds to nearest, ties to even.
#[inline(always)]
pub(crate) fn round_off<V: Vector>(value: V, bits: u32) -> V {
    value.add((1 << (bits - 1)) - 1).add(value.shr(bits).and(1))
}

/// float8_e8m0fnu's code 0, which is 2^-127: a subnormal in float32.
const SMALLEST_POWER: u32 = 1 << 22;

/// float8_e8m0fnu is an exponent alone, with no sign, zero or infinity.
#[inline(always)]
pub(crate) fn decode_exponent<V: Vector>(code: V) -> V {
    code.shl(23).replace(code.equals(0), SMALLEST_POWER).replace(code.equals(0xff), NAN)
}

/// The power of two that is nearest to the magnitude, ties upwards.
#[inline(always)]
pub(crate) fn encode_exponent<V: Vector>(value: V) -> V {
    let magnitude = value.and(!SIGN);
    let nearest = magnitude.add(1 << 22).shr(23).min(0xff);
    nearest.and(0).replace(magnitude.exceeds(SMALLEST_POWER / 2 * 3 - 1), nearest)
}

//! The reductions as their definitions read, an element at a time. Shares no code with the kernels.

use std::ops::{Add, Div, Mul, Sub};

use ringlet_kernels::{DType, ReduceOp};

pub fn reduce(
    dtype: DType,
    op: ReduceOp,
    sources: &[&[u8]],
    factors: &[f64],
    divisor: f64,
) -> Vec<u8> {
    let part = dtype.component().unwrap_or(dtype);
    let step = if op == ReduceOp::Product { dtype.size() } else { part.size() };
    let mut result = Vec::with_capacity(sources[0].len());
    for at in (0..sources[0].len()).step_by(step) {
        let codes = |i: usize| sources.iter().map(move |s| read(part, &s[at + i * part.size()..]));
        let mut push = |code: u64| result.extend(&code.to_le_bytes()[..part.size()]);
        if dtype == DType::Bool {
            push(logical(op, codes(0)));
        } else if dtype.is_integer() {
            push(integer(dtype, op, codes(0), divisor));
        } else if part == DType::F64 {
            fractional::<f64, _>(dtype, op, codes, factors, divisor, push);
        } else {
            fractional::<f32, _>(dtype, op, codes, factors, divisor, push);
        }
    }
    result
}

/// The bits of the element at the start of `bytes`.
pub fn read(dtype: DType, bytes: &[u8]) -> u64 {
    bytes[..dtype.size()].iter().rev().fold(0, |code, &byte| code << 8 | u64::from(byte))
}

fn logical(op: ReduceOp, codes: impl Iterator<Item = u64>) -> u64 {
    let mut truths = codes.map(|code| code != 0);
    u64::from(match op {
        ReduceOp::Sum | ReduceOp::Max | ReduceOp::BOr => truths.any(|truth| truth),
        ReduceOp::BXor => truths.filter(|&truth| truth).count() % 2 == 1,
        _ => truths.all(|truth| truth),
    })
}

fn integer(dtype: DType, op: ReduceOp, codes: impl Iterator<Item = u64>, divisor: f64) -> u64 {
    let spare = 128 - 8 * dtype.size();
    let signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let wrap =
        |x: i128| if signed { x << spare >> spare } else { x & (u128::MAX >> spare) as i128 };
    let folded = codes.map(|code| wrap(code.into())).reduce(|a, b| match op {
        ReduceOp::Product => wrap(a.wrapping_mul(b)),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BAnd => a & b,
        ReduceOp::BOr => a | b,
        ReduceOp::BXor => a ^ b,
        _ => wrap(a + b),
    });
    (folded.expect("a source") / if op == ReduceOp::Avg { (divisor as i128).max(1) } else { 1 })
        as u64
}

trait Accumulator:
    Copy + Into<f64> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn cast(value: f64) -> Self;
}

impl Accumulator for f32 {
    fn cast(value: f64) -> Self {
        value as f32
    }
}

impl Accumulator for f64 {
    fn cast(value: f64) -> Self {
        value
    }
}

/// `codes(i)` gives component `i` of each source's element.
fn fractional<A: Accumulator, I: Iterator<Item = u64>>(
    dtype: DType,
    op: ReduceOp,
    codes: impl Fn(usize) -> I,
    factors: &[f64],
    divisor: f64,
    mut push: impl FnMut(u64),
) {
    let part = dtype.component().unwrap_or(dtype);
    let values = |i| codes(i).map(|code| A::cast(decode(part, code)));
    let mut round = |x: A| push(encode(part, if x.into().is_nan() { f64::NAN } else { x.into() }));
    if op == ReduceOp::Product && part != dtype {
        let times = |(a, b), (c, d)| (a * c - b * d, a * d + b * c);
        let (re, im) = values(0).zip(values(1)).reduce(times).expect("a source");
        round(re);
        return round(im);
    }
    let weigh =
        |(i, x): (usize, A)| if op == ReduceOp::PremulSum { x * A::cast(factors[i]) } else { x };
    let folded = values(0).enumerate().map(weigh).reduce(|a, b| match op {
        ReduceOp::Product => a * b,
        ReduceOp::Min | ReduceOp::Max if a.into().is_nan() || b.into().is_nan() => {
            A::cast(f64::NAN)
        }
        ReduceOp::Min => A::cast(std::cmp::min_by(a.into(), b.into(), f64::total_cmp)),
        ReduceOp::Max => A::cast(std::cmp::max_by(a.into(), b.into(), f64::total_cmp)),
        _ => a + b,
    });
    let folded = folded.expect("a source");
    round(if op == ReduceOp::Avg { folded / A::cast(divisor) } else { folded });
}

struct Layout {
    mantissa: i32,
    bias: i32,
    sign: u64,
    largest: u64,
    /// What a magnitude past `largest` becomes.
    overflow: u64,
    nan: u64,
}

fn layout(dtype: DType) -> Layout {
    let (mantissa, bias, sign, largest, overflow, nan) = match dtype {
        DType::BF16 => (7, 127, 0x8000, 0x7f7f, 0x7f80, 0x7fc0),
        DType::F16 => (10, 15, 0x8000, 0x7bff, 0x7c00, 0x7e00),
        DType::F8E4M3 => (3, 7, 0x80, 0x7e, 0x7e, 0x7f),
        DType::F8E5M2 => (2, 15, 0x80, 0x7b, 0x7c, 0x7f),
        DType::F8E4M3Fnuz => (3, 8, 0x80, 0x7f, 0x80, 0x80),
        DType::F8E5M2Fnuz => (2, 16, 0x80, 0x7f, 0x80, 0x80),
        _ => panic!("{dtype} is not a narrow float with a sign"),
    };
    Layout { mantissa, bias, sign, largest, overflow, nan }
}

fn two_to(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The value of a real float's bits.
pub fn decode(dtype: DType, code: u64) -> f64 {
    let Layout { mantissa, bias, sign, largest, overflow, nan } = match dtype {
        DType::F64 => return f64::from_bits(code),
        DType::F32 => return f32::from_bits(code as u32).into(),
        DType::F8E8M0 => return if code == 255 { f64::NAN } else { two_to(code as i32 - 127) },
        _ => layout(dtype),
    };
    let magnitude = code & !sign;
    let (exponent, fraction) = ((magnitude >> mantissa) as i32, magnitude % (1 << mantissa));
    let value = match exponent {
        _ if code == nan => f64::NAN,
        _ if magnitude > largest && magnitude == overflow => f64::INFINITY,
        _ if magnitude > largest => f64::NAN,
        0 => fraction as f64 * two_to(1 - bias - mantissa),
        _ => (fraction + (1 << mantissa)) as f64 * two_to(exponent - bias - mantissa),
    };
    value.copysign(if code & sign == 0 { 1.0 } else { -1.0 })
}

/// The bits of the nearest real float. A NaN keeps only its sign.
pub fn encode(dtype: DType, value: f64) -> u64 {
    let negative = u64::from(value.is_sign_negative());
    let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
    let Layout { mantissa, bias, sign, largest, overflow, nan } = match dtype {
        DType::F64 if value.is_nan() => return negative << 63 | 0x7ff8 << 48,
        DType::F32 if value.is_nan() => return negative << 31 | 0x7fc0 << 16,
        DType::F64 => return value.to_bits(),
        DType::F32 => return (value as f32).to_bits().into(),
        DType::F8E8M0 => {
            let up = value.abs() >= 1.5 * two_to(exponent);
            return (exponent + i32::from(up) + 127).clamp(0, 255) as u64;
        }
        _ => layout(dtype),
    };
    let exponent = exponent.clamp(1 - bias, 200);
    let steps = (value.abs() / two_to(exponent - mantissa)).round_ties_even().min(1e9) as u64;
    let magnitude = match (((exponent + bias - 1) as u64) << mantissa) + steps {
        _ if value.is_nan() => nan,
        0 if nan == sign => return 0,
        code if code > largest => overflow,
        code => code,
    };
    magnitude | (negative * sign)
}

//! Kernels for bool, the integers and float64, as arrays that the compiler vectorises.
//!
//! Signed integers use the unsigned kernels wherever the bits come out the same.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::complex::product;
use super::{Kernel, KernelSpec};
use crate::{DType, ReduceOp};

/// An op on one element.
pub(super) trait ElementOp<T>: Copy {
    fn new(spec: &KernelSpec) -> Self;
    fn combine(self, earlier: T, later: T) -> T;

    #[inline(always)]
    fn enter(self, value: T) -> T {
        value
    }

    #[inline(always)]
    fn premultiply(self, value: T, _factors: &[f64], _source: usize) -> T {
        value
    }

    #[inline(always)]
    fn leave(self, value: T) -> T {
        value
    }
}

/// Applies an op to `N` elements at a time.
#[derive(Clone, Copy)]
pub(super) struct Plain<T, R, const N: usize>(R, PhantomData<T>);

impl<T: Pod, R: ElementOp<T>, const N: usize> Kernel for Plain<T, R, N> {
    type Block = [T; N];
    const BYTES: usize = size_of::<[T; N]>();

    #[inline(always)]
    fn new(spec: &KernelSpec) -> Self {
        Self(R::new(spec), PhantomData)
    }

    #[inline(always)]
    unsafe fn load(self, src: *const u8) -> [T; N] {
        // SAFETY: the caller's promise, and any bits are a `T`.
        map!(unsafe { src.cast::<[T; N]>().read_unaligned() }, |x| self.0.enter(x))
    }

    #[inline(always)]
    fn premultiply(self, block: [T; N], factors: &[f64], source: usize) -> [T; N] {
        map!(block, |x| self.0.premultiply(x, factors, source))
    }

    #[inline(always)]
    fn combine(self, mut earlier: [T; N], later: [T; N]) -> [T; N] {
        for i in 0..N {
            earlier[i] = self.0.combine(earlier[i], later[i]);
        }
        earlier
    }

    #[inline(always)]
    fn finish(self, block: [T; N]) -> [T; N] {
        map!(block, |x| self.0.leave(x))
    }

    #[inline(always)]
    unsafe fn store(self, block: [T; N], dst: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { dst.cast::<[T; N]>().write_unaligned(block) }
    }
}

/// An op's state: a mask or a divisor, if it needs one.
macro_rules! declare {
    ($($(#[$doc:meta])* $name:ident($state:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(super) struct $name($state);
    )*};
}

declare! {
    Sum(());
    Product(());
    /// MIN and MAX, as the unsigned MIN after flipping the bits that make the orders agree.
    Extreme(u64);
    Avg(f64);
    PremulSum(());
    /// BOR, and BAND as the complement of the BOR of the complements.
    Bitwise(u8);
    BXor(());
    /// Or on bool, and likewise and.
    Logical(u8);
    /// Exclusive or on bool.
    Parity(());
}

macro_rules! element_op {
    ($name:ident<$t:ty>($spec:pat => $state:expr), |$a:ident, $b:ident| $combine:expr
        $(, $step:ident |$this:pat, $x:ident| $body:expr)* $(; $method:item)?) => {
        impl ElementOp<$t> for $name {
            #[inline(always)]
            fn new($spec: &KernelSpec) -> Self {
                Self($state)
            }

            #[inline(always)]
            fn combine(self, $a: $t, $b: $t) -> $t {
                $combine
            }

            $(#[inline(always)]
            fn $step(self, $x: $t) -> $t {
                let Self($this) = self;
                $body
            })*

            $($method)?
        }
    };
}

macro_rules! integer_ops {
    ($($t:ty, $signed:ty;)*) => {$(
        element_op!(Sum<$t>(_ => ()), |a, b| a.wrapping_add(b));
        element_op!(Product<$t>(_ => ()), |a, b| a.wrapping_mul(b));
        element_op!(Extreme<$t>(spec => order_mask(spec)), |a, b| a.min(b),
            enter |mask, x| x ^ mask as $t,
            leave |mask, x| x ^ mask as $t);
        element_op!(Avg<$t>(spec => spec.divisor), |a, b| a.wrapping_add(b),
            leave |divisor, x| (u64::from(x) / (divisor as u64).max(1)) as $t);
        element_op!(Avg<$signed>(spec => spec.divisor), |a, b| a.wrapping_add(b),
            leave |divisor, x| (i64::from(x) / (divisor as i64).max(1)) as $signed);
    )*};
}

integer_ops! { u8, i8; u16, i16; u32, i32; u64, i64; }

#[inline(always)]
fn order_mask(&KernelSpec { dtype, op, .. }: &KernelSpec) -> u64 {
    let signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let sign_bit = u64::from(signed) << (8 * dtype.size() - 1);
    if op == ReduceOp::Max { !sign_bit } else { sign_bit }
}

element_op!(BXor<u8>(_ => ()), |a, b| a ^ b);
element_op!(Bitwise<u8>(spec => if spec.op == ReduceOp::BAnd { !0 } else { 0 }), |a, b| a | b,
    enter |mask, x| x ^ mask,
    leave |mask, x| x ^ mask);

element_op!(Parity<u8>(_ => ()), |a, b| a ^ b, enter |(), x| x.min(1));
element_op!(Logical<u8>(spec => matches!(spec.op, ReduceOp::Product | ReduceOp::Min | ReduceOp::BAnd).into()),
    |a, b| a | b,
    enter |mask, x| x.min(1) ^ mask,
    leave |mask, x| x ^ mask);

element_op!(Sum<f64>(_ => ()), |a, b| a + b, leave |(), x| one_nan(x));
element_op!(Avg<f64>(spec => spec.divisor), |a, b| a + b, leave |divisor, x| one_nan(x / divisor));
element_op!(Product<f64>(_ => ()), |a, b| a * b, leave |(), x| one_nan(x));
element_op!(Extreme<f64>(spec => u64::from(spec.op == ReduceOp::Max) << 63),
    // Each `if` gives its second operand on a tie or a NaN, so both orders keep NaN and -0.0.
    |a, b| f64::from_bits((if a < b { a } else { b }).to_bits() | (if b < a { b } else { a }).to_bits()),
    enter |mask, x| f64::from_bits(x.to_bits() ^ mask),
    leave |mask, x| one_nan(f64::from_bits(x.to_bits() ^ mask)));

element_op!(PremulSum<f64>(_ => ()), |a, b| a + b, leave |(), x| one_nan(x);
    #[inline(always)]
    fn premultiply(self, value: f64, factors: &[f64], source: usize) -> f64 {
        value * factors[source]
    }
);
element_op!(Product<[f64; 2]>(_ => ()), |a, b| product(a, b), leave |(), x| x.map(one_nan));

/// Replaces any NaN with the quiet one that has no sign and no payload.
#[inline(always)]
fn one_nan(value: f64) -> f64 {
    f64::from_bits(if value.is_nan() { 0x7ff8 << 48 } else { value.to_bits() })
}

//! Which kernel serves each type and op.

use bytemuck::Pod;

use super::complex::ComplexProduct;
use super::float::{EXTREME, Float, PREMUL_SUM, PRODUCT, SUM};
use super::plain::{
    Avg, BXor, Bitwise, ElementOp, Extreme, Logical, Parity, Plain, PremulSum, Product, Sum,
};
use super::{Compiled, KernelSpec, compile};
use crate::format::{self, Format};
use crate::vector::{Scalar, Vector};
use crate::{DType, ReduceOp};

/// The kernel for `spec` on `V`'s instructions. With [`Scalar`], a block divides an element.
#[inline(always)]
pub(crate) fn select<V: Vector>(&KernelSpec { dtype, op, .. }: &KernelSpec) -> Compiled {
    use DType::*;
    match (dtype, op) {
        (Complex32, ReduceOp::Product) => compile::<Scalar, ComplexProduct<format::F16>>(),
        (Complex64, ReduceOp::Product) => compile::<Scalar, ComplexProduct<format::F32>>(),
        (Complex128, ReduceOp::Product) => plain::<Scalar, [f64; 2], Product, 1>(),
        (F32 | Complex64, _) => float::<V, format::F32, 4>(op),
        (F16 | Complex32, _) => float::<V, format::F16, 8>(op),
        (BF16, _) => float::<V, format::BF16, 8>(op),
        (F8E4M3, _) => float::<V, format::E4M3, 2>(op),
        (F8E4M3Fnuz, _) => float::<V, format::E4M3FNUZ, 2>(op),
        (F8E5M2, _) => float::<V, format::E5M2, 2>(op),
        (F8E5M2Fnuz, _) => float::<V, format::E5M2FNUZ, 2>(op),
        (F8E8M0, _) => float::<V, format::E8M0, 2>(op),
        (F64 | Complex128, ReduceOp::Avg) => plain::<V, f64, Avg, 16>(),
        (F64 | Complex128, ReduceOp::PremulSum) => plain::<V, f64, PremulSum, 16>(),
        (F64 | Complex128, _) => arithmetic::<V, f64, 16>(op),
        (Bool, ReduceOp::BXor) => plain::<V, u8, Parity, 64>(),
        (Bool, _) => plain::<V, u8, Logical, 64>(),
        (_, ReduceOp::BXor) => plain::<V, u8, BXor, 64>(),
        (_, ReduceOp::BAnd | ReduceOp::BOr) => plain::<V, u8, Bitwise, 64>(),
        (_, ReduceOp::Avg) => integer_average(dtype),
        (U8 | I8, _) => arithmetic::<V, u8, 64>(op),
        (U16 | I16, _) => arithmetic::<V, u16, 32>(op),
        (U32 | I32, _) => arithmetic::<V, u32, 32>(op),
        (U64 | I64, _) => arithmetic::<V, u64, 16>(op),
        (Opaque { .. }, _) => unreachable!("no op accepts an opaque type"),
    }
}

#[inline(always)]
fn float<V: Vector, F: Format, const N: usize>(op: ReduceOp) -> Compiled {
    if const { V::LANES == 1 } { float_op::<V, F, 1>(op) } else { float_op::<V, F, N>(op) }
}

#[inline(always)]
fn float_op<V: Vector, F: Format, const N: usize>(op: ReduceOp) -> Compiled {
    match op {
        ReduceOp::PremulSum => compile::<V, Float<V, F, N, PREMUL_SUM>>(),
        ReduceOp::Product => compile::<V, Float<V, F, N, PRODUCT>>(),
        ReduceOp::Min | ReduceOp::Max => compile::<V, Float<V, F, N, EXTREME>>(),
        _ => compile::<V, Float<V, F, N, SUM>>(),
    }
}

#[inline(always)]
fn arithmetic<V: Vector, T: Pod, const N: usize>(op: ReduceOp) -> Compiled
where
    Sum: ElementOp<T>,
    Product: ElementOp<T>,
    Extreme: ElementOp<T>,
{
    match op {
        ReduceOp::Product => plain::<V, T, Product, N>(),
        ReduceOp::Min | ReduceOp::Max => plain::<V, T, Extreme, N>(),
        _ => plain::<V, T, Sum, N>(),
    }
}

/// No instruction set here divides integers in vectors.
fn integer_average(dtype: DType) -> Compiled {
    match dtype {
        DType::U8 => plain::<Scalar, u8, Avg, 1>(),
        DType::U16 => plain::<Scalar, u16, Avg, 1>(),
        DType::U32 => plain::<Scalar, u32, Avg, 1>(),
        DType::U64 => plain::<Scalar, u64, Avg, 1>(),
        DType::I8 => plain::<Scalar, i8, Avg, 1>(),
        DType::I16 => plain::<Scalar, i16, Avg, 1>(),
        DType::I32 => plain::<Scalar, i32, Avg, 1>(),
        _ => plain::<Scalar, i64, Avg, 1>(),
    }
}

#[inline(always)]
fn plain<V: Vector, T: Pod, R: ElementOp<T>, const N: usize>() -> Compiled {
    if const { V::LANES == 1 } {
        compile::<V, Plain<T, R, 1>>()
    } else {
        compile::<V, Plain<T, R, N>>()
    }
}

//! NCCL's names for a call's type and op, or the reason that it cannot make the call.

use ringlet_call::{Call, DType, Factor, OpType, ReduceOp};
use ringlet_work::{Error, Result};

use crate::ffi::{Operator, raw};

/// NCCL reduces float8 on Hopper and later.
const FLOAT8_CAPABILITY: i32 = 9;

/// The units that a call's bytes are counted in, and how they combine.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub(crate) dtype: raw::ncclDataType_t,
    pub(crate) unit: usize,
    pub(crate) operator: Operator,
}

impl Arithmetic {
    /// Calls that only move data move bytes, and so take any type.
    pub(crate) const BYTES: Self =
        Self { dtype: raw::ncclUint8, unit: 1, operator: Operator::Builtin(raw::ncclMax) };

    /// For `call`, on a GPU of this major compute capability.
    pub(crate) fn of(call: &Call, capability: i32) -> Result<Self> {
        let (op_type, dtype) = (call.op_type(), call.dtype());
        let lacks = |what| Err(Error::Value(format!("{op_type}: NCCL cannot {what}")));
        if op_type == OpType::AllGatherUnsized {
            return lacks("reduce a sparse tensor; make it dense, or move it to the CPU");
        }
        if op_type == OpType::Recv && call.peer().is_none() {
            return lacks("receive from any source; name the source, or use a CPU tensor");
        }
        let Some(op) = call.op() else { return Ok(Self::BYTES) };
        let refuse = |what: String, remedy| {
            Error::Type(format!("{op_type}: NCCL cannot {what}; {remedy}, or reduce it on the CPU"))
        };
        let real = dtype.component().unwrap_or(dtype);
        let nccl_type = match nccl_type(real) {
            Some(raw::ncclFloat8e4m3 | raw::ncclFloat8e5m2) if capability < FLOAT8_CAPABILITY => {
                let what = format!("reduce {dtype} below compute capability {FLOAT8_CAPABILITY}");
                return Err(refuse(what, "widen the tensor"));
            }
            Some(nccl_type) => nccl_type,
            None => return Err(refuse(format!("reduce {dtype}"), "widen the tensor")),
        };
        let with = |operator| Self { dtype: nccl_type, unit: real.size(), operator };
        let builtin = match (op, dtype) {
            (ReduceOp::Sum | ReduceOp::BOr, DType::Bool) | (ReduceOp::Max, _) => raw::ncclMax,
            (ReduceOp::Product | ReduceOp::BAnd, DType::Bool) | (ReduceOp::Min, _) => raw::ncclMin,
            (ReduceOp::Sum, _) => raw::ncclSum,
            (ReduceOp::Avg, _) => raw::ncclAvg,
            (ReduceOp::Product, _) if real == dtype => raw::ncclProd,
            (ReduceOp::PremulSum, _) => return premultiplier(call, real).map(with),
            (ReduceOp::Product | ReduceOp::BAnd | ReduceOp::BOr | ReduceOp::BXor, _) => {
                return Err(refuse(format!("apply `op` {op} to {dtype}"), "use all_gather"));
            }
        };
        Ok(with(Operator::Builtin(builtin)))
    }
}

fn nccl_type(real: DType) -> Option<raw::ncclDataType_t> {
    Some(match real {
        DType::Bool | DType::U8 => raw::ncclUint8,
        DType::I8 => raw::ncclInt8,
        DType::U32 => raw::ncclUint32,
        DType::I32 => raw::ncclInt32,
        DType::U64 => raw::ncclUint64,
        DType::I64 => raw::ncclInt64,
        DType::F8E4M3 => raw::ncclFloat8e4m3,
        DType::F8E5M2 => raw::ncclFloat8e5m2,
        DType::BF16 => raw::ncclBfloat16,
        DType::F16 => raw::ncclFloat16,
        DType::F32 => raw::ncclFloat32,
        DType::F64 => raw::ncclFloat64,
        _ => return None,
    })
}

/// NCCL reads the factor as the type that it reduces, whatever it was written as.
fn premultiplier(call: &Call, real: DType) -> Result<Operator> {
    match call.factor() {
        Factor::Scalar(factor) if real == DType::F64 => {
            Ok(Operator::TimesScalar(factor.to_ne_bytes()))
        }
        Factor::Scalar(factor) => {
            let (mut bytes, wide) = ([0; 8], (*factor as f32).to_ne_bytes());
            ringlet_kernels::narrow(real, &wide, &mut bytes[..real.size()]);
            Ok(Operator::TimesScalar(bytes))
        }
        Factor::Tensor(factor) if factor.dtype() == real => {
            Ok(Operator::TimesElement(factor.address()))
        }
        Factor::Tensor(factor) => Err(Error::Type(format!(
            "{}: `op` has a factor of {}, but NCCL needs one of {real}; convert it",
            call.op_type(),
            factor.dtype()
        ))),
    }
}

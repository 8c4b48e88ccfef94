//! The result of reducing nothing.

use crate::{DType, ReduceOp, narrow};

/// One element that `op` leaves any other unchanged by. AVG and PREMUL_SUM have none, and neither
/// has float8, some of whose formats lack an infinity or a zero.
pub fn identity(dtype: DType, op: ReduceOp) -> Option<Vec<u8>> {
    let real = dtype.component().unwrap_or(dtype);
    let (mut element, bits) = (vec![0; dtype.size()], 8 * real.size());
    if !op.accepts(dtype) || (real.is_float() && bits == 8) {
        return None;
    }
    let is_signed = matches!(real, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let magnitude = if real == DType::Bool { 1 } else { bits - usize::from(is_signed) };
    let largest = (1i128 << magnitude) - 1;
    let (integer, float) = match op {
        ReduceOp::Sum | ReduceOp::BOr | ReduceOp::BXor => (0, 0.0),
        ReduceOp::Product => (1, 1.0),
        ReduceOp::BAnd if is_signed => (-1, 0.0),
        ReduceOp::BAnd | ReduceOp::Min => (largest, f32::INFINITY),
        ReduceOp::Max => (if is_signed { !largest } else { 0 }, f32::NEG_INFINITY),
        ReduceOp::Avg | ReduceOp::PremulSum => return None,
    };
    let first = &mut element[..real.size()];
    match real {
        DType::F64 => first.copy_from_slice(&f64::from(float).to_ne_bytes()),
        _ if real.is_float() => narrow(real, &float.to_ne_bytes(), first),
        _ => first.copy_from_slice(&integer.to_le_bytes()[..real.size()]),
    }
    Some(element)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Reducer, Source};

    #[test]
    fn it_leaves_every_element_unchanged() {
        let mut checked = 0;
        for (&dtype, op) in DType::NAMED.iter().flat_map(|it| ReduceOp::ALL.map(|op| (it, op))) {
            let Some(identity) = identity(dtype, op) else { continue };
            let reducer = Reducer::new(dtype, op).unwrap();
            for byte in [0, 1, 0x3c, 0x7b, 0x81, 0xc1, 0xfb] {
                let element = vec![byte; dtype.size()];
                let (mut alone, mut with) = (element.clone(), element);
                reducer.reduce(&mut alone, &[Source::Destination], &[]);
                reducer.reduce(&mut with, &[Source::Bytes(&identity), Source::Destination], &[]);
                assert_eq!(with, alone, "{op} of {dtype}");
            }
            checked += 1;
        }
        assert_eq!(checked, 9 * 7 + 4 * 4 + 3 * 2);
    }
}

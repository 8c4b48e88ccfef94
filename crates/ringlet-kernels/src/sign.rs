//! Negation and conjugation in place, for torch's lazy views.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use crate::DType;

/// Negates each element. Integers wrap. Bool, float8_e8m0fnu and opaque types have no sign to change.
pub fn negate(dtype: DType, data: &mut [u8]) {
    use DType::*;
    match dtype {
        U8 | I8 => update(data, u8::wrapping_neg),
        U16 | I16 => update(data, u16::wrapping_neg),
        U32 | I32 => update(data, u32::wrapping_neg),
        U64 | I64 => update(data, u64::wrapping_neg),
        F8E4M3 | F8E5M2 => update(data, |x: u8| x ^ 0x80),
        // What would be -0.0 is the NaN, so zero and NaN stay as they are.
        F8E4M3Fnuz | F8E5M2Fnuz => update(data, |x: u8| if x & 0x7f == 0 { x } else { x ^ 0x80 }),
        BF16 | F16 | Complex32 => update(data, |x: u16| x ^ 0x8000),
        F32 | Complex64 => update(data, |x: f32| -x),
        F64 | Complex128 => update(data, |x: f64| -x),
        Bool | F8E8M0 | Opaque { .. } => {}
    }
}

/// Negates the imaginary parts, if the type has any.
pub fn conjugate(dtype: DType, data: &mut [u8]) {
    match dtype {
        DType::Complex32 => update(data, |[re, im]: [u16; 2]| [re, im ^ 0x8000]),
        DType::Complex64 => update(data, |[re, im]: [f32; 2]| [re, -im]),
        DType::Complex128 => update(data, |[re, im]: [f64; 2]| [re, -im]),
        _ => {}
    }
}

fn update<T: Pod>(data: &mut [u8], change: impl Fn(T) -> T) {
    for element in data.chunks_exact_mut(size_of::<T>()) {
        element.copy_from_slice(bytes_of(&change(pod_read_unaligned(element))));
    }
}

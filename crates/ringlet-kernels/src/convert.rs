//! Conversions between a type and its accumulator.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::pod_read_unaligned as read;

use crate::float_mode::DefaultFloatMode;
use crate::format::{BF16, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, F16, F32, Format};
use crate::instruction_set::with_vector;
use crate::vector::{NAN, Routine, SIGN, Scalar, Vector};
use crate::{DType, InstructionSet};

/// Converts `dtype` to [`DType::accumulator`], exactly. A plain copy where the two are equal.
///
/// Otherwise a NaN keeps its sign and loses its payload.
///
/// # Panics
///
/// Unless the slices hold the same whole number of elements.
pub fn widen(dtype: DType, src: &[u8], dst: &mut [u8]) {
    InstructionSet::best().widen(dtype, src, dst);
}

/// Converts [`DType::accumulator`] to `dtype` as torch's casts do: to nearest, ties to even.
///
/// NaNs and panics are as for [`widen`].
pub fn narrow(dtype: DType, src: &[u8], dst: &mut [u8]) {
    InstructionSet::best().narrow(dtype, src, dst);
}

/// The value of one bool, integer or real element. `None` for other types or lengths.
pub fn to_f64(dtype: DType, element: &[u8]) -> Option<f64> {
    if element.len() != dtype.size() {
        return None;
    }
    Some(match dtype {
        DType::Bool => f64::from(element[0] != 0),
        DType::U8 => read::<u8>(element).into(),
        DType::U16 => read::<u16>(element).into(),
        DType::U32 => read::<u32>(element).into(),
        DType::U64 => read::<u64>(element) as f64,
        DType::I8 => read::<i8>(element).into(),
        DType::I16 => read::<i16>(element).into(),
        DType::I32 => read::<i32>(element).into(),
        DType::I64 => read::<i64>(element) as f64,
        DType::F64 => read(element),
        _ if dtype.is_float() => {
            let mut wide = [0; 4];
            widen(dtype, element, &mut wide);
            f32::from_ne_bytes(wide).into()
        }
        _ => return None,
    })
}

impl InstructionSet {
    /// [`widen`], on this instruction set.
    pub fn widen(self, dtype: DType, src: &[u8], dst: &mut [u8]) {
        self.convert::<true>(dtype, src, dst);
    }

    /// [`narrow`], on this instruction set.
    pub fn narrow(self, dtype: DType, src: &[u8], dst: &mut [u8]) {
        self.convert::<false>(dtype, src, dst);
    }

    fn convert<const WIDEN: bool>(self, dtype: DType, src: &[u8], dst: &mut [u8]) {
        match dtype {
            DType::BF16 => self.convert_format::<BF16, WIDEN>(src, dst),
            DType::F16 | DType::Complex32 => self.convert_format::<F16, WIDEN>(src, dst),
            DType::F8E8M0 => self.convert_format::<E8M0, WIDEN>(src, dst),
            DType::F8E4M3 => self.convert_format::<E4M3, WIDEN>(src, dst),
            DType::F8E4M3Fnuz => self.convert_format::<E4M3FNUZ, WIDEN>(src, dst),
            DType::F8E5M2 => self.convert_format::<E5M2, WIDEN>(src, dst),
            DType::F8E5M2Fnuz => self.convert_format::<E5M2FNUZ, WIDEN>(src, dst),
            _ => dst.copy_from_slice(src),
        }
    }

    fn convert_format<F: Format, const WIDEN: bool>(self, src: &[u8], dst: &mut [u8]) {
        if WIDEN {
            self.cast::<F, F32>(src, dst);
        } else {
            self.cast::<F32, F>(src, dst);
        }
    }

    fn cast<From: Format, To: Format>(self, src: &[u8], dst: &mut [u8]) {
        let count = src.len() / From::SIZE;
        assert!(
            src.len() == count * From::SIZE && dst.len() == count * To::SIZE,
            "the slices do not hold the same whole number of elements"
        );
        let args = Elements { src: src.as_ptr(), dst: dst.as_mut_ptr(), count };
        let _mode = DefaultFloatMode::enter();
        // SAFETY: an `InstructionSet` shows that the CPU has it, and both slices hold `count`.
        with_vector!(self, V => unsafe { V::run::<Cast<V, From, To>>(&args) });
    }
}

/// Both pointers are valid for `count` elements of their formats.
struct Elements {
    src: *const u8,
    dst: *mut u8,
    count: usize,
}

struct Cast<V, From, To>(PhantomData<(V, From, To)>);

impl<V: Vector, From: Format, To: Format> Routine for Cast<V, From, To> {
    type Args<'a> = Elements;

    #[inline(always)]
    unsafe fn run(args: &Elements) {
        let whole = args.count / V::LANES * V::LANES;
        // SAFETY: both ranges lie within `count`, and each is a whole number of its vectors.
        unsafe {
            cast_range::<V, From, To>(args, 0..whole);
            cast_range::<Scalar, From, To>(args, whole..args.count);
        }
    }
}

#[inline(always)]
unsafe fn cast_range<V: Vector, From: Format, To: Format>(args: &Elements, range: Range<usize>) {
    let Elements { src, dst, .. } = *args;
    for index in range.step_by(V::LANES) {
        // SAFETY: the caller promises a whole vector of elements at `index`.
        unsafe {
            let value: V = From::load(src.add(index * From::SIZE));
            let value = value.replace(value.is_nan(), value.and(SIGN).or(NAN));
            To::store(value, dst.add(index * To::SIZE));
        }
    }
}

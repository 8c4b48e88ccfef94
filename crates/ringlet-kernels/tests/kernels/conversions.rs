//! Widening, narrowing and changes of sign.

use ringlet_kernels::DType::{self, *};
use ringlet_kernels::{InstructionSet, conjugate, narrow, negate, to_f64, widen};

use crate::elements;
use crate::reference::{decode, read};

const NARROW: [DType; 7] = [F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0, BF16, F16];

/// Every bit pattern, and three more so that there is a tail.
fn every_code(dtype: DType) -> Vec<u8> {
    let codes = (0..1u32 << (8 * dtype.size())).chain(1..4);
    codes.flat_map(|code| code.to_le_bytes().into_iter().take(dtype.size())).collect()
}

fn values(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    bytes.chunks(dtype.size()).map(|element| decode(dtype, read(dtype, element))).collect()
}

#[test]
fn every_narrow_float_widens_exactly() {
    for dtype in NARROW {
        let codes = every_code(dtype);
        let expected = elements(F32, &values(dtype, &codes));
        for instructions in InstructionSet::available() {
            let mut wide = vec![0; expected.len() + 1];
            instructions.widen(dtype, &codes, &mut wide[1..]);
            assert!(wide[1..] == expected, "{dtype} with {instructions:?}");
        }
    }
}

#[test]
fn floats_on_and_beside_every_tie_narrow_to_the_nearest() {
    let around = |high: u32| [0, 1, 0xfff].map(|low| high << 12 | low);
    let bits: Vec<u32> = (0..1 << 20).flat_map(around).chain([0x3fc0_0000]).collect();
    let value = |&x: &u32| f64::from(f32::from_bits(x)).copysign(x.cast_signed().into());
    let wide: Vec<f64> = bits.iter().map(value).collect();
    for dtype in NARROW {
        let expected = elements(dtype, &wide);
        for instructions in InstructionSet::available() {
            let mut codes = vec![0; expected.len() + 1];
            instructions.narrow(dtype, bytemuck::cast_slice(&bits), &mut codes[1..]);
            assert!(codes[1..] == expected, "{dtype} with {instructions:?}");
        }
    }
}

#[test]
fn float8_overflows_as_in_torch() {
    let overflows =
        [(F8E4M3, 0x7e), (F8E5M2, 0x7c), (F8E4M3Fnuz, 0x80), (F8E5M2Fnuz, 0x80), (F8E8M0, 0xff)];
    for (dtype, expected) in overflows {
        let mut codes = [0; 2];
        narrow(dtype, &elements(F32, &[3e38, f64::INFINITY]), &mut codes);
        assert_eq!(codes, [expected; 2], "{dtype}");
    }
}

#[test]
fn every_type_goes_to_its_accumulator_and_back() {
    for &dtype in DType::NAMED {
        let numbers = [1.0, 2.0, 4.0, 64.0];
        let (original, expected) =
            (elements(dtype, &numbers), elements(dtype.accumulator(), &numbers));
        let (mut wide, mut back) = (vec![0; expected.len()], vec![0; original.len()]);
        widen(dtype, &original, &mut wide);
        narrow(dtype, &wide, &mut back);
        assert_eq!((wide, back), (expected, original), "{dtype}");
    }
}

#[test]
fn negation_flips_every_signed_narrow_float() {
    for dtype in NARROW.into_iter().filter(|&dtype| dtype != F8E8M0) {
        let mut codes = every_code(dtype);
        let before = values(dtype, &codes);
        negate(dtype, &mut codes);
        for (old, new) in before.into_iter().zip(values(dtype, &codes)) {
            assert!(new == -old || (new.is_nan() && old.is_nan()), "{dtype}: {old} became {new}");
        }
    }
}

#[test]
fn negation_and_conjugation_change_the_right_signs() {
    for &dtype in DType::NAMED.iter().filter(|dtype| !matches!(dtype, Bool | F8E8M0)) {
        let mut data = elements(dtype, &[1.0, -128.0]);
        negate(dtype, &mut data);
        assert_eq!(data, elements(dtype, &[-1.0, 128.0]), "{dtype}");
        conjugate(dtype, &mut data);
        let second = if dtype.component().is_some() { -128.0 } else { 128.0 };
        assert_eq!(data, elements(dtype, &[-1.0, second]), "{dtype}");
    }
}

#[test]
fn one_real_element_has_a_value() {
    for &dtype in DType::NAMED.iter().filter(|dtype| dtype.is_float() || dtype.is_integer()) {
        let number = if matches!(dtype, U8 | U16 | U32 | U64 | F8E8M0) { 128.0 } else { -3.0 };
        assert_eq!(to_f64(dtype, &elements(dtype, &[number])), Some(number), "{dtype}");
    }
    assert_eq!(to_f64(Bool, &[2]), Some(1.0));
    assert_eq!(to_f64(Complex64, &[0; 8]), None);
    assert_eq!(to_f64(F32, &[0; 8]), None);
}

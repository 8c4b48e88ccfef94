//! Results that are promised by name, and refusals.

use ringlet_kernels::DType::{self, *};
use ringlet_kernels::{InstructionSet, ReduceOp, Reducer, Source};

use crate::elements;

const FLOATS: [DType; 6] = [F8E4M3, F8E5M2, BF16, F16, F32, F64];

/// Checks one element alone, and repeated through whole blocks and a padded one.
#[track_caller]
fn assert_reduces(dtype: DType, op: ReduceOp, values: &[f64], factors: &[f64], expected: &[f64]) {
    let reducer = Reducer::new(dtype, op).expect("the op accepts the type");
    for count in [1, 159] {
        let bytes = elements(dtype, values);
        let inputs: Vec<_> = bytes.chunks(dtype.size()).map(|one| one.repeat(count)).collect();
        let sources: Vec<_> = inputs.iter().map(|input| Source::Bytes(input)).collect();
        for instructions in InstructionSet::available() {
            let mut dst = vec![7; count * dtype.size()];
            reducer.with_instruction_set(instructions).reduce(&mut dst, &sources, factors);
            assert_eq!(dst, elements(dtype, expected).repeat(count), "{dtype} {instructions:?}");
        }
    }
}

#[test]
fn narrow_floats_accumulate_in_float32() {
    assert_reduces(F16, ReduceOp::Avg, &[40_000.0; 2], &[], &[40_000.0]);
    assert_reduces(BF16, ReduceOp::Sum, &[1.0; 1024], &[], &[1024.0]);
    assert_reduces(F8E4M3, ReduceOp::Sum, &[448.0, 448.0, -448.0, -416.0], &[], &[32.0]);
}

#[test]
fn sums_go_in_list_order() {
    assert_reduces(F32, ReduceOp::Sum, &[1e8, 1.0, -1e8], &[], &[0.0]);
    assert_reduces(F32, ReduceOp::Sum, &[1e8, -1e8, 1.0], &[], &[1.0]);
}

#[test]
fn averages_divide() {
    assert_ne!(5.0f32 / 3.0, 5.0 * (1.0 / 3.0));
    assert_reduces(F32, ReduceOp::Avg, &[1.0, 2.0, 2.0], &[], &[5.0 / 3.0]);
}

#[test]
fn products_round_before_they_are_added() {
    let x = 1.0 + 2f64.powi(-12);
    assert_reduces(F32, ReduceOp::PremulSum, &[x, x], &[-x, x], &[0.0]);
}

#[test]
fn zeros_keep_their_sign() {
    for dtype in FLOATS {
        assert_reduces(dtype, ReduceOp::Sum, &[-0.0], &[], &[-0.0]);
        assert_reduces(dtype, ReduceOp::Sum, &[-0.0; 9], &[], &[-0.0]);
        for zeros in [[0.0, -0.0], [-0.0, 0.0]] {
            assert_reduces(dtype, ReduceOp::Min, &zeros, &[], &[-0.0]);
            assert_reduces(dtype, ReduceOp::Max, &zeros, &[], &[0.0]);
        }
    }
}

#[test]
fn a_nan_anywhere_gives_the_one_nan() {
    for dtype in FLOATS {
        for op in [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max] {
            for position in 0..3 {
                let mut values = [1.0, -2.0, 3.0];
                values[position] = -f64::NAN;
                assert_reduces(dtype, op, &values, &[], &[f64::NAN]);
            }
        }
    }
}

#[test]
fn integers_wrap_and_truncate() {
    assert_reduces(I8, ReduceOp::Sum, &[100.0, 100.0], &[], &[-56.0]);
    assert_reduces(I32, ReduceOp::Avg, &[-3.0, -4.0], &[], &[-3.0]);
    assert_reduces(U8, ReduceOp::Avg, &[200.0, 100.0], &[], &[22.0]);
    assert_reduces(U8, ReduceOp::Avg, &[1.0; 257], &[], &[0.0]);
}

#[test]
fn any_byte_but_zero_is_true() {
    assert_reduces(Bool, ReduceOp::Sum, &[128.0, 128.0], &[], &[1.0]);
    assert_reduces(Bool, ReduceOp::BAnd, &[1.0, 2.0], &[], &[1.0]);
    assert_reduces(Bool, ReduceOp::BXor, &[1.0, 2.0], &[], &[0.0]);
}

#[test]
fn the_complex_product_mixes_components() {
    for dtype in [Complex32, Complex64, Complex128] {
        assert_reduces(dtype, ReduceOp::Product, &[1.0, 2.0, 3.0, 4.0], &[], &[-5.0, 10.0]);
    }
}

#[test]
fn a_refusal_names_the_alternatives() {
    let refusal = |dtype, op| Reducer::new(dtype, op).unwrap_err().to_string();
    assert_eq!(
        refusal(Complex64, ReduceOp::Max),
        "MAX is not defined for complex64, which takes SUM, AVG, PRODUCT and PREMUL_SUM"
    );
    assert!(refusal(Opaque { size: 3, tag: 1 }, ReduceOp::Sum).ends_with("moved but not reduced"));
}

#[test]
#[should_panic(expected = "a source's length")]
fn a_short_source_is_never_read_past_its_end() {
    Reducer::new(U8, ReduceOp::Sum).unwrap().reduce(&mut [0; 8], &[Source::Bytes(&[0; 7])], &[]);
}

#[test]
#[should_panic(expected = "the copy's length")]
fn a_short_copy_is_never_written_past_its_end() {
    let reducer = Reducer::new(U8, ReduceOp::Sum).unwrap();
    reducer.reduce_and_copy(&mut [0; 8], Some(&mut [0; 7]), &[Source::Destination], &[]);
}

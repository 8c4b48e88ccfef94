//! Checks every instruction set that this CPU has against a scalar reference, bit for bit.

mod conversions;
mod properties;
mod reference;
mod values;

use std::io::Write;

use ringlet_kernels::{DType, InstructionSet};

/// The elements that are nearest to `values`. A complex element takes two.
fn elements(dtype: DType, values: &[f64]) -> Vec<u8> {
    let part = dtype.component().unwrap_or(dtype);
    let code = |x| if part.is_float() { reference::encode(part, x) } else { x as i64 as u64 };
    values.iter().flat_map(|&x| code(x).to_le_bytes().into_iter().take(part.size())).collect()
}

#[test]
fn the_fastest_instruction_set_is_the_default() {
    let names: Vec<_> = InstructionSet::available().map(InstructionSet::name).collect();
    // Not `eprintln!`, whose output a passing test hides.
    writeln!(std::io::stderr(), "instruction sets under test: {}", names.join(", ")).unwrap();
    assert_eq!((&*names[0], &names[names.len() - 1]), ("baseline", &InstructionSet::best().name()));
}

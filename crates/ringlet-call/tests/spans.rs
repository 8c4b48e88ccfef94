//! Spans and overlap checks against a plain walk over every index, for arbitrary strides.
#![allow(unsafe_code)]

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringlet_call::{
    Buffer, Cache, Call, CallArgs, Concat, DType, Device, Fold, Geometry, Lazy, OpSpec, OpType,
    Operand, Owner, RankInfo, ReduceOp, Reducer, Span, Terms,
};

/// Room for any [`Shape`] around the middle.
const MEMORY: usize = 8192;

#[derive(Clone, Debug)]
struct Shape {
    size: usize,
    extents: Vec<usize>,
    /// In bytes: they may be negative, zero, or not a multiple of the size.
    strides: Vec<isize>,
}

impl Shape {
    /// Where each byte of the array lies, in index order.
    fn offsets(&self) -> Vec<usize> {
        let mut starts = vec![MEMORY as isize / 2];
        for (&extent, &stride) in self.extents.iter().zip(&self.strides) {
            let step = |start| (0..extent as isize).map(move |index| start + index * stride);
            starts = starts.into_iter().flat_map(step).collect();
        }
        starts.into_iter().flat_map(|start| start as usize..start as usize + self.size).collect()
    }

    fn call(&self, op_type: OpType, memory: &mut [u8; MEMORY]) -> ringlet_work::Result<Call> {
        let address = memory.as_mut_ptr().expose_provenance() + MEMORY / 2;
        let (shape, strides) = (&self.extents, &self.strides);
        let geometry = Geometry { address, shape, strides, unit: 1, lazy: Lazy::default() };
        let dtype = DType::Opaque { size: self.size as u32, tag: 0 };
        // SAFETY: every offset lies within `memory`, which each test keeps, untouched, for as
        // long as it uses the call.
        let buffer = unsafe { Buffer::new(geometry, dtype, Device::Cpu, true, Owner::new(())) };
        let spec =
            OpSpec { op_type, output: "array".into(), input: "".into(), peer: "peer".into() };
        let (output, input) = (Operand::Whole(buffer), Operand::InPlace);
        CallArgs { output, input, peer: Some(1), ..CallArgs::default() }
            .check(&spec, RankInfo { rank: 0, size: 2 })
    }
}

fn shapes() -> impl Strategy<Value = Shape> {
    let dims = prop::collection::vec((0..5usize, -12..13isize, any::<bool>()), 0..4);
    (prop::sample::select(vec![1, 2, 3, 4, 8, 16]), dims).prop_map(|(size, dims)| Shape {
        size,
        extents: dims.iter().map(|dim| dim.0).collect(),
        strides: dims
            .iter()
            .map(|&(_, step, whole)| step * if whole { size as isize } else { 1 })
            .collect(),
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_window_reads_its_bytes_in_index_order(
        shape in shapes(),
        from in 0..64usize,
        len in 0..400usize,
    ) {
        let mut memory = std::array::from_fn(|index| (index * 31 + index / 256) as u8);
        let offsets = shape.offsets().into_iter().skip(from).take(len);
        let expected: Vec<_> = offsets.map(|at| memory[at]).collect();
        let call = shape.call(OpType::Send, &mut memory).unwrap();
        let window = call.input().window(from, len);
        let mut packed = vec![0; window.len()];
        window.read(&mut packed);
        prop_assert_eq!(packed, expected);
    }

    #[test]
    fn an_output_is_refused_exactly_if_it_overlaps_and_else_only_its_bytes_change(
        shape in shapes(),
        step in 1..50usize,
    ) {
        let (offsets, mut memory) = (shape.offsets(), [0; MEMORY]);
        let overlaps = offsets.iter().collect::<HashSet<_>>().len() < offsets.len();
        let call = shape.call(OpType::Recv, &mut memory);
        prop_assert_eq!(call.is_err(), overlaps);
        if let Ok(mut call) = call {
            let values: Vec<_> = (0..offsets.len()).map(|index| (index % 255 + 1) as u8).collect();
            let mut output = call.output();
            values.chunks(step).for_each(|chunk| output.take(step).write(chunk));
            let mut expected = [0; MEMORY];
            offsets.into_iter().zip(values).for_each(|(at, value)| expected[at] = value);
            prop_assert_eq!(memory, expected);
        }
    }

    #[test]
    fn spans_that_overlap_are_copied_and_reduced_from_their_old_values(
        from in 0..300usize,
        to in 0..300usize,
        len in 0..600usize,
        in_two in any::<bool>(),
        reduces in any::<bool>(),
    ) {
        let mut memory: Vec<_> = (0..900).map(|index| (index * 31 + index / 256) as u8).collect();
        let mut expected = memory.clone();
        expected.copy_within(from..from + len, to);
        let whole = Span::of_mut(&mut memory);
        let halves = if in_two { len / 2 } else { len };
        let output = Concat::new(whole.window(to, len).cut([halves, len].into_iter()));
        let own = whole.window(from, len).read_only();
        if reduces {
            let terms = Terms { own, own_position: 1, others: &[&vec![0; len]], factors: &[] };
            let sum = Reducer::new(DType::U8, ReduceOp::Sum).unwrap();
            Fold::default().run(&sum, terms, Some(output.span()), None);
        } else {
            output.span().copy_from(Cache::Bypass, own);
        }
        drop(output);
        prop_assert_eq!(memory, expected);
    }
}

/// One byte, `len` times over.
fn expanded(len: usize, device: Device) -> Buffer {
    static BYTE: u8 = 0;
    let (address, lazy) = (std::ptr::from_ref(&BYTE).expose_provenance(), Lazy::default());
    let geometry = Geometry { address, shape: &[len], strides: &[0], unit: 1, lazy };
    // SAFETY: the byte is static and is only read. No engine sees the call.
    unsafe { Buffer::new(geometry, DType::U8, device, false, Owner::new(())) }
}

fn check(op_type: OpType, input: Operand) -> ringlet_work::Result<Call> {
    let spec = OpSpec { op_type, output: "".into(), input: "array".into(), peer: "".into() };
    CallArgs { input, peer: Some(0), ..CallArgs::default() }
        .check(&spec, RankInfo { rank: 0, size: 3 })
}

#[test]
#[should_panic = "the host cannot reach a GPU's memory"]
fn a_call_on_a_gpu_lends_no_span() {
    check(OpType::Send, Operand::Whole(expanded(1, Device::Cuda(0)))).unwrap().input();
}

#[test]
fn a_list_whose_length_would_wrap_is_refused() {
    let list = [0, 1, 2].map(|less| expanded(isize::MAX as usize - less, Device::Cpu));
    let refusal = check(OpType::Scatter, Operand::List(list.into())).err().unwrap();
    assert_eq!(refusal.to_string(), "scatter: `array` has more bytes than any memory holds");
}

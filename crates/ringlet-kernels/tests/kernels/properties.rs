//! Random reductions against the reference.

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringlet_kernels::{DType, InstructionSet, ReduceOp, Reducer, Source};

use crate::{elements, reference};

const GUARD: u8 = 0xa5;

#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    op: ReduceOp,
    sources: usize,
    count: usize,
    divisor: Option<f64>,
    /// Picks the values, the alignments, which sources are the destination, and whether to copy.
    seed: u64,
}

fn pairs() -> Vec<(DType, ReduceOp)> {
    let all = DType::NAMED.iter().flat_map(|&dtype| ReduceOp::ALL.map(|op| (dtype, op)));
    all.filter(|&(dtype, op)| op.accepts(dtype)).collect()
}

/// Bytes at a random alignment, between guard bytes.
struct Buffer {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl Buffer {
    fn new(rng: &mut Rng, content: &[u8]) -> Self {
        let start = rng.usize(1..=64);
        let storage = [&vec![GUARD; start], content, &[GUARD; 256]].concat();
        Self { storage, start, len: content.len() }
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.storage[self.start..][..self.len]
    }

    fn assert_holds(&mut self, expected: &[u8], context: &dyn std::fmt::Debug) {
        let wrong = self.bytes().iter().zip(expected).enumerate().find(|(_, (a, b))| a != b);
        assert_eq!(wrong, None, "(byte, (found, expected)) in {context:?}");
        self.bytes().fill(GUARD);
        assert!(self.storage.iter().all(|&byte| byte == GUARD), "stray write in {context:?}");
    }
}

/// Values near 1 show rounding and order. `odd` in 256 are special values or random bits, which
/// would swamp the others if they were always common.
fn random_source(rng: &mut Rng, dtype: DType, count: usize, odd: u32) -> Vec<u8> {
    const SPECIAL: [f64; 9] = [0.0, 0.0, 1.0, f64::INFINITY, f64::NAN, 448.0, 65504.0, 3e38, 1e-40];
    let part = dtype.component().unwrap_or(dtype);
    let mut bytes = Vec::new();
    for _ in 0..count * dtype.size() / part.size() {
        let sign = if rng.bool() { 1.0 } else { -1.0 };
        let code = match (rng.u32(..256) < odd, part.is_float(), rng.bool()) {
            (false, true, _) => reference::encode(part, sign * (0.5 + rng.f64())),
            (true, true, true) => reference::encode(part, sign * SPECIAL[rng.usize(..9)]),
            (true, true, false) => rng.u64(..),
            (false, false, _) => rng.u64(..) | 1,
            (true, false, true) => 0,
            (true, false, false) => (1u64 << (8 * part.size() - 1)).wrapping_sub(rng.u64(..2)),
        };
        bytes.extend(&code.to_le_bytes()[..part.size()]);
    }
    bytes
}

fn check(case: Case) {
    let Case { dtype, op, count, .. } = case;
    let rng = &mut Rng::with_seed(case.seed);
    let odd = [0, 1, 16, 256][rng.usize(..4)];
    let before = random_source(rng, dtype, count, odd);
    let mut buffers = Vec::new();
    for _ in 0..case.sources {
        let content = random_source(rng, dtype, count, odd);
        buffers.push((rng.usize(..=case.sources) > 0).then(|| Buffer::new(rng, &content)));
    }
    let inputs: Vec<_> = buffers.iter_mut().map(|b| b.as_mut().map(|b| &*b.bytes())).collect();
    let sources: Vec<_> =
        inputs.iter().map(|i| i.map_or(Source::Destination, Source::Bytes)).collect();
    let contents: Vec<_> = inputs.iter().map(|input| input.unwrap_or(&before)).collect();
    let factors: Vec<_> = sources.iter().map(|_| 4.0 * rng.f64() - 2.0).collect();
    let divisor = case.divisor.unwrap_or(case.sources as f64);
    let expected = reference::reduce(dtype, op, &contents, &factors, divisor);

    let reducer = Reducer::new(dtype, op).expect("the op accepts the type");
    let reducer = case.divisor.map_or(reducer, |divisor| reducer.with_divisor(divisor));
    for instructions in InstructionSet::available() {
        let reducer = reducer.with_instruction_set(instructions);
        let mut dst = Buffer::new(rng, &before);
        if rng.bool() {
            let (mut sources, position) = (sources.clone(), rng.usize(..2 * sources.len()));
            let mut copy =
                Buffer::new(rng, contents.get(position).unwrap_or(&&*vec![GUARD; before.len()]));
            sources.get_mut(position).into_iter().for_each(|source| *source = Source::Copy);
            reducer.reduce_and_copy(dst.bytes(), Some(copy.bytes()), &sources, &factors);
            copy.assert_holds(&expected, &("copy", instructions, case));
        } else {
            reducer.reduce(dst.bytes(), &sources, &factors);
        }
        dst.assert_holds(&expected, &(instructions, case));
    }
}

fn cases() -> impl Strategy<Value = Case> {
    let shape = prop_oneof![
        30 => (1..=4usize, 0..=300usize),
        20 => (5..=26usize, 0..=150usize),
        1 => (1..=18usize, 4_000..=9_000usize),
        1 => (200..=2_000usize, 0..=70usize),
    ];
    let divisors = vec![0.0, 1.0, 2.0, 3.0, 2.5, -4.0, 300.0, 1024.0, 2f64.powi(127), 1e-40, 1e12];
    let divisor = prop::option::of(prop::sample::select(divisors));
    (prop::sample::select(pairs()), shape, divisor, any::<u64>()).prop_map(
        |((dtype, op), (sources, count), divisor, seed)| Case {
            dtype,
            op,
            sources,
            count,
            divisor,
            seed,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn random_reductions_match_the_reference(case in cases()) {
        check(case);
    }
}

#[test]
fn every_type_and_op_matches_the_reference_on_every_route() {
    let mut rng = Rng::with_seed(2);
    for (dtype, op) in pairs() {
        let past_a_tile = (16 << 10) / dtype.accumulator().size() + 77;
        let short = [1, 2, 8, 9, 17].map(|p| [0, 1, 8, 9, 64, 67, 127].map(|count| (p, count)));
        for (sources, count) in short.into_iter().flatten().chain([(9, past_a_tile)]) {
            check(Case { dtype, op, sources, count, divisor: None, seed: rng.u64(..) });
        }
    }
}

#[test]
fn every_pair_of_bytes_matches_the_reference() {
    let (left, right): (Vec<u8>, Vec<u8>) =
        (0..=u16::MAX).map(|x| x.to_le_bytes().into()).collect();
    for (dtype, op) in pairs().into_iter().filter(|(dtype, _)| dtype.size() == 1) {
        let factors = [0.3, -1.5];
        let expected = reference::reduce(dtype, op, &[&left, &right], &factors, 2.0);
        for instructions in InstructionSet::available() {
            let reducer = Reducer::new(dtype, op).unwrap().with_instruction_set(instructions);
            let mut dst = left.clone();
            reducer.reduce(&mut dst, &[Source::Destination, Source::Bytes(&right)], &factors);
            assert!(dst == expected, "{op} on {dtype} with {instructions:?}");
        }
    }
}

#[test]
fn sixteen_bit_sums_round_every_tie_as_the_reference_does() {
    let codes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for (dtype, half_a_place) in [(DType::BF16, 2f64.powi(-8)), (DType::F16, 2f64.powi(-11))] {
        for scale in [0.99, 1.0, 1.01] {
            let nudge = |code: u64| reference::decode(dtype, code).abs().log2().floor().exp2();
            let nudges: Vec<_> =
                (0..1 << 16).map(|code| nudge(code) * half_a_place * scale).collect();
            let nudges = elements(dtype, &nudges);
            let expected = reference::reduce(dtype, ReduceOp::Sum, &[&codes, &nudges], &[], 1.0);
            for instructions in InstructionSet::available() {
                let reducer =
                    Reducer::new(dtype, ReduceOp::Sum).unwrap().with_instruction_set(instructions);
                let mut dst = codes.clone();
                reducer.reduce(&mut dst, &[Source::Destination, Source::Bytes(&nudges)], &[]);
                assert!(dst == expected, "{dtype} with {instructions:?}");
            }
        }
    }
}

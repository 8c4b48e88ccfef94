//! Reductions in cache, on each instruction set and on the scalar reference.
//!
//! Throughput counts the bytes of all sources. Every answer is checked before it is timed.

#[path = "../tests/kernels/reference.rs"]
mod reference;

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringlet_kernels::{DType, InstructionSet, ReduceOp, Reducer, Source};

fn random_source(rng: &mut fastrand::Rng, dtype: DType, len: usize) -> Vec<u8> {
    let codes = std::iter::repeat_with(|| reference::encode(dtype, 2.0 * rng.f64() - 1.0));
    codes.flat_map(|code| code.to_le_bytes().into_iter().take(dtype.size())).take(len).collect()
}

fn compare(criterion: &mut Criterion, dtype: DType, op: ReduceOp, count: usize, len: usize) {
    let rng = &mut fastrand::Rng::with_seed(1);
    let inputs: Vec<_> = (0..count).map(|_| random_source(rng, dtype, len)).collect();
    let slices: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
    let sources: Vec<_> = slices.iter().copied().map(Source::Bytes).collect();
    let scalar = || reference::reduce(dtype, op, black_box(&slices), &[], count as f64);

    let mut group = criterion.benchmark_group(format!("{dtype} {op}, {count} x {len} B"));
    group.throughput(Throughput::Bytes((count * len) as u64));
    group.bench_function("reference", |bencher| bencher.iter(scalar));
    for instructions in InstructionSet::available() {
        let reducer = Reducer::new(dtype, op).expect("floats take SUM and AVG");
        let reducer = reducer.with_instruction_set(instructions);
        group.bench_function(instructions.name(), |bencher| {
            let mut dst = vec![0; len];
            reducer.reduce(&mut dst, &sources, &[]);
            assert!(dst == scalar(), "wrong answer");
            bencher.iter(|| black_box(&reducer).reduce(&mut dst, black_box(&sources), &[]));
        });
    }
}

fn reductions(criterion: &mut Criterion) {
    for dtype in [DType::F32, DType::BF16, DType::F16, DType::F8E4M3] {
        for (count, len) in [(2, 8), (2, 64 << 10), (8, 64 << 10), (64, 16 << 10)] {
            compare(criterion, dtype, ReduceOp::Sum, count, len);
        }
        compare(criterion, dtype, ReduceOp::Avg, 3, 64 << 10);
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(10)
        .nresamples(2_000)
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(400));
    targets = reductions
}
criterion_main!(benches);

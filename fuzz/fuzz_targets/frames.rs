//! Runs a collective against peers that send arbitrary bytes. It may fail or wait, but it must not
//! panic, spin, or take more memory than its tuning allows.
#![no_main]

use std::cell::Cell;

use libfuzzer_sys::fuzz_target;
use ringlet_call::{CollectiveArgs, DType, OpType, RankInfo, ReduceOp, Reducer, Span, SpanMut};
use ringlet_net::frame::Header;
use ringlet_net::{Endpoint, Step, Transport, Tuning};

/// Whichever peer is read from says the next bytes, at most `longest` at a time.
struct Babble<'a> {
    rest: Cell<&'a [u8]>,
    longest: usize,
}

impl Transport for Babble<'_> {
    fn send(&self, _: usize, head: &[u8], body: Span<'_>) -> usize {
        head.len() + body.len()
    }

    fn receive(&self, _: usize, into: SpanMut<'_>) -> usize {
        let rest = self.rest.get();
        let (said, rest) = rest.split_at(into.len().min(self.longest).min(rest.len()));
        into.window(0, said.len()).write(said);
        self.rest.set(rest);
        said.len()
    }
}

fuzz_target!(|data: &[u8]| {
    let Some((choices, said)) = data.split_first_chunk::<8>() else { return };
    let [op_type, size, rank, root, count, dtype, op, longest] = choices.map(usize::from);
    if let Some(bytes) = said.first_chunk()
        && let Ok(header) = Header::decode(bytes, count)
    {
        assert!(header.len as usize <= count && header.encode() == *bytes);
    }

    let (op_type, size) = (OpType::ALL[op_type % OpType::ALL.len()], 2 + size % 8);
    let dtype = DType::NAMED[dtype % DType::NAMED.len()];
    let part = count % 40 * dtype.size();
    let (input, mut output) = (vec![0; size * part], vec![0; size * part]);
    let parts = |for_each: bool| std::iter::repeat_n(part, if for_each { size } else { 1 });
    let scatters = matches!(op_type, OpType::ReduceScatter | OpType::Scatter | OpType::AllToAll);
    let gathers = matches!(op_type, OpType::AllGather | OpType::Gather | OpType::AllToAll);
    let inputs = Span::of(&input).cut(parts(scatters));
    let outputs = SpanMut::of_mut(&mut output).cut(parts(gathers));
    let reducer = Reducer::new(dtype, ReduceOp::ALL[op % ReduceOp::ALL.len()]).ok();
    let collective = CollectiveArgs {
        reducer,
        root: root % size,
        ..CollectiveArgs::internal(op_type, &inputs, &outputs)
    };

    let tuning = Tuning::with_segment(64);
    let (host, transport) =
        (Endpoint::new(tuning), Babble { rest: Cell::new(said), longest: longest + 1 });
    let mut task = host.start(&transport, RankInfo { rank: rank % size, size }, &collective);
    while let Step::Again = task.step() {}
    drop(task);
    assert!(host.buffered() <= 4 * tuning.window());
});

//! Runs a collective against peers that send arbitrary bytes. It may fail or wait, but it must not
//! panic, spin, or take more memory than its tuning allows.
#![no_main]

use std::cell::Cell;
use std::io::{IoSlice, Read};

use libfuzzer_sys::fuzz_target;
use ringlet_call::{DType, CollectiveArgs, OpType, ReduceOp, Reducer, RankInfo, Span, Spans};
use ringlet_net::frame::Header;
use ringlet_net::{Shm, Transport, Step, Tuning};
use ringlet_work::Result;

/// Whichever peer is read from says the next bytes, at most `longest` at a time.
struct Babble<'a> {
    rest: Cell<&'a [u8]>,
    longest: usize,
}

impl Transport for Babble<'_> {
    fn send(&self, _: usize, bytes: &[IoSlice<'_>]) -> Result<usize> {
        Ok(bytes.iter().map(|part| part.len()).sum())
    }

    fn receive(&self, _: usize, into: &mut [u8]) -> Result<usize> {
        let mut rest = self.rest.get();
        let len = into.len().min(self.longest);
        let read = rest.read(&mut into[..len]).unwrap();
        self.rest.set(rest);
        Ok(read)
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
    let mut memory = vec![0; 2 * size * part];
    let mut memory = Span::of(&mut memory);
    let mut side = |for_each: bool| -> Spans<'_> {
        (0..if for_each { size } else { 1 }).map(|_| memory.take(part)).collect()
    };
    let inputs = side(matches!(op_type, OpType::ReduceScatter | OpType::Scatter | OpType::AllToAll));
    let outputs = side(matches!(op_type, OpType::AllGather | OpType::Gather | OpType::AllToAll));
    let reducer = Reducer::new(dtype, ReduceOp::ALL[op % ReduceOp::ALL.len()]).ok();
    let collective =
        CollectiveArgs { reducer, root: root % size, ..CollectiveArgs::internal(op_type, &inputs, &outputs) };

    let tuning = Tuning::with_segment(64);
    let (host, transport) = (Shm::new(tuning), Babble { rest: Cell::new(said), longest: longest + 1 });
    let mut task = host.start(&transport, RankInfo { rank: rank % size, size }, &collective);
    while let Ok(Step::Again) = task.step() {}
    drop(task);
    assert!(host.buffered() <= 4 * tuning.window());
});

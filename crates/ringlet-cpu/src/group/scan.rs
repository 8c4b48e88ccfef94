//! Inclusive and exclusive scan of S bytes over P ranks, on any transport.
//!
//! Small: an all_gather, after which each rank folds the inputs up to its own.
//!   Cost: one collective; a rank receives (P - 1)S.
//! Large: the message is cut into segments of P slices. An all_to_all gives rank r slice r of every
//!   input, it turns those into their P prefixes, and a second all_to_all returns them.
//!   Cost: a rank sends and receives 2S(P - 1)/P whatever P is, through one segment of scratch memory.
//! Safe: both fold in rank order in the accumulator type and round each prefix once, so the bits
//!   depend on neither the size nor the transport. The first collective carries the fingerprint,
//!   which covers S. In place, a segment is overwritten only after all of it has been sent.

use std::iter::repeat_n;

use ringlet_call::{CollectiveArgs, Collectives, Exit, Fingerprint, OpType, RankInfo, Span, Spans};
use ringlet_kernels::{Reducer, Source, identity, narrow, widen};
use ringlet_work::{Error, Monitor};

/// The most that a rank gathers, in bytes from all ranks.
const SMALL: usize = 64 << 10;
/// A segment stays in a core's cache between its two all_to_alls.
const SEGMENT: usize = 512 << 10;
/// Slices are multiples of this, which every reducible element's size divides.
const GRAIN: usize = 4 << 10;

pub(super) fn run(
    collectives: &mut dyn Collectives,
    call: &CollectiveArgs<'_>,
    RankInfo { rank, size }: RankInfo,
    monitor: &mut dyn Monitor,
) -> Result<(), Exit> {
    let (input, output) = (call.input(), call.output());
    let mut prefixes = Prefixes::new(call).ok_or_else(Error::bug)?;
    let mut fingerprint = call.fingerprint;
    let mut step = |op_type, inputs: &[Span<'_>], outputs: &Spans<'_, true>| {
        let fingerprint = std::mem::replace(&mut fingerprint, Fingerprint::INTERNAL);
        let step = CollectiveArgs::internal(op_type, inputs, outputs);
        collectives.run(&CollectiveArgs { fingerprint, ..step }, monitor)
    };
    let len = input.len();
    if len <= SMALL / size {
        let mut all = vec![0; len * size];
        step(OpType::AllGather, &[input], &Span::of_mut(&mut all).cut(repeat_n(len, size)))?;
        prefixes.replace(&mut all[..len * (rank + 1)], len);
        output.write(&all[len * rank..][..len]);
        return Ok(());
    }
    let width = len.min(SEGMENT).div_ceil(size).next_multiple_of(GRAIN);
    let mut scratch = vec![0; width * size];
    for offset in (0..len).step_by(width * size) {
        let inputs = input.window(offset, usize::MAX).cut(repeat_n(width, size));
        let outputs = output.window(offset, usize::MAX).cut(repeat_n(width, size));
        let own = inputs[rank].len();
        let slices = &mut scratch[..own * size];
        step(OpType::AllToAll, &inputs, &Span::of_mut(slices).cut(repeat_n(own, size)))?;
        prefixes.replace(slices, own);
        step(OpType::AllToAll, &Span::of(slices).cut(repeat_n(own, size)), &outputs)?;
    }
    Ok(())
}

struct Prefixes {
    reducer: Reducer,
    /// For an exclusive scan: what rank 0 gets in each element.
    identity: Option<Vec<u8>>,
    /// The fold so far and its next term, in the accumulator type.
    total: Vec<u8>,
    term: Vec<u8>,
}

impl Prefixes {
    fn new(call: &CollectiveArgs<'_>) -> Option<Self> {
        let reducer = call.reducer?;
        let identity = match call.op_type {
            OpType::ExclusiveScan => Some(identity(reducer.dtype(), reducer.op())?),
            _ => None,
        };
        Some(Self { reducer, identity, total: Vec::new(), term: Vec::new() })
    }

    /// Replaces each rank's row of `len` bytes by that rank's result.
    fn replace(&mut self, rows: &mut [u8], len: usize) {
        let Self { reducer, identity, total, term } = self;
        let (dtype, wide) = (reducer.dtype(), reducer.widened());
        total.resize(len / dtype.size() * wide.dtype().size(), 0);
        term.resize(total.len(), 0);
        for (rank, row) in rows.chunks_mut(len.max(1)).enumerate() {
            widen(dtype, row, term);
            match identity {
                Some(identity) if rank == 0 => {
                    row.copy_from_slice(&identity.repeat(len / dtype.size()));
                }
                Some(_) => narrow(dtype, total, row),
                None => {}
            }
            let sources = [Source::Destination, Source::Bytes(term)];
            wide.reduce(total, &sources[usize::from(rank == 0)..], &[]);
            if identity.is_none() {
                narrow(dtype, total, row);
            }
        }
    }
}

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
use ringlet_kernels::{Cache, Reducer, Source, identity, narrow, widen};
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
        output.copy_from(Cache::Keep, prefixes.of(&mut all[..len * (rank + 1)], rank + 1)[rank]);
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
        step(OpType::AllToAll, &prefixes.of(slices, size), &outputs)?;
    }
    Ok(())
}

struct Prefixes {
    reducer: Reducer,
    /// For an exclusive scan: what rank 0 gets in each element.
    identity: Option<Vec<u8>>,
    /// The rows in the accumulator type, if that is not their own.
    wide: Vec<u8>,
}

impl Prefixes {
    fn new(call: &CollectiveArgs<'_>) -> Option<Self> {
        let reducer = call.reducer?;
        let identity = match call.op_type {
            OpType::ExclusiveScan => Some(identity(reducer.dtype(), reducer.op())?),
            _ => None,
        };
        Some(Self { reducer, identity, wide: Vec::new() })
    }

    /// `rows` has as many bytes from each of the first `ranks` ranks. Returns each one's result.
    fn of<'a>(&mut self, rows: &'a mut [u8], ranks: usize) -> Spans<'a> {
        let (dtype, len) = (self.reducer.dtype(), rows.len() / ranks);
        // Nobody needs the last rank's row in an exclusive scan, so it takes rank 0's result.
        let is_exclusive = usize::from(self.identity.is_some());
        let (terms, spare) = rows.split_at_mut(len * (ranks - is_exclusive));
        if let Some(identity) = self.identity.as_ref().filter(|_| len > 0) {
            spare.copy_from_slice(&identity.repeat(len / dtype.size()));
        }
        let growth = dtype.accumulator().size() / dtype.size();
        if growth == 1 {
            accumulate(self.reducer, terms, len);
        } else {
            self.wide.resize(terms.len() * growth, 0);
            widen(dtype, terms, &mut self.wide);
            accumulate(self.reducer.widened(), &mut self.wide, len * growth);
            narrow(dtype, &self.wide, terms);
        }
        let mut results = Span::of(rows).cut(repeat_n(len, ranks));
        results.rotate_right(is_exclusive);
        results
    }
}

/// Replaces each row of `len` bytes by the fold of the rows up to it.
fn accumulate(reducer: Reducer, rows: &mut [u8], len: usize) {
    let mut rows = rows.chunks_mut(len.max(1));
    let Some(mut total) = rows.next() else { return };
    for row in rows {
        reducer.reduce(row, &[Source::Bytes(total), Source::Destination], &[]);
        total = row;
    }
}

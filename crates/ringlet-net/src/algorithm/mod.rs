//! Picks the algorithm for a collective.
//!
//! One that fits in the frames of the first step (`agreement`) is over with it. Any other starts
//! once the fingerprints agree, and each of these modules gives its own cost:
//!
//! | Collective | Algorithm |
//! |---|---|
//! | all_reduce, reduce_scatter, all_gather | `ring`, or pairs for short parts among few hosts |
//! | broadcast, reduce | `tree` |
//! | reductions of narrow floats, and PREMUL_SUM | `pairwise_reduce` |
//! | gather, scatter, all_to_all | `pairwise` |
//!
//! In these files P is the number of hosts and S the size of the message in bytes. A choice
//! depends only on the tuning, on P and on what the fingerprint covers, so hosts that agree on that
//! make the same one. Every byte that a collective sends is read by that same collective: a host
//! that finishes and closes its sockets leaves none unread, so it resets nothing still in flight.

mod agreement;
mod butterfly;
mod pairwise;
mod pairwise_reduce;
mod ring;
mod small_copy;
mod small_reduce;
mod tree;

use std::iter::repeat_n;
use std::ops::Range;

use ringlet_call::{
    Cache, CollectiveArgs, Concat, Exit, OpType, RankInfo, ReduceOp, Reducer, Span, SpanMut, Spans,
    total_len,
};
use ringlet_work::Error;
use smallvec::smallvec;

use self::agreement::{Agreement, NoPayload};
use self::pairwise_reduce::Delivery;
use self::small_copy::{Direct, Gathered};
use crate::scratch::Scratch;
use crate::wire::Wire;
use crate::{Task, Transport, Tuning};

/// One end of the network: its tuning, and the buffers that it keeps between collectives.
pub struct Endpoint {
    tuning: Tuning,
    scratch: Scratch,
}

impl Endpoint {
    /// It holds no buffer yet.
    pub fn new(tuning: Tuning) -> Self {
        Self { tuning, scratch: Scratch::default() }
    }

    /// The bytes of buffer that it keeps.
    pub fn buffered(&self) -> usize {
        self.scratch.size()
    }

    /// Begins `collective`, on the terms of [`ringlet_call::Collectives::run`].
    pub fn start<'a>(
        &'a self,
        transport: &'a dyn Transport,
        rank_info: RankInfo,
        collective: &'a CollectiveArgs<'_>,
    ) -> Task<'a> {
        let wire = self.wire(transport, rank_info);
        Task::new(async move { run(&wire, collective).await })
    }

    /// Begins to send `sends[peer]` to each peer and to fill `receives[peer]` from it, with no
    /// first step: the hosts have agreed on the lengths already.
    pub fn start_swap<'a>(
        &'a self,
        transport: &'a dyn Transport,
        rank_info: RankInfo,
        sends: &'a [Span<'_>],
        receives: &'a [SpanMut<'_>],
    ) -> Task<'a> {
        let wire = self.wire(transport, rank_info);
        Task::new(async move {
            pairwise::swap(&wire, sends, receives).await;
            Ok(())
        })
    }

    fn wire<'a>(&'a self, transport: &'a dyn Transport, rank_info: RankInfo) -> Wire<'a> {
        let RankInfo { rank: me, size: hosts } = rank_info;
        Wire { transport, scratch: &self.scratch, tuning: self.tuning, me, hosts }
    }
}

async fn run(wire: &Wire<'_>, call: &CollectiveArgs<'_>) -> Result<(), Exit> {
    let agreement = Agreement { wire, call };
    match (call.op_type, call.reducer) {
        (OpType::Barrier, _) => agreement.reach(&mut NoPayload).await,
        (OpType::Broadcast, _) => broadcast(agreement).await,
        (OpType::AllGather, _) => all_gather(agreement).await,
        (op_type, _) if op_type.is_pairwise() => {
            let (sends, receives) = call.by_peer(RankInfo { rank: wire.me, size: wire.hosts });
            let mut parts = Direct { sends, receives, limit: agreement.payload_limit() };
            agreement.reach(&mut parts).await?;
            pairwise::swap(wire, &parts.sends, &parts.receives).await;
            Ok(())
        }
        (op_type, Some(reducer)) if op_type.reduces() => reduce(agreement, reducer).await,
        (op_type, _) => Err(Error::System(format!("{op_type} is not a collective")).into()),
    }
}

async fn broadcast(agreement @ Agreement { wire, call }: Agreement<'_>) -> Result<(), Exit> {
    let (output, root) = (call.output(), call.root);
    let data = if wire.me == root { call.input() } else { output.read_only() };
    if data.len() <= agreement.payload_limit() {
        let share = |block: Range<usize>| (0, if block.contains(&root) { data.len() } else { 0 });
        return agreement.reach(&mut Gathered { data, output, share }).await;
    }
    agreement.then(tree::broadcast(wire, data, output, root)).await
}

async fn all_gather(agreement @ Agreement { wire, call }: Agreement<'_>) -> Result<(), Exit> {
    let (input, parts) = (call.input(), call.outputs);
    if agreement.carries_blocks_of(parts) {
        parts[wire.me].copy_from(Cache::Keep, input);
        let whole = Concat::new(parts.iter().copied());
        let (data, output) = (whole.span().read_only(), whole.span());
        let share = |of: Range<usize>| (total_len(&parts[..of.start]), total_len(&parts[of]));
        return agreement.reach(&mut Gathered { data, output, share }).await;
    }
    if prefers_ring(wire, longest(parts)) {
        return agreement.then(ring::all_gather(wire, input, parts)).await;
    }
    let sends: Spans<'_> = smallvec![input; wire.hosts];
    agreement.then(pairwise::swap(wire, &sends, parts)).await
}

async fn reduce(agreement: Agreement<'_>, reducer: Reducer) -> Result<(), Exit> {
    let Agreement { wire, call } = agreement;
    let reduction = Reduction::new(reducer, wire.hosts);
    let (input, output) = (call.input(), call.output());
    if small_reduce::fits(agreement, &reduction) {
        return small_reduce::run(agreement, reduction).await;
    }
    let chunk = input.len().div_ceil(wire.hosts).next_multiple_of(reduction.whole.dtype().size());
    let chunks = || repeat_n(chunk, wire.hosts);
    let (inputs, outputs) = match call.op_type {
        OpType::ReduceScatter => (call.inputs.into(), Spans::new()),
        _ => (input.cut(chunks()), output.cut(chunks())),
    };
    let by_ring = reduction.can_chain() && prefers_ring(wire, longest(&inputs));
    let delivery = match call.op_type {
        OpType::Reduce if reduction.can_chain() && wire.hosts > 1 => {
            return agreement.then(tree::reduce(wire, input, output, call.root, &reduction)).await;
        }
        OpType::AllReduce | OpType::ReduceScatter if by_ring => {
            let own = outputs.get(wire.me).copied().unwrap_or(output);
            return agreement.then(ring::reduce(wire, &inputs, own, &outputs, &reduction)).await;
        }
        OpType::Reduce => Delivery::Root(call.root, &outputs),
        OpType::AllReduce => Delivery::All(&outputs),
        _ => Delivery::Owner(output),
    };
    agreement
        .then(pairwise_reduce::run(wire, &inputs, delivery, reduction.whole, call.factor))
        .await
}

/// A ring needs two connections, but P-1 rounds where pairs need one. Pairs win while the first
/// step has connected them all anyway and the parts are too short to keep a ring's links busy.
fn prefers_ring(wire: &Wire<'_>, longest: usize) -> bool {
    wire.hosts > wire.tuning.radix || (wire.hosts > 1 && longest >= wire.tuning.segment)
}

fn longest<const MUT: bool>(parts: &[Span<'_, MUT>]) -> usize {
    parts.iter().map(|part| part.len()).max().unwrap_or(0)
}

/// A reduction, taken apart for algorithms that pass partial results on.
#[derive(Clone, Copy)]
struct Reduction {
    /// Reduces all the hosts' own elements in one go.
    whole: Reducer,
    /// Combines partial results, in the accumulator type.
    partial: Reducer,
    /// Combines the last partial results, in the accumulator type: AVG divides here.
    last: Reducer,
}

impl Reduction {
    fn new(whole: Reducer, hosts: usize) -> Self {
        let whole = whole.with_divisor(whole.divisor().unwrap_or(hosts as f64));
        let partial = whole.widened().partial();
        let last = if whole.op() == ReduceOp::Avg { whole.widened() } else { partial };
        Self { whole, partial, last }
    }

    fn is_narrow(&self) -> bool {
        self.whole.dtype() != self.partial.dtype()
    }

    /// Whether a host's elements are partial results as they stand, with no widening or factor.
    fn can_chain(&self) -> bool {
        !self.is_narrow() && self.whole.op() != ReduceOp::PremulSum
    }

    /// The size of `len` bytes of elements in the accumulator type.
    fn widened(&self, len: usize) -> usize {
        len / self.whole.dtype().size() * self.partial.dtype().size()
    }
}

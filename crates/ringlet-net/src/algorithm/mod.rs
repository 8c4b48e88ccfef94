//! Picks the algorithm for a collective. `docs/algorithms.md` has the whole table.
//!
//! In these files P is the number of hosts and S the size of the message in bytes. A choice
//! depends only on the tuning, on P and on what the fingerprint signs, so hosts that agree on the fingerprint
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

use ringlet_call::{
    CollectiveArgs, Concat, Fingerprint, OpType, RankInfo, ReduceOp, Reducer, Span, Spans,
};
use ringlet_work::{Error, Result};
use smallvec::smallvec;

use self::agreement::{Agreement, NoPayload};
use self::pairwise_reduce::Delivery;
use self::small_copy::{AllGather, Broadcast, Direct};
use crate::scratch::Scratch;
use crate::wire::Wire;
use crate::{Task, Transport, Tuning};

/// One end of the network: its tuning, and the buffers that it keeps between collectives.
pub struct Endpoint {
    tuning: Tuning,
    scratch: Scratch,
}

impl Endpoint {
    /// A host that holds no buffer yet.
    pub fn new(tuning: Tuning) -> Self {
        Self { tuning, scratch: Scratch::default() }
    }

    /// The bytes of buffer that the host keeps.
    pub fn buffered(&self) -> usize {
        self.scratch.size()
    }

    /// Begins `collective`, on the terms of [`ringlet_call::Collectives::run`].
    pub fn start<'a>(
        &'a self,
        transport: &'a dyn Transport,
        rank_info: RankInfo,
        collective: &'a CollectiveArgs<'_>,
    ) -> Task<'a, Fingerprint> {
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
        receives: &'a [Span<'_>],
    ) -> Task<'a, ()> {
        let wire = self.wire(transport, rank_info);
        Task::new(async move { pairwise::swap(&wire, sends, receives).await })
    }

    fn wire<'a>(&'a self, transport: &'a dyn Transport, rank_info: RankInfo) -> Wire<'a> {
        Wire {
            transport,
            scratch: &self.scratch,
            tuning: self.tuning,
            me: rank_info.rank,
            hosts: rank_info.size,
        }
    }
}

async fn run(wire: &Wire<'_>, collective: &CollectiveArgs<'_>) -> Result<Fingerprint> {
    let first = Agreement::new(wire, collective.fingerprint, collective.root);
    match (collective.op_type, collective.reducer) {
        (OpType::Barrier, _) => first.reach(&mut NoPayload).await,
        (OpType::Broadcast, _) => broadcast(wire, first, collective).await,
        (OpType::AllGather, _) => all_gather(wire, first, collective).await,
        (op_type, _) if op_type.is_pairwise() => pairwise_parts(wire, first, collective).await,
        (op_type, Some(reducer)) if op_type.reduces() => {
            reduce(wire, first, collective, Reduction::new(reducer, wire.hosts)).await
        }
        (op_type, _) => Err(Error::System(format!("{op_type} is not an exchange between hosts"))),
    }
}

async fn broadcast(
    wire: &Wire<'_>,
    first: Agreement<'_>,
    call: &CollectiveArgs<'_>,
) -> Result<Fingerprint> {
    let data = if wire.me == call.root { call.input() } else { call.output() };
    if data.len() <= first.payload_limit() {
        return first.reach(&mut Broadcast { data, root: call.root }).await;
    }
    first.then(tree::broadcast(wire, data, call.root)).await
}

async fn all_gather(
    wire: &Wire<'_>,
    first: Agreement<'_>,
    call: &CollectiveArgs<'_>,
) -> Result<Fingerprint> {
    let (input, parts) = (call.input(), call.outputs);
    if first.carries_blocks_of(parts) {
        parts[wire.me].copy_from(input);
        return first.reach(&mut AllGather::new(parts)).await;
    }
    if prefers_ring(wire, parts) {
        return first.then(ring::all_gather(wire, input, parts)).await;
    }
    let sends: Spans<'_> = smallvec![input; wire.hosts];
    first.then(pairwise::swap(wire, &sends, parts)).await
}

/// Gather, scatter and all_to_all, where each part has one sender and one receiver.
async fn pairwise_parts(
    wire: &Wire<'_>,
    first: Agreement<'_>,
    call: &CollectiveArgs<'_>,
) -> Result<Fingerprint> {
    let (sends, receives) = call.by_peer(RankInfo { rank: wire.me, size: wire.hosts });
    let mut parts = Direct { sends, receives, limit: first.payload_limit() };
    let fingerprint = first.reach(&mut parts).await?;
    if fingerprint.is_agreed() {
        pairwise::swap(wire, &parts.sends, &parts.receives).await?;
    }
    Ok(fingerprint)
}

async fn reduce(
    wire: &Wire<'_>,
    first: Agreement<'_>,
    call: &CollectiveArgs<'_>,
    math: Reduction,
) -> Result<Fingerprint> {
    let (input, output) = (call.input(), call.output());
    if small_reduce::fits(&first, call, &math) {
        let whole = Concat::new(call.inputs.iter().copied());
        return small_reduce::run(wire, first, call, whole.span(), math).await;
    }
    let cut = |whole| math.cut(whole, wire.hosts);
    let (inputs, outputs) = match call.op_type {
        OpType::ReduceScatter => (call.inputs.into(), Spans::new()),
        _ => (cut(input), cut(output)),
    };
    let by_ring = math.can_chain() && prefers_ring(wire, &inputs);
    let delivery = match call.op_type {
        OpType::Reduce if math.can_chain() && wire.hosts > 1 => {
            return first.then(tree::reduce(wire, input, output, call.root, &math)).await;
        }
        OpType::AllReduce if by_ring => {
            return first.then(ring::all_reduce(wire, &inputs, &outputs, &math)).await;
        }
        OpType::ReduceScatter if by_ring => {
            return first.then(ring::reduce_scatter(wire, &inputs, output, &math)).await;
        }
        OpType::Reduce => Delivery::Root(call.root, &outputs),
        OpType::AllReduce => Delivery::All(&outputs),
        _ => Delivery::Owner(output),
    };
    first.then(pairwise_reduce::run(wire, &inputs, delivery, math.whole, call.factor)).await
}

/// A ring needs two connections, but P-1 rounds where pairs need one. Pairs win while the first
/// step has connected them all anyway and the parts are too short to keep a ring's links busy.
fn prefers_ring(wire: &Wire<'_>, parts: &[Span<'_>]) -> bool {
    wire.hosts > wire.tuning.radix || (wire.hosts > 1 && longest(parts) >= wire.tuning.segment)
}

fn longest(parts: &[Span<'_>]) -> usize {
    parts.iter().map(Span::len).max().unwrap_or(0)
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

    /// `whole` as `count` chunks of whole elements. The last ones may be short, or empty.
    fn cut<'a>(&self, whole: Span<'a>, count: usize) -> Spans<'a> {
        let chunk = whole.len().div_ceil(count).next_multiple_of(self.whole.dtype().size());
        (0..count).map(|index| whole.window(index * chunk, chunk)).collect()
    }
}

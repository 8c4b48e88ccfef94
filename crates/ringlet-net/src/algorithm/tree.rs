//! Pipelined trees for large broadcast and reduce.
//!
//! Steps: hosts are numbered from the root, and host v has children av+1..=av+a. A broadcast takes
//!   each segment from the parent and sends it to the children. A reduce takes it from the
//!   children, adds this host's elements and sends it to the parent. Socket buffers keep the links
//!   busy meanwhile. The arity a is 2, or 1 once the message is long enough to fill a chain.
//! Cost: as many rounds as the tree is deep, floor(log2 P) or P-1. Each edge carries S bytes, so
//!   the busiest host moves aS.
//! Safe: data flows one way along a tree, so there is no cycle to deadlock. Only the root of a
//!   reduce writes its output, and the order of additions depends on nothing but S, P and the root.

use ringlet_call::{Fold, Span, SpanMut, Terms};
use smallvec::SmallVec;

use super::Reduction;
use crate::task::pause;
use crate::wire::Wire;

/// This host's parent and children.
fn neighbours(wire: &Wire<'_>, root: usize, len: usize) -> (Option<usize>, SmallVec<[usize; 2]>) {
    // A chain halves what the busiest host sends, but takes P segments to fill.
    let arity = if len / wire.tuning.segment >= 2 * wire.hosts { 1 } else { 2 };
    let (me, host) = (wire.behind(root), |number| (root + number) % wire.hosts);
    let parent = me.checked_sub(1).map(|before| host(before / arity));
    (parent, (arity * me + 1..wire.hosts).take(arity).map(host).collect())
}

/// `data` is the root's input, or else `output`.
pub(super) async fn broadcast(wire: &Wire<'_>, data: Span<'_>, output: SpanMut<'_>, root: usize) {
    let (parent, children) = neighbours(wire, root, data.len());
    for offset in (0..data.len()).step_by(wire.tuning.segment) {
        let segment = data.window(offset, wire.tuning.segment);
        if let Some(parent) = parent {
            wire.receive(parent, output.window(offset, segment.len())).await;
        }
        for &child in &children {
            wire.send(child, segment).await;
        }
        pause().await;
    }
}

pub(super) async fn reduce(
    wire: &Wire<'_>,
    input: Span<'_>,
    output: SpanMut<'_>,
    root: usize,
    reduction: &Reduction,
) {
    let (parent, children) = neighbours(wire, root, input.len());
    let segment = wire.tuning.segment;
    if let (Some(parent), []) = (parent, &children[..]) {
        return wire.send(parent, input).await;
    }
    let mut inbox = wire.scratch.lease(children.len() * segment);
    let mut sum = wire.scratch.lease(parent.map_or(0, |_| segment));
    let mut fold = Fold::default();
    for offset in (0..input.len()).step_by(segment) {
        let own = input.window(offset, segment);
        for (&child, slot) in children.iter().zip(inbox.chunks_mut(segment)) {
            wire.receive(child, Span::of_mut(&mut slot[..own.len()])).await;
        }
        let others: SmallVec<[_; 2]> = inbox.chunks(segment).map(|s| &s[..own.len()]).collect();
        let terms = Terms { own, own_position: 0, others: &others, factors: &[] };
        if let Some(parent) = parent {
            let sum = Span::of_mut(&mut sum[..own.len()]);
            fold.run(&reduction.partial, terms, Some(sum), None);
            wire.send(parent, sum.read_only()).await;
        } else {
            fold.run(&reduction.last, terms, Some(output.window(offset, segment)), None);
        }
        pause().await;
    }
}

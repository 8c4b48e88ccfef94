//! scatter, all_to_all and reduce_scatter on a host: a rank has a different part for each peer.
//!
//! Steps: in each round a rank puts the next piece of every part in that peer's cell, and takes
//!   what its peers have put in its own.
//! Cost: a rank writes what it sends and reads what it receives, once each.
//! Safe: the fingerprints show that each pair agrees on its sizes, and rounds go on while any rank has
//!   more, so the sizes need not be known to all. reduce_scatter adds in rank order.

use ringlet_call::{CollectiveArgs, Fold, OpType, Reducer, Span, Terms};

use super::rounds::{PerRank, Rounds, Stop};
use crate::cache::cache_for;

/// Publishes the piece at `offset` of each peer's part. `parts` has one for every rank, or none.
fn send_parts(rounds: &mut Rounds<'_>, parts: &[Span<'_>], offset: usize) {
    let (peers, width) = (rounds.peers(), rounds.layout().cell);
    let (_, mut send_slot) = rounds.open();
    let for_peers = peers.filter_map(|peer| Some((peer, parts.get(peer)?)));
    let longest = for_peers.clone().map(|(_, part)| part.len()).max().unwrap_or(0);
    for (peer, part) in for_peers {
        let piece = part.window(offset, width);
        piece.read(&mut send_slot.cell_for(peer, longest)[..piece.len()]);
    }
    rounds.publish(longest > offset + width);
}

/// scatter is an all_to_all in which only the root sends.
pub(super) fn all_to_all(rounds: &mut Rounds<'_>, call: &CollectiveArgs<'_>) -> Result<(), Stop> {
    let (me, width) = (rounds.rank(), rounds.layout().cell);
    let is_scatter = call.op_type == OpType::Scatter;
    let inputs = if is_scatter && me != call.root { &[] } else { call.inputs };
    let output_from = |rank| match is_scatter {
        true if rank == call.root => call.output(),
        true => Span::default(),
        false => call.outputs[rank],
    };
    let cache = cache_for(call);
    let (mut own_input, mut own_output) =
        (inputs.get(me).copied().unwrap_or_default(), output_from(me));

    for offset in (0..).step_by(width) {
        send_parts(rounds, inputs, offset);
        own_output.take(width).copy_from(cache, own_input.take(width));
        let more = rounds.wait()?;
        for peer in rounds.peers() {
            let piece = output_from(peer).window(offset, width);
            piece.write_through(cache, &rounds.recv_slots().cell(peer)[..piece.len()]);
        }
        if !more {
            break;
        }
    }
    own_output.copy_from(cache, own_input);
    Ok(())
}

pub(super) fn reduce_scatter(
    rounds: &mut Rounds<'_>,
    fold: &mut Fold,
    reducer: &Reducer,
    call: &CollectiveArgs<'_>,
) -> Result<(), Stop> {
    let (me, width, output) = (rounds.rank(), rounds.layout().cell, call.output());
    for offset in (0..).step_by(width) {
        send_parts(rounds, call.inputs, offset);
        let more = rounds.wait()?;
        let (own, recv_slots) = (call.inputs[me].window(offset, width), rounds.recv_slots());
        let others: PerRank<_> = rounds.peers().map(|p| &recv_slots.cell(p)[..own.len()]).collect();
        let terms = Terms { own, own_position: me, others: &others, factors: &rounds.factors() };
        fold.run(reducer, terms, Some(output.window(offset, width)), None);
        if !more {
            break;
        }
    }
    Ok(())
}

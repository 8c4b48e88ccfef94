//! broadcast, gather and all_gather on a host: whoever has an input posts it once for all.
//!
//! Steps: in each round a rank posts the next piece of its input, and copies out the pieces
//!   of the ranks that it has an output for. A sender fills one slot while the other is read.
//! Cost: a rank writes its input once, whatever P is, and reads what it receives.
//! Safe: rounds go on while any rank has more, so the sizes need not be known to all.

use std::time::Instant;

use ringlet_call::{CollectiveArgs, OpType, Span, SpanMut};
use ringlet_work::Rank;

use super::LINE;
use super::autotune::Autotune;
use super::rounds::{PerRank, Rounds, Stop, wrong_length};
use crate::cache::cache_for;

pub(super) fn run(rounds: &mut Rounds<'_>, call: &CollectiveArgs<'_>) -> Result<(), Stop> {
    let (me, root) = (rounds.rank(), call.root);
    let mut unsent = call.input();
    let mut own_output = Span::default();
    let mut unfilled = PerRank::<(Rank, SpanMut<'_>)>::new();
    match call.op_type {
        OpType::Broadcast if me == root => {}
        OpType::Broadcast => {
            unsent = Span::default();
            unfilled.push((root, call.output()));
        }
        OpType::Gather if me != root => {}
        _ => {
            own_output = call.outputs[me];
            unfilled.extend(rounds.peers().map(|peer| (peer, call.outputs[peer])));
        }
    }
    let has_readers = call.op_type != OpType::Gather || me != root;
    let cache = cache_for(call);
    let step = piece_size(rounds, call.op_type, unsent.len());
    let is_one_way = call.op_type != OpType::AllGather;
    let mut autotune = Autotune::over(if is_one_way { unsent.len() / step } else { 0 });

    loop {
        let piece = unsent.take(step);
        if has_readers {
            piece.read_through(
                autotune.next(Instant::now),
                rounds.open().1.write_common(piece.len()),
            );
        }
        rounds.publish(!unsent.is_empty());
        if !own_output.is_empty() {
            own_output.take(piece.len()).copy_from(cache, piece);
        }
        let more = rounds.wait()?;
        for (peer, output) in &mut unfilled {
            let common_bytes = rounds.recv_slots().common_bytes(*peer);
            let part = output.take(common_bytes.len());
            part.write_through(cache, &common_bytes[..part.len()]);
        }
        if !more {
            let filled = unfilled.iter().all(|(_, output)| output.is_empty());
            return if filled { Ok(()) } else { Err(wrong_length()) };
        }
    }
}

/// Where data flows one way, the receivers idle during the first piece and the senders during
/// the last, so a message of a few common buffers is cut finer.
fn piece_size(rounds: &Rounds<'_>, op_type: OpType, len: usize) -> usize {
    if op_type == OpType::AllGather || rounds.is_oversubscribed() {
        return rounds.layout().common;
    }
    (len / 8).max(32 << 10).next_multiple_of(LINE).min(rounds.layout().common)
}

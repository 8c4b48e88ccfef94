//! scatter, all_to_all and reduce_scatter on a host: a rank has a different part for each peer.
//!
//! Steps: a slot is cut into P - 1 lanes of equal width, one for each peer. In each round a rank
//!   puts the next piece of every part in its lane, and takes its own lane from every peer.
//! Cost: a rank writes what it sends and reads what it receives, once each.
//! Safe: a reader finds the width from the payload's length, and rounds go on while any rank has
//!   more, so the sizes need not be known to all. reduce_scatter adds in rank order.

use ringlet_call::{Exchange, Fold, Kind, Reducer, Span, Terms};
use ringlet_work::Rank;

use super::LINE;
use super::rounds::{PerRank, Rounds, Stop, cut, short_payload};

/// What this rank has yet to send to each peer, in lane order.
struct Hand<'a> {
    parts: PerRank<Span<'a>>,
    widest: usize,
}

impl<'a> Hand<'a> {
    fn new(rounds: &Rounds<'_>, inputs: &[Span<'a>]) -> Self {
        let parts = rounds.peers().filter_map(|peer| inputs.get(peer).copied()).collect();
        Self { parts, widest: rounds.capacity() / (rounds.size() - 1) / LINE * LINE }
    }

    fn publish_next(&mut self, rounds: &mut Rounds<'_>) {
        let longest = self.parts.iter().map(Span::len).max().unwrap_or(0);
        let width = longest.min(self.widest);
        let (_, outbox) = rounds.open(width * self.parts.len());
        for (part, lane) in self.parts.iter_mut().zip(outbox.chunks_mut(width.max(1))) {
            let piece = part.take(width);
            piece.read(&mut lane[..piece.len()]);
        }
        rounds.publish(longest > width);
    }
}

/// This rank's lane in the slot of `peer`.
fn lane<'r>(rounds: &'r Rounds<'_>, peer: Rank) -> &'r [u8] {
    let payload = rounds.inboxes().payload(peer);
    let width = payload.len() / (rounds.size() - 1);
    let index = rounds.rank() - usize::from(rounds.rank() > peer);
    &payload[index * width..][..width]
}

/// scatter is an all_to_all in which only the root sends.
pub(super) fn all_to_all(rounds: &mut Rounds<'_>, exchange: &Exchange<'_>) -> Result<(), Stop> {
    let (me, root) = (rounds.rank(), exchange.root);
    let mut unfilled = PerRank::<(Rank, Span<'_>)>::new();
    let (inputs, own) = match exchange.kind {
        Kind::Scatter if me == root => {
            (&exchange.inputs[..], Some((exchange.inputs[me], exchange.output())))
        }
        Kind::Scatter => {
            unfilled.push((root, exchange.output()));
            (&[][..], None)
        }
        _ => {
            unfilled.extend(rounds.peers().map(|peer| (peer, exchange.outputs[peer])));
            (&exchange.inputs[..], Some((exchange.inputs[me], exchange.outputs[me])))
        }
    };
    let (mut own_input, mut own_output) = own.unwrap_or_default();
    let mut hand = Hand::new(rounds, inputs);

    loop {
        hand.publish_next(rounds);
        own_output.take(hand.widest).copy_from(own_input.take(hand.widest));
        let more = rounds.wait()?;
        for (peer, output) in &mut unfilled {
            let lane = lane(rounds, *peer);
            let part = output.take(lane.len());
            part.write(&lane[..part.len()]);
        }
        if !more {
            own_output.copy_from(own_input);
            let filled = unfilled.iter().all(|(_, output)| output.is_empty());
            return if filled { Ok(()) } else { Err(short_payload()) };
        }
    }
}

pub(super) fn reduce_scatter(
    rounds: &mut Rounds<'_>,
    fold: &mut Fold,
    reducer: &Reducer,
    exchange: &Exchange<'_>,
) -> Result<(), Stop> {
    let me = rounds.rank();
    let (mut input, mut output) = (exchange.inputs[me], exchange.output());
    let mut hand = Hand::new(rounds, &exchange.inputs);
    loop {
        hand.publish_next(rounds);
        let more = rounds.wait()?;
        let own = input.take(hand.widest);
        let mut others = PerRank::new();
        for peer in rounds.peers() {
            others.push(cut(lane(rounds, peer), 0..own.len())?);
        }
        let terms = Terms { own, own_position: me, others: &others, factors: &rounds.factors() };
        fold.run(reducer, terms, Some(output.take(own.len())), None);
        if !more {
            return if output.is_empty() { Ok(()) } else { Err(short_payload()) };
        }
    }
}

//! all_reduce and reduce of S bytes over the P ranks of a host.
//!
//! Small: in one round each rank posts its input, and each that wants the result adds all.
//!   Cost: a rank writes S and reads (P - 1)S.
//! Large: the message is cut into segments of P slices. In round k a rank sends each peer its
//!   slice of segment k, and posts its own finished slice of segment k - 1, which it adds straight
//!   out of the cells that it was sent.
//!   Cost: segments + 1 rounds; a rank writes S and reads 2S(P - 1)/P, whatever P is.
//! Safe: both add in rank order in the accumulator type, so the bits are the same on every rank
//!   and at every size. In place, a slice is overwritten only after it has been sent.

use ringlet_call::{CollectiveArgs, Fold, OpType, Reducer, Span, SpanMut, Terms};
use ringlet_work::Rank;

use super::LINE;
use super::layout::ShmLayout;
use super::rounds::{PerRank, Rounds, Stop, exactly};
use super::slots::RecvSlots;

pub(super) fn run(
    rounds: &mut Rounds<'_>,
    fold: &mut Fold,
    reducer: &Reducer,
    call: &CollectiveArgs<'_>,
) -> Result<(), Stop> {
    let input = call.input();
    let wants_result = call.op_type == OpType::AllReduce || call.root == rounds.rank();
    let output = wants_result.then(|| call.output());
    if !is_small(rounds, input.len()) {
        return add_slices(rounds, fold, reducer, input, output);
    }
    input.read(rounds.open().1.write_common(input.len()));
    rounds.publish(false);
    rounds.wait()?;
    if output.is_some() {
        let recv_slots = rounds.recv_slots();
        let mut others = PerRank::new();
        for peer in rounds.peers() {
            others.push(exactly(recv_slots.common_bytes(peer), input.len())?);
        }
        let factors = &rounds.factors();
        let terms = Terms { own: input, own_position: rounds.rank(), others: &others, factors };
        fold.run(reducer, terms, output, None);
    }
    Ok(())
}

/// Whether reading every peer's whole input costs less than a second round.
fn is_small(rounds: &Rounds<'_>, len: usize) -> bool {
    let round_in_bytes = if rounds.is_oversubscribed() { 256 << 10 } else { 8 << 10 };
    let peers = rounds.size() - 1;
    len <= rounds.layout().common && len * peers <= round_in_bytes + 256 * peers
}

/// How a message is cut: into `segments`, each of `width` bytes for every rank.
#[derive(Clone, Copy)]
struct Slices {
    segments: usize,
    width: usize,
    ranks: usize,
}

impl Slices {
    fn new(len: usize, ShmLayout { ranks, common, cell }: ShmLayout) -> Self {
        let segments = len.div_ceil(common.min(cell) * ranks);
        Self { segments, width: len.div_ceil(segments * ranks).next_multiple_of(LINE), ranks }
    }

    fn of<const M: bool>(self, message: Span<'_, M>, segment: usize, rank: Rank) -> Span<'_, M> {
        message.window((segment * self.ranks + rank) * self.width, self.width)
    }
}

fn add_slices(
    rounds: &mut Rounds<'_>,
    fold: &mut Fold,
    reducer: &Reducer,
    input: Span<'_>,
    output: Option<SpanMut<'_>>,
) -> Result<(), Stop> {
    let (me, peers) = (rounds.rank(), rounds.peers());
    let slices = Slices::new(input.len(), rounds.layout());
    let collect = |recv_slots: RecvSlots<'_>, segment: usize| -> Result<(), Stop> {
        let Some(output) = output else { return Ok(()) };
        for peer in peers.clone() {
            let slice = slices.of(output, segment, peer);
            slice.write(exactly(recv_slots.common_bytes(peer), slice.len())?);
        }
        Ok(())
    };

    let mut factors = PerRank::new();
    for round in 0..=slices.segments {
        let (recv_slots, mut send_slot) = rounds.open();
        if let Some(segment) = round.checked_sub(2) {
            collect(recv_slots, segment)?;
        }
        if let Some(segment) = round.checked_sub(1) {
            let own = slices.of(input, segment, me);
            let others: PerRank<_> =
                peers.clone().map(|p| &recv_slots.cell(p)[..own.len()]).collect();
            let terms = Terms { own, own_position: me, others: &others, factors: &factors };
            let result = output.map(|output| slices.of(output, segment, me));
            fold.run(reducer, terms, result, Some(send_slot.write_common(own.len())));
        }
        for peer in peers.clone().filter(|_| round < slices.segments) {
            let slice = slices.of(input, round, peer);
            slice.read(&mut send_slot.cell(peer)[..slice.len()]);
        }
        rounds.publish(false);
        rounds.wait()?;
        if round == 0 {
            factors = rounds.factors();
        }
    }
    collect(rounds.recv_slots(), slices.segments - 1)
}

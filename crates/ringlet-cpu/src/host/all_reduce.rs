//! all_reduce and reduce of S bytes over the P ranks of a host.
//!
//! Small: in one round each rank publishes its input, and each that wants the result adds all.
//!   Cost: a rank writes S and reads (P - 1)S.
//! Large: the message is cut into segments of a slot, and a segment into P slices. In round k a
//!   rank publishes its input of segment k in the places of its peers' slices, and in its own
//!   place the finished slice of segment k - 1, which it adds straight out of the peers' slots.
//!   Cost: segments + 1 rounds; a rank writes S and reads 2S(P - 1)/P, whatever P is.
//! Safe: both add in rank order in the accumulator type, so the bits are the same on every rank
//!   and at every size. In place, a slice is overwritten only after it has been published.

use ringlet_call::{Exchange, Fold, Kind, Reducer, Span, Terms};
use ringlet_work::Rank;

use super::LINE;
use super::outboxes::Inboxes;
use super::rounds::{PerRank, Rounds, Stop, cut};

pub(super) fn run(
    rounds: &mut Rounds<'_>,
    fold: &mut Fold,
    reducer: &Reducer,
    exchange: &Exchange<'_>,
) -> Result<(), Stop> {
    let input = exchange.input();
    let wants_result = exchange.kind == Kind::AllReduce || exchange.root == rounds.rank();
    let output = wants_result.then(|| exchange.output());
    if is_small(rounds, input.len()) {
        add_all(rounds, fold, reducer, input, output)
    } else {
        add_slices(rounds, fold, reducer, input, output)
    }
}

/// Whether reading every peer's whole input costs less than a second round.
fn is_small(rounds: &Rounds<'_>, len: usize) -> bool {
    let round_in_bytes = if rounds.is_crowded() { 64 << 10 } else { 8 << 10 };
    let peers = rounds.size() - 1;
    len <= rounds.capacity() && len * peers <= round_in_bytes + 256 * peers
}

fn add_all(
    rounds: &mut Rounds<'_>,
    fold: &mut Fold,
    reducer: &Reducer,
    input: Span<'_>,
    output: Option<Span<'_>>,
) -> Result<(), Stop> {
    input.read(rounds.open(input.len()).1);
    rounds.publish(false);
    rounds.wait()?;
    if output.is_some() {
        let inboxes = rounds.inboxes();
        let mut others = PerRank::new();
        for peer in rounds.peers() {
            others.push(cut(inboxes.payload(peer), 0..input.len())?);
        }
        let factors = &rounds.factors();
        let terms = Terms { own: input, own_position: rounds.rank(), others: &others, factors };
        fold.run(reducer, terms, output, None);
    }
    Ok(())
}

/// How a message is cut: into `segments`, each of a `width` bytes for every rank.
#[derive(Clone, Copy)]
struct Slices {
    segments: usize,
    width: usize,
    ranks: usize,
}

impl Slices {
    fn new(len: usize, ranks: usize, capacity: usize) -> Self {
        let widest = capacity / ranks / LINE * LINE;
        let segments = len.div_ceil(widest * ranks);
        Self { segments, width: len.div_ceil(segments * ranks).next_multiple_of(LINE), ranks }
    }

    fn of<'a>(self, message: Span<'a>, segment: usize, rank: Rank) -> Span<'a> {
        message.window((segment * self.ranks + rank) * self.width, self.width)
    }

    /// Where `slice`, which is `rank`'s, lies in a slot.
    fn place(self, rank: Rank, slice: Span<'_>) -> std::ops::Range<usize> {
        rank * self.width..rank * self.width + slice.len()
    }
}

fn add_slices(
    rounds: &mut Rounds<'_>,
    fold: &mut Fold,
    reducer: &Reducer,
    input: Span<'_>,
    output: Option<Span<'_>>,
) -> Result<(), Stop> {
    let (me, peers) = (rounds.rank(), rounds.peers());
    let slices = Slices::new(input.len(), rounds.size(), rounds.capacity());
    let collect = |inboxes: Inboxes<'_>, segment: usize| -> Result<(), Stop> {
        let Some(output) = output else { return Ok(()) };
        for peer in peers.clone() {
            let slice = slices.of(output, segment, peer);
            slice.write(cut(inboxes.payload(peer), slices.place(peer, slice))?);
        }
        Ok(())
    };

    let mut factors = PerRank::new();
    for round in 0..=slices.segments {
        let (inboxes, outbox) = rounds.open(slices.width * slices.ranks);
        if let Some(segment) = round.checked_sub(2) {
            collect(inboxes, segment)?;
        }
        if let Some(segment) = round.checked_sub(1) {
            let own = slices.of(input, segment, me);
            let mut others = PerRank::new();
            for peer in peers.clone() {
                others.push(cut(inboxes.payload(peer), slices.place(me, own))?);
            }
            let terms = Terms { own, own_position: me, others: &others, factors: &factors };
            let result = output.map(|output| slices.of(output, segment, me));
            fold.run(reducer, terms, result, Some(&mut outbox[slices.place(me, own)]));
        }
        for peer in peers.clone() {
            let slice = slices.of(input, round, peer);
            slice.read(&mut outbox[slices.place(peer, slice)]);
        }
        rounds.publish(false);
        rounds.wait()?;
        if round == 0 {
            factors = rounds.factors();
        }
    }
    collect(rounds.inboxes(), slices.segments - 1)
}

//! Where things lie in a host's shared memory, and which of them is whose in each round.
//!
//! Every rank has, in each of two slots:
//! - a header, with the round's flag and fingerprint and room for a tiny payload in the same line;
//! - a common buffer, for what all its peers read;
//! - a cell for each peer, for what only that peer reads.
//!
//! Headers alternate between the slots by the round. Common buffers count only the rounds in which
//! some rank used one, and so do cells.
//!
//! Writing a line that another core has read costs as much as fetching it. So common buffers and
//! cells change hands each time their slot comes round, and a rank writes where it last read: the
//! cells of a pair swap directions, and neighbours swap common buffers. Between cores that share no
//! cache, that halves the time. Any permutation is safe, as nobody uses a slot between its rounds.

use std::fmt;
use std::ops::Range;

use ringlet_work::{Rank, Spin};

use super::LINE;

/// Two lines, since processors fetch lines in pairs.
const PADDING: usize = 128;
/// With these, a rank's two slots stay under 4 MiB.
const LARGEST_COMMON: usize = 384 << 10;
const LARGEST_ROW_OF_CELLS: usize = 1536 << 10;

/// The sizes in a host's shared memory. All its ranks derive the same.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShmLayout {
    pub(super) ranks: usize,
    pub(super) common: usize,
    pub(super) cell: usize,
}

impl fmt::Display for ShmLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { common, cell, .. } = self;
        write!(f, "lockstep rounds, with common buffers of {common} bytes and cells of {cell}")
    }
}

/// A count of rounds, which may wrap.
#[derive(Clone, Copy, Default)]
pub(super) struct Round(pub(super) u32);

impl Round {
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    pub(super) fn slot(self) -> usize {
        self.0 as usize % 2
    }

    fn is_swapped(self) -> bool {
        self.0 & 2 != 0
    }
}

impl ShmLayout {
    /// By default a cell is large enough to dwarf the cost of a round, and a rank's cells together
    /// small enough to stay in its cache, for as long as both can hold. Where ranks take turns on
    /// the cores a round costs far more, and the cache is lost anyway.
    pub(crate) fn new(ranks: usize, slot_size: Option<usize>, spin: Spin) -> Self {
        let peers = ranks - 1;
        let (common, row) = match slot_size {
            Some(size) => (size, size),
            None if spin.is_oversubscribed() => (LARGEST_COMMON, peers * (256 << 10)),
            None => (128 << 10, peers * ((256 << 10) / peers).clamp(16 << 10, 128 << 10)),
        };
        let whole_lines = |bytes: usize| bytes.max(LINE) / LINE * LINE;
        let cell = whole_lines(row.min(LARGEST_ROW_OF_CELLS) / peers);
        Self { ranks, common: whole_lines(common.min(LARGEST_COMMON)), cell }
    }

    /// The size of the region.
    pub(crate) fn bytes(self) -> usize {
        self.cells_begin() + 2 * self.ranks * self.row_stride()
    }

    /// The offset of the count of those who sleep on `rank`.
    pub(super) fn sleepers(self, rank: Rank) -> usize {
        3 * rank * PADDING
    }

    /// The offset of what `rank` tells those who read its buffers.
    pub(super) fn owner(self, rank: Rank) -> usize {
        self.sleepers(rank) + LINE
    }

    /// The common buffers and cells that `rank` writes whenever they have not changed hands.
    pub(super) fn home(self, rank: Rank) -> [Range<usize>; 2] {
        let part = |begin, stride| begin + 2 * rank * stride..begin + 2 * (rank + 1) * stride;
        [
            part(self.sleepers(self.ranks), self.common_stride()),
            part(self.cells_begin(), self.row_stride()),
        ]
    }

    pub(super) fn header(self, slot: usize, rank: Rank) -> usize {
        self.sleepers(rank) + (1 + slot) * PADDING
    }

    pub(super) fn common(self, round: Round, writer: Rank) -> Range<usize> {
        let neighbour = (writer ^ 1).min(self.ranks - 1);
        let place = if round.is_swapped() { neighbour } else { writer };
        let start = self.sleepers(self.ranks) + (2 * place + round.slot()) * self.common_stride();
        start..start + self.common
    }

    pub(super) fn cell(self, round: Round, writer: Rank, reader: Rank) -> Range<usize> {
        let (row, column) = if round.is_swapped() { (reader, writer) } else { (writer, reader) };
        let row_start = self.cells_begin() + (2 * row + round.slot()) * self.row_stride();
        let start = row_start + (column - usize::from(column > row)) * self.cell;
        start..start + self.cell
    }

    /// Padded, so that the same place in every common buffer or row does not fall in one cache set.
    fn common_stride(self) -> usize {
        self.common.next_multiple_of(PADDING) + PADDING
    }

    fn row_stride(self) -> usize {
        ((self.ranks - 1) * self.cell).next_multiple_of(PADDING) + PADDING
    }

    fn cells_begin(self) -> usize {
        self.sleepers(self.ranks) + 2 * self.ranks * self.common_stride()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::Owner;

    #[test]
    fn a_rank_first_writes_at_home() {
        let layout = ShmLayout::new(5, None, Spin::Dedicated);
        for (rank, round) in (0..5).flat_map(|rank| [(rank, Round(0)), (rank, Round(1))]) {
            let [commons, cells] = layout.home(rank);
            assert!(commons.contains(&layout.common(round, rank).start));
            assert!(cells.contains(&(layout.cell(round, rank, (rank + 4) % 5).end - 1)));
        }
    }

    /// The safety of `slots` rests on this.
    #[test]
    fn nothing_in_two_successive_rounds_overlaps_or_leaves_the_region() {
        for (ranks, first) in (2..10).flat_map(|ranks| [0, 1, 2, u32::MAX].map(|n| (ranks, n))) {
            let layout = ShmLayout::new(ranks, Some(1000), Spin::Dedicated);
            let mut places: Vec<_> =
                (0..ranks).map(|r| layout.sleepers(r)..layout.sleepers(r) + 4).collect();
            places.extend((0..ranks).map(|r| layout.owner(r)..layout.owner(r) + Owner::BYTES));
            for (round, writer) in
                (0..ranks).flat_map(|w| [(Round(first), w), (Round(first).next(), w)])
            {
                let header = layout.header(round.slot(), writer);
                places.extend([header..header + LINE, layout.common(round, writer)]);
                let readers = (0..ranks).filter(|&reader| reader != writer);
                places.extend(readers.map(|reader| layout.cell(round, writer, reader)));
            }
            places.push(layout.bytes()..usize::MAX);
            places.sort_by_key(|place| place.start);
            assert!(places.windows(2).all(|pair| pair[0].end <= pair[1].start));
        }
    }

    #[test]
    fn a_rank_never_takes_4_mib() {
        for ranks in [2, 3, 8, 64, 97, 256, 1024] {
            for (size, spin) in [
                (None, Spin::Dedicated),
                (None, Spin::Oversubscribed),
                (Some(2 << 20), Spin::Dedicated),
            ] {
                assert!(ShmLayout::new(ranks, size, spin).bytes() < ranks * (4 << 20));
            }
        }
    }
}

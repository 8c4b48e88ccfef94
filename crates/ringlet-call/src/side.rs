//! All that a call reads, or all that it writes, as one sequence of bytes.

use ringlet_work::Rank;
use smallvec::SmallVec;

use crate::location::{Location, Piece};

#[derive(Clone, Default)]
pub(crate) struct Side {
    pub(crate) pieces: SmallVec<[Piece; 1]>,
    pub(crate) len: usize,
    cut: Cut,
}

/// How a side is shared between the ranks.
#[derive(Clone, Default)]
enum Cut {
    #[default]
    Whole,
    Even {
        parts: usize,
        each: usize,
    },
    /// Where each rank's part ends. The parts are not all alike.
    Uneven(Vec<usize>),
}

impl Side {
    #[inline]
    pub(crate) fn push(&mut self, piece: Piece) {
        if piece.len > 0 {
            let at = self.len;
            self.len = at.checked_add(piece.len).expect("lengths must not wrap");
            self.pieces.push(Piece { at, ..piece });
        }
    }

    /// The same parts, in contiguous memory at `address`.
    pub(crate) fn packed_at(&self, address: usize) -> Self {
        let mut packed = Self { cut: self.cut.clone(), ..Self::default() };
        packed.push(Piece { at: 0, len: self.len, address, skip: 0, layout: None });
        packed
    }

    pub(crate) fn cut_evenly(&mut self, parts: usize) {
        self.cut = Cut::Even { parts, each: self.len / parts };
    }

    pub(crate) fn cut(&mut self, lens: impl ExactSizeIterator<Item = usize> + Clone) {
        let each = lens.clone().next().unwrap_or(0);
        self.cut = if lens.clone().all(|len| len == each) {
            Cut::Even { parts: lens.len(), each }
        } else {
            let end = |end: &mut usize, len| {
                *end = end.saturating_add(len);
                Some(*end)
            };
            Cut::Uneven(lens.scan(0, end).collect())
        };
    }

    /// 0 unless the side has a part for each rank.
    pub(crate) fn part_count(&self) -> usize {
        match &self.cut {
            Cut::Whole => 0,
            Cut::Even { parts, .. } => *parts,
            Cut::Uneven(ends) => ends.len(),
        }
    }

    /// Where each part ends, if they differ in length; else nothing.
    pub(crate) fn uneven_ends(&self) -> &[usize] {
        if let Cut::Uneven(ends) = &self.cut { ends } else { &[] }
    }

    #[inline]
    pub(crate) fn whole(&self) -> Location<'_> {
        Location::over(&self.pieces, 0..self.len)
    }

    /// The rank's part, or the whole of a side that is not cut.
    #[inline]
    pub(crate) fn part(&self, rank: Rank) -> Location<'_> {
        let bytes = match &self.cut {
            Cut::Whole => 0..self.len,
            Cut::Even { parts, each } if rank < *parts => rank * each..(rank + 1) * each,
            Cut::Even { .. } => 0..0,
            Cut::Uneven(ends) => rank.checked_sub(1).map_or(0, |before| ends[before])..ends[rank],
        };
        Location::over(&self.pieces, bytes)
    }

    /// Each rank's part, or only the whole of a side that is not cut.
    #[inline]
    pub(crate) fn parts(&self) -> impl Iterator<Item = Location<'_>> {
        (0..self.part_count().max(1)).map(|rank| self.part(rank))
    }

    /// Each rank's part becomes that rank's parts of all `sides`, one after the other.
    pub(crate) fn join<'a>(sides: impl Iterator<Item = &'a Self> + Clone) -> Self {
        let mut joined = Self::default();
        let parts = sides.clone().next().map_or(0, Self::part_count);
        let parts_for = |rank| sides.clone().map(move |side| side.part(rank));
        for piece in (0..parts.max(1)).flat_map(parts_for).flat_map(Location::to_pieces) {
            joined.push(piece);
        }
        if parts > 0 {
            joined.cut((0..parts).map(|rank| parts_for(rank).map(|part| part.len()).sum()));
        }
        joined
    }
}

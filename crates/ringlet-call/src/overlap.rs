//! Whether buffers share memory.

use std::ops::Range;

use crate::location::Piece;

fn sorted_bounds(pieces: &[Piece]) -> Vec<(Range<usize>, &Piece)> {
    let mut sorted: Vec<_> = pieces.iter().map(|piece| (piece.bounds(), piece)).collect();
    sorted.sort_unstable_by_key(|(bounds, _)| bounds.start);
    sorted
}

/// Whether anything in `a` may share memory with anything in `b`. Interleaved buffers count.
pub(crate) fn may_meet(a: &[Piece], b: &[Piece]) -> bool {
    if a.is_empty() || b.is_empty() {
        return false;
    }
    if let ([one], many) | (many, [one]) = (a, b) {
        let one = one.bounds();
        return many
            .iter()
            .map(Piece::bounds)
            .any(|other| one.start < other.end && other.start < one.end);
    }
    let (a, b) = (sorted_bounds(a), sorted_bounds(b));
    let (mut i, mut j) = (0, 0);
    while let (Some((left, _)), Some((right, _))) = (a.get(i), b.get(j)) {
        if left.end <= right.start {
            i += 1;
        } else if right.end <= left.start {
            j += 1;
        } else {
            return true;
        }
    }
    false
}

/// Whether some byte appears twice in `pieces`. Exact: the columns of a matrix do not overlap.
#[inline]
pub(crate) fn repeats_memory(pieces: &[Piece]) -> bool {
    match pieces {
        [] => false,
        [only] if is_nested(only) => false,
        _ => any_cluster_repeats(pieces),
    }
}

fn is_nested(piece: &Piece) -> bool {
    piece.layout.as_ref().is_none_or(|layout| layout.is_nested())
}

fn any_cluster_repeats(pieces: &[Piece]) -> bool {
    // Only pieces whose bounds chain together can meet, and they lie in one allocation.
    let sorted = sorted_bounds(pieces);
    let mut rest = sorted.as_slice();
    while let Some((first, _)) = rest.first() {
        let mut hull = first.clone();
        let chained = rest.iter().take_while(|(bounds, _)| {
            let joins = bounds.start < hull.end;
            hull.end = if joins { hull.end.max(bounds.end) } else { hull.end };
            joins
        });
        let cluster;
        (cluster, rest) = rest.split_at(chained.count().max(1));
        let plain = matches!(cluster, [(_, only)] if is_nested(only));
        if !plain && marks_twice(cluster.iter().map(|(_, piece)| *piece), hull) {
            return true;
        }
    }
    false
}

/// Marks every byte of `pieces` in a bitmap of `hull`.
fn marks_twice<'a>(pieces: impl Iterator<Item = &'a Piece> + Clone, hull: Range<usize>) -> bool {
    if pieces.clone().map(|piece| piece.len).sum::<usize>() > hull.len() {
        return true;
    }
    let mut marked = vec![0u64; hull.len().div_ceil(64)];
    let mut twice = false;
    let mut mark = |address: usize, len: usize| {
        let (mut at, end) = (address - hull.start, address - hull.start + len);
        while at < end {
            let bits = (64 - at % 64).min(end - at);
            let mask = (u64::MAX >> (64 - bits)) << (at % 64);
            twice |= marked[at / 64] & mask != 0;
            marked[at / 64] |= mask;
            at += bits;
        }
    };
    for piece in pieces {
        let Some(layout) = &piece.layout else {
            mark(piece.address + piece.skip, piece.len);
            continue;
        };
        layout.for_each_row(piece.skip..piece.skip + piece.len, |row| {
            for index in 0..row.count as isize {
                mark(piece.address.wrapping_add_signed(row.offset + index * row.stride), row.len);
            }
        });
    }
    twice
}

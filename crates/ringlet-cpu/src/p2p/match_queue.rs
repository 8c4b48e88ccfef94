//! Receives that no message has matched, or messages that no receive has.
//!
//! They are sorted by source, tag and age, so finding one takes O(log n) steps however many are
//! pending. Finding one from any source takes that for each source that has some.

use std::collections::BTreeMap;
use std::iter::successors;

use ringlet_work::Rank;

/// Absent for a receive from any rank.
pub(super) type Source = Option<Rank>;

/// A source, a tag and a place in the order of arrival.
type Key = (Source, Tag, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(test), derive(PartialOrd, Ord))]
struct Tag(i64);

pub(super) struct MatchQueue<T> {
    items: BTreeMap<Key, T>,
    arrivals: u64,
}

impl<T> MatchQueue<T> {
    pub(super) fn new() -> Self {
        Self { items: BTreeMap::new(), arrivals: 0 }
    }

    pub(super) fn push(&mut self, source: Source, tag: i64, item: T) {
        self.arrivals += 1;
        self.items.insert((source, Tag(tag), self.arrivals), item);
    }

    /// Removes the oldest with this tag that was pushed with one of `sources`.
    pub(super) fn take(&mut self, sources: &[Source], tag: i64) -> Option<T> {
        let key = self.oldest(sources.iter().copied(), Tag(tag))?;
        self.items.remove(&key)
    }

    pub(super) fn has(&self, source: Source, tag: i64) -> bool {
        !self.is_empty() && self.oldest([source].into_iter(), Tag(tag)).is_some()
    }

    /// The oldest with this tag, that was pushed with `source` or else with any.
    pub(super) fn peek(&self, source: Option<Rank>, tag: i64) -> Option<&T> {
        let key = match source {
            Some(_) => self.oldest([source].into_iter(), Tag(tag)),
            None => self.oldest(self.sources(), Tag(tag)),
        };
        self.items.get(&key?)
    }

    /// Removes the oldest with this tag.
    pub(super) fn take_from_any(&mut self, tag: i64) -> Option<T> {
        let key = self.oldest(self.sources(), Tag(tag))?;
        self.items.remove(&key)
    }

    fn oldest(&self, sources: impl Iterator<Item = Source>, tag: Tag) -> Option<Key> {
        let first =
            |source| self.first_from((source, tag, 0)).filter(|k| (k.0, k.1) == (source, tag));
        sources.filter_map(first).min_by_key(|key| key.2)
    }

    fn first_from(&self, key: Key) -> Option<Key> {
        self.items.range(key..).next().map(|(&key, _)| key)
    }

    /// Each source that has something, once.
    pub(super) fn sources(&self) -> impl Iterator<Item = Source> {
        let next = |&source: &Source| Some(self.first_from((source, Tag(i64::MAX), u64::MAX))?.0);
        successors(self.items.keys().next().map(|key| key.0), next)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(super) fn items(&self) -> impl Iterator<Item = &T> {
        self.items.values()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::cmp::Ordering;

    use super::*;

    thread_local!(static COMPARISONS: Cell<usize> = const { Cell::new(0) });

    impl Ord for Tag {
        fn cmp(&self, other: &Self) -> Ordering {
            COMPARISONS.set(COMPARISONS.get() + 1);
            self.0.cmp(&other.0)
        }
    }

    impl PartialOrd for Tag {
        fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
            Some(self.cmp(other))
        }
    }

    #[test]
    fn it_finds_what_a_search_from_the_oldest_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, mut list) = (MatchQueue::new(), Vec::new());
        for item in 0..20_000 {
            let source = rng.usize(..4).checked_sub(1);
            let tag = [i64::MIN, 0, 1, i64::MAX][rng.usize(..4)];
            let (found, sources) = match rng.u8(..6) {
                0 => (queue.take(&[source], tag), vec![source]),
                1 => (queue.take(&[source, None], tag), vec![source, None]),
                2 => (queue.take_from_any(tag), vec![None, Some(0), Some(1), Some(2)]),
                _ => {
                    queue.push(source, tag, item);
                    list.push((source, tag, item));
                    continue;
                }
            };
            let index = list.iter().position(|it| sources.contains(&it.0) && it.1 == tag);
            assert_eq!(found, index.map(|index| list.remove(index).2));
            let sources = std::collections::BTreeSet::from_iter(list.iter().map(|it| it.0));
            assert!(queue.sources().eq(sources));
        }
    }

    #[test]
    fn forty_times_as_many_take_hardly_more_steps_each() {
        let steps_each = |count: i64, take: fn(&mut MatchQueue<i64>, i64) -> Option<i64>| {
            let mut queue = MatchQueue::new();
            COMPARISONS.set(0);
            (0..count).for_each(|tag| queue.push(Some(1), tag, tag));
            (0..count).rev().for_each(|tag| assert_eq!(take(&mut queue, tag), Some(tag)));
            COMPARISONS.get() / count as usize
        };
        for take in [
            |queue: &mut MatchQueue<_>, tag| queue.take(&[Some(1), None], tag),
            MatchQueue::take_from_any,
        ] {
            let (few, many) = (steps_each(1000, take), steps_each(40_000, take));
            assert!(few > 0 && many < 2 * few, "{few} steps each, and then {many}");
        }
    }
}

//! Who waits for what.
//!
//! Each key has a line of waiters, ordered by their interest and then by arrival. So a change
//! finds those whom it concerns without looking at the rest, and leaving costs a logarithm.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use super::ClientId;
use super::table::cost;
use crate::protocol::Key;

/// What ends a waiter's wait for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Interest {
    /// Any write or push.
    Exists,
    /// Any write, or a push if it is first in line. This is torch's WAIT for one key: its client
    /// may pop next, and fails if a rival was woken too.
    ExistsOrTurn,
    /// A push, if it is first in line.
    Turn,
    /// The counter reaching this number.
    Count(i64),
}

/// What a waiter is owed when its wait ends.
#[derive(Debug)]
pub(super) enum Owed {
    Nothing,
    Values(Vec<Key>),
    Oldest(Key),
}

/// An interest, and a ticket that grows with each arrival.
type Place = (Interest, u64);

#[derive(Debug)]
struct Waiter {
    place: Place,
    keys: Vec<Key>,
    unseen: usize,
    bytes: usize,
    owed: Owed,
}

#[derive(Debug, Default)]
pub(super) struct Waits {
    /// No line here is empty.
    lines: HashMap<Key, BTreeMap<Place, ClientId>>,
    waiters: HashMap<ClientId, Waiter>,
    tickets: u64,
    bytes: usize,
}

/// The waiters whose last key has come.
pub(super) type Released = Vec<(ClientId, Owed)>;

fn places(first: Interest, last: Interest) -> RangeInclusive<Place> {
    (first, 0)..=(last, u64::MAX)
}

pub(super) fn cost_of_wait(keys: &[Key]) -> usize {
    keys.iter().map(|key| cost(key, &[])).sum()
}

impl Waits {
    /// What all pending waits cost.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_waiting(&self, client: ClientId) -> bool {
        self.waiters.contains_key(&client)
    }

    pub fn park(&mut self, client: ClientId, interest: Interest, mut keys: Vec<Key>, owed: Owed) {
        let bytes = cost_of_wait(if let Owed::Values(all) = &owed { all } else { &keys });
        self.bytes += bytes;
        self.tickets += 1;
        let place = (interest, self.tickets);
        keys.retain(|key| {
            self.lines.entry(key.clone()).or_default().insert(place, client).is_none()
        });
        self.waiters.insert(client, Waiter { place, unseen: keys.len(), bytes, keys, owed });
    }

    pub fn cancel(&mut self, client: ClientId) {
        let Some(waiter) = self.waiters.remove(&client) else { return };
        self.bytes -= waiter.bytes;
        for key in &waiter.keys {
            self.leave(key, waiter.place);
        }
    }

    pub fn written(&mut self, key: &[u8]) -> Released {
        self.release(key, places(Interest::Exists, Interest::ExistsOrTurn))
    }

    pub fn counted(&mut self, key: &[u8], count: i64) -> Released {
        self.release(key, places(Interest::Count(i64::MIN), Interest::Count(count)))
    }

    pub fn pushed(&mut self, key: &[u8]) -> Released {
        self.release(key, places(Interest::Exists, Interest::Exists))
    }

    /// Releases whoever has waited longest for a value of this queue.
    pub fn next_in_line(&mut self, key: &[u8]) -> Option<(ClientId, Owed)> {
        let first_of = |interest| {
            let (&place, _) = self.lines.get(key)?.range(places(interest, interest)).next()?;
            Some(place)
        };
        let heads = [Interest::ExistsOrTurn, Interest::Turn].into_iter().filter_map(first_of);
        let first = heads.min_by_key(|&(_, ticket)| ticket)?;
        self.release(key, first..=first).pop()
    }

    fn release(&mut self, key: &[u8], places: RangeInclusive<Place>) -> Released {
        let Some(line) = self.lines.get(key) else { return Vec::new() };
        let seen: Vec<_> = line.range(places).map(|(&place, &client)| (place, client)).collect();
        let finished = seen.into_iter().filter_map(|(place, client)| {
            self.leave(key, place);
            let waiter = self.waiters.get_mut(&client)?;
            waiter.unseen -= 1;
            if waiter.unseen > 0 {
                return None;
            }
            self.bytes -= waiter.bytes;
            Some((client, self.waiters.remove(&client)?.owed))
        });
        finished.collect()
    }

    fn leave(&mut self, key: &[u8], place: Place) {
        let Some(line) = self.lines.get_mut(key) else { return };
        line.remove(&place);
        if line.is_empty() {
            self.lines.remove(key);
        }
    }
}

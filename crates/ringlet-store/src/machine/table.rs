//! The values and the queues, within a limit on their total size.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::protocol::{Key, MAX_VALUE_BYTES, counter, shown};

/// Shared with the replies that are still being sent.
pub(super) type Value = Arc<Vec<u8>>;

/// What an entry costs beside its bytes, so that empty ones count too.
const ENTRY_OVERHEAD: usize = 128;

/// Why a request changed nothing. Each message continues "the store refused".
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("to add to the key {}, whose value is not a 64-bit integer; use another key", shown(.0))]
    NotANumber(Key),
    #[error("to add to the key {}, because the sum would overflow 64 bits", shown(.0))]
    Overflow(Key),
    #[error(
        "to append to the key {}, because a value's limit is 256 MiB; continue under another key",
        shown(.0)
    )]
    ValueTooLong(Key),
    #[error(
        "a request for the key {}, because it is too full: it holds {used} bytes, and its limit \
         is {limit}; delete keys, or raise RINGLET_STORE_MAX_BYTES on the server",
        shown(key)
    )]
    Full { key: Key, used: usize, limit: usize },
    #[error(
        "a wait for {keys} keys: the pending waits take {used} bytes, and their limit is {limit}; \
         wait for fewer keys at a time, or raise RINGLET_STORE_MAX_BYTES on the server"
    )]
    TooManyWaits { keys: usize, used: usize, limit: usize },
}

#[derive(Debug, Default)]
pub(super) struct Table {
    values: HashMap<Key, Value>,
    /// No queue here is empty.
    queues: HashMap<Key, VecDeque<Value>>,
    used: usize,
    limit: usize,
}

pub(super) fn cost(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD
}

impl Table {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn get(&self, key: &[u8]) -> Option<&Value> {
        self.values.get(key)
    }

    /// A queue that holds something counts as a key.
    pub fn exists(&self, key: &[u8]) -> bool {
        self.values.contains_key(key) || self.queues.contains_key(key)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.values.keys()
    }

    pub fn set(&mut self, key: &[u8], value: Vec<u8>) -> Result<(), Refusal> {
        if !self.has_room(0, cost(key, &value)) {
            self.check_room(key, self.cost_of(key), cost(key, &value))?;
        }
        self.insert(key, value);
        Ok(())
    }

    /// Stores every pair or none, and returns the keys.
    pub fn set_all(&mut self, pairs: Vec<(Key, Vec<u8>)>) -> Result<Vec<Key>, Refusal> {
        // Only a store that is nearly full has to work out what the pairs replace.
        if !self.has_room(0, pairs.iter().map(|(key, value)| cost(key, value)).sum()) {
            let last: HashMap<_, _> = pairs.iter().map(|(key, value)| (key, value)).collect();
            let freed = last.keys().map(|key| self.cost_of(key)).sum();
            let needed = last.iter().map(|(key, value)| cost(key, value)).sum();
            self.check_room(&pairs[0].0, freed, needed)?;
        }
        let stored = pairs.into_iter().map(|(key, value)| {
            self.insert(&key, value);
            key
        });
        Ok(stored.collect())
    }

    pub fn append(&mut self, key: &[u8], tail: Vec<u8>) -> Result<(), Refusal> {
        let Some(len) = self.get(key).map(|value| value.len()) else { return self.set(key, tail) };
        if len + tail.len() > MAX_VALUE_BYTES {
            return Err(Refusal::ValueTooLong(key.into()));
        }
        self.charge(key, tail.len())?;
        if let Some(value) = self.values.get_mut(key) {
            Arc::make_mut(value).extend_from_slice(&tail);
        }
        Ok(())
    }

    pub fn add(&mut self, key: &[u8], delta: i64) -> Result<i64, Refusal> {
        let current = self.get(key).map_or(Some(0), |value| counter(value));
        let current = current.ok_or_else(|| Refusal::NotANumber(key.into()))?;
        let sum = current.checked_add(delta).ok_or_else(|| Refusal::Overflow(key.into()))?;
        self.set(key, sum.to_string().into_bytes())?;
        Ok(sum)
    }

    pub fn delete(&mut self, key: &[u8]) -> bool {
        self.values.remove(key).inspect(|value| self.used -= cost(key, value)).is_some()
    }

    pub fn push(&mut self, key: &[u8], value: Vec<u8>) -> Result<(), Refusal> {
        self.charge(key, cost(key, &value))?;
        self.queues.entry(key.into()).or_default().push_back(value.into());
        Ok(())
    }

    pub fn pop(&mut self, key: &[u8]) -> Option<Value> {
        let queue = self.queues.get_mut(key)?;
        let value = queue.pop_front()?;
        if queue.is_empty() {
            self.queues.remove(key);
        }
        self.used -= cost(key, &value);
        Some(value)
    }

    /// Undoes a pop, even if others have taken the room since.
    pub fn put_back(&mut self, key: &[u8], value: Value) {
        self.used += cost(key, &value);
        self.queues.entry(key.into()).or_default().push_front(value);
    }

    pub fn queue_len(&self, key: &[u8]) -> usize {
        self.queues.get(key).map_or(0, VecDeque::len)
    }

    pub fn full(&self, key: &[u8]) -> Refusal {
        Refusal::Full { key: key.into(), used: self.used, limit: self.limit }
    }

    fn cost_of(&self, key: &[u8]) -> usize {
        self.get(key).map_or(0, |value| cost(key, value))
    }

    fn has_room(&self, freed: usize, needed: usize) -> bool {
        self.used - freed + needed <= self.limit
    }

    fn check_room(&self, key: &[u8], freed: usize, needed: usize) -> Result<(), Refusal> {
        if self.has_room(freed, needed) { Ok(()) } else { Err(self.full(key)) }
    }

    fn charge(&mut self, key: &[u8], needed: usize) -> Result<(), Refusal> {
        self.check_room(key, 0, needed).map(|()| self.used += needed)
    }

    fn insert(&mut self, key: &[u8], value: Vec<u8>) {
        self.used += cost(key, &value);
        let Some(slot) = self.values.get_mut(key) else {
            self.values.insert(key.into(), value.into());
            return;
        };
        self.used -= cost(key, slot);
        match Arc::get_mut(slot) {
            Some(unshared) => *unshared = value,
            None => *slot = value.into(),
        }
    }
}

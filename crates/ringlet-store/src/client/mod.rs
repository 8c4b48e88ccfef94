//! The client, for our server and for torch's.

mod call;
mod deadline;
mod dial;
mod link;
mod pool;

pub use deadline::CallDeadline;

use crate::error::{Error, Result};
use crate::protocol::{Dialect, Key, MAX_KEY_BYTES, MAX_KEYS, MAX_VALUE_BYTES, Request, shown};
use crate::token::Token;
use call::{Ask, Call};
use dial::Remote;
use link::{Link, LinkError, Outcome};
use pool::Pool;

/// Where ranks count themselves at start-up. It has no slash in front, so no user can name it.
const START_UP_KEY: &[u8] = b"init/";
const TORCH_MAX_KEY_BYTES: usize = 8 << 10;
const TORCH_MAX_VALUE_BYTES: usize = 8 << 20;

/// A connection to a store. Threads may share it, and a forked child may go on using it.
///
/// The writes that return `()` are not acknowledged. If the server refuses one, the next call
/// that has a result fails in its place, and is not carried out.
#[derive(Debug)]
pub struct Client {
    remote: Remote,
    /// In front of every key. It starts with the slash that torch's client puts there.
    prefix: Vec<u8>,
    pool: Pool,
}

impl Client {
    /// Connects, retrying until the deadline.
    pub fn connect(
        host: &str,
        port: u16,
        token: Option<Token>,
        call_deadline: &mut CallDeadline,
    ) -> Result<Self> {
        let (remote, link) = Remote::find(host, port, token, call_deadline)?;
        Ok(Self { remote, prefix: b"/".into(), pool: Pool::new(Some(link)) })
    }

    /// A client with its own connection, which sees all that this one has written. `prefix`
    /// goes in front of its keys.
    pub fn duplicate(&self, prefix: &[u8], call_deadline: &mut CallDeadline) -> Result<Self> {
        self.ask(Request::Ping(0), Link::array::<4>, call_deadline)?;
        Ok(Self {
            pool: Pool::new(Some(self.remote.link(call_deadline)?)),
            remote: self.remote.clone(),
            prefix: [&self.prefix, prefix].concat(),
        })
    }

    /// Counts this rank as started.
    pub fn report_in(&self, call_deadline: &mut CallDeadline) -> Result<()> {
        self.ask(Request::Add(START_UP_KEY.into(), 1), Link::number, call_deadline).map(drop)
    }

    /// Counts this rank as started, and waits until `ranks` have. It needs our server.
    pub fn await_ranks(&self, ranks: i64, call_deadline: &mut CallDeadline) -> Result<()> {
        self.gather(START_UP_KEY.into(), ranks, |_| "the start-up".into(), call_deadline)
    }

    /// Stores a value.
    pub fn set(&self, key: &[u8], value: &[u8], call_deadline: &mut CallDeadline) -> Result<()> {
        self.tell(Request::Set(self.key(key)?, self.value(key, value)?), call_deadline)
    }

    /// Stores several values: on our server, all or none.
    pub fn multi_set(
        &self,
        keys: &[&[u8]],
        values: &[&[u8]],
        call_deadline: &mut CallDeadline,
    ) -> Result<()> {
        if keys.len() != values.len() {
            return Err(Error::Unpaired { keys: keys.len(), values: values.len() });
        }
        check_count(keys.len())?;
        let pairs = keys
            .iter()
            .zip(values)
            .map(|(key, value)| Ok((self.key(key)?, self.value(key, value)?)));
        self.tell(Request::MultiSet(pairs.collect::<Result<_>>()?), call_deadline)
    }

    /// Lengthens a value, which need not exist.
    pub fn append(&self, key: &[u8], tail: &[u8], call_deadline: &mut CallDeadline) -> Result<()> {
        self.tell(Request::Append(self.key(key)?, self.value(key, tail)?), call_deadline)
    }

    /// Waits for a key, and returns its value.
    pub fn get(&self, key: &[u8], call_deadline: &mut CallDeadline) -> Result<Vec<u8>> {
        Ok(self.multi_get(&[key], call_deadline)?.pop().unwrap_or_default())
    }

    /// Waits for all the keys, and returns their values.
    pub fn multi_get(
        &self,
        keys: &[&[u8]],
        call_deadline: &mut CallDeadline,
    ) -> Result<Vec<Vec<u8>>> {
        self.wait_with(keys, call_deadline, |call, keys| call.fetch(keys))
    }

    /// Waits until each key has been seen.
    pub fn wait(&self, keys: &[&[u8]], call_deadline: &mut CallDeadline) -> Result<()> {
        self.wait_with(keys, call_deadline, |call, keys| call.wait_for(keys))
    }

    /// Whether all the keys exist.
    pub fn check(&self, keys: &[&[u8]], call_deadline: &mut CallDeadline) -> Result<bool> {
        Ok(self.ask(Request::Check(self.keys(keys)?), Link::array, call_deadline)? == [0])
    }

    /// Adds to a counter, which starts at 0, and returns the sum.
    pub fn add(&self, key: &[u8], delta: i64, call_deadline: &mut CallDeadline) -> Result<i64> {
        self.ask(Request::Add(self.key(key)?, delta), Link::number, call_deadline)
    }

    /// Stores `desired` if the value is `expected`, for which an absent key counts as empty.
    /// Returns the value now stored, or `expected` if there is none.
    pub fn compare_set(
        &self,
        key: &[u8],
        expected: &[u8],
        desired: &[u8],
        call_deadline: &mut CallDeadline,
    ) -> Result<Vec<u8>> {
        let (expected, desired) = (self.value(key, expected)?, self.value(key, desired)?);
        self.ask(Request::CompareSet(self.key(key)?, expected, desired), Link::value, call_deadline)
    }

    /// Returns whether the key existed.
    pub fn delete(&self, key: &[u8], call_deadline: &mut CallDeadline) -> Result<bool> {
        Ok(self.ask(Request::Delete(self.key(key)?), Link::number, call_deadline)? == 1)
    }

    /// The number of keys on the server, under any prefix.
    pub fn num_keys(&self, call_deadline: &mut CallDeadline) -> Result<usize> {
        self.ask(Request::NumKeys, Link::count, call_deadline)
    }

    /// The keys under this client's prefix, in no order.
    pub fn list_keys(&self, call_deadline: &mut CallDeadline) -> Result<Vec<Vec<u8>>> {
        let read = |link: &mut Link, call_deadline: &mut CallDeadline| {
            let count = link.count(call_deadline)?;
            link.values(count, call_deadline)
        };
        let mut keys = self.ask(Request::ListKeys, read, call_deadline)?;
        keys.retain(|key| key.starts_with(&self.prefix));
        keys.iter_mut().for_each(|key| drop(key.drain(..self.prefix.len())));
        Ok(keys)
    }

    /// Puts a value at the back of a queue.
    pub fn queue_push(
        &self,
        key: &[u8],
        value: &[u8],
        call_deadline: &mut CallDeadline,
    ) -> Result<()> {
        self.tell(Request::Push(self.key(key)?, self.value(key, value)?), call_deadline)
    }

    /// Takes the oldest value of a queue, waiting for one if `block`.
    pub fn queue_pop(
        &self,
        key: &[u8],
        block: bool,
        call_deadline: &mut CallDeadline,
    ) -> Result<Vec<u8>> {
        let key = self.key(key)?;
        let value =
            self.call(call_deadline, |call| if block { call.take(&key) } else { call.pop(&key) });
        value?.ok_or_else(|| match block {
            true => self.missing(format!("a value in the queue {}", shown(&key)), call_deadline),
            false => Error::QueueEmpty { key: shown(&key) },
        })
    }

    /// The number of values in a queue.
    pub fn queue_len(&self, key: &[u8], call_deadline: &mut CallDeadline) -> Result<usize> {
        self.ask(Request::QueueLen(self.key(key)?), Link::count, call_deadline)
    }

    /// Adds 1 to the key, and waits until it reaches `ranks`. The count is never reset.
    pub fn barrier(&self, key: &[u8], ranks: i64, call_deadline: &mut CallDeadline) -> Result<()> {
        self.gather(
            self.key(key)?,
            ranks,
            |key| format!("the barrier {}", shown(key)),
            call_deadline,
        )
    }

    fn gather(
        &self,
        key: Key,
        expected: i64,
        place: fn(&[u8]) -> String,
        call_deadline: &mut CallDeadline,
    ) -> Result<()> {
        let too_few = self.call(call_deadline, |call| {
            let passed = call.wait(&Request::Barrier(key.clone(), expected), |_, _| Ok(()))?;
            passed.is_none().then(|| call.arrivals(&key)).transpose()
        })?;
        // The last rank may have come just after the cancellation. It has then passed, as may we.
        let Some(came) = too_few.filter(|&came| came < expected) else { return Ok(()) };
        let (address, timeout) = (self.remote.label.clone(), call_deadline.timeout);
        Err(Error::TooFew { address, timeout, place: place(&key), came, expected })
    }

    fn wait_with<T>(
        &self,
        keys: &[&[u8]],
        call_deadline: &mut CallDeadline,
        wait: impl FnOnce(&mut Call, &[Key]) -> Outcome<Option<T>>,
    ) -> Result<T> {
        let keys = self.keys(keys)?;
        let found = self.call(call_deadline, |call| match wait(call, &keys)? {
            Some(result) => Ok(Ok(result)),
            None => call.missing(&keys).map(Err),
        })?;
        found.map_err(|missing| self.missing(missing, call_deadline))
    }

    fn missing(&self, missing: String, call_deadline: &CallDeadline) -> Error {
        Error::Missing {
            address: self.remote.label.clone(),
            timeout: call_deadline.timeout,
            missing,
        }
    }

    fn tell(&self, request: Ask, call_deadline: &mut CallDeadline) -> Result<()> {
        self.call(call_deadline, |call| call.send(&request))
    }

    fn ask<T>(
        &self,
        request: Ask,
        read: impl FnOnce(&mut Link, &mut CallDeadline) -> Outcome<T>,
        call_deadline: &mut CallDeadline,
    ) -> Result<T> {
        self.call(call_deadline, |call| call.ask(&request, read))
    }

    /// Runs `exchange` on a link. One that is left out of step is closed, which also ends its
    /// wait on the server, and the next call opens another.
    fn call<T>(
        &self,
        call_deadline: &mut CallDeadline,
        exchange: impl FnOnce(&mut Call) -> Outcome<T>,
    ) -> Result<T> {
        let turn = self.pool.take_turn(call_deadline);
        let (turn, link) = turn.map_err(|stop| self.remote.explain(stop.into(), call_deadline))?;
        let link = link.map_or_else(|| self.remote.link(call_deadline), Ok)?;
        let mut call = Call { turn, link, call_deadline };
        let outcome = exchange(&mut call);
        if let Ok(_) | Err(LinkError::Refused(_)) = outcome {
            call.turn.finish(call.link);
        }
        outcome.map_err(|fault| self.remote.explain(fault, call.call_deadline))
    }

    fn key(&self, key: &[u8]) -> Result<Key> {
        let on_the_wire = match self.remote.dialect() {
            Dialect::Ringlet => MAX_KEY_BYTES,
            Dialect::Torch => TORCH_MAX_KEY_BYTES,
        };
        let limit = on_the_wire.saturating_sub(self.prefix.len());
        if key.len() > limit {
            let what = format!("the length in bytes of the key {}", shown(key));
            return Err(Error::TooLarge { what, size: key.len(), limit, remedy: "shorten it" });
        }
        Ok([&self.prefix, key].concat())
    }

    fn keys(&self, keys: &[&[u8]]) -> Result<Vec<Key>> {
        check_count(keys.len())?;
        keys.iter().map(|key| self.key(key)).collect()
    }

    fn value<'v>(&self, key: &[u8], value: &'v [u8]) -> Result<&'v [u8]> {
        let (limit, remedy) = match self.remote.dialect() {
            Dialect::Ringlet => (MAX_VALUE_BYTES, "split it into values of at most 256 MiB"),
            Dialect::Torch => (
                TORCH_MAX_VALUE_BYTES,
                "this server is torch's, which takes 8 MiB; ringlet's takes 256 MiB",
            ),
        };
        if value.len() > limit {
            let what = format!("the length in bytes of the value for the key {}", shown(key));
            return Err(Error::TooLarge { what, size: value.len(), limit, remedy });
        }
        Ok(value)
    }
}

fn check_count(size: usize) -> Result<()> {
    if size > MAX_KEYS {
        let what = "the number of keys in one call".into();
        return Err(Error::TooLarge { what, size, limit: MAX_KEYS, remedy: "make several calls" });
    }
    Ok(())
}

//! The client, for our server and for torch's.

mod deadline;
mod dial;
mod exchange;
mod link;
mod mismatch;
mod pool;

pub use deadline::CallDeadline;
pub use dial::Credentials;

use crate::error::{Error, Result};
use crate::protocol::{Dialect, Key, MAX_KEY_BYTES, MAX_KEYS, MAX_VALUE_BYTES, Request, shown};
use dial::Remote;
use exchange::{Ask, Exchange};
use link::Link;
use pool::Pool;

/// Where ranks count themselves at start-up. It has no slash in front, so no user can name it.
const START_UP_KEY: &[u8] = b"init/";
const TORCH_MAX_KEY_BYTES: usize = 8 << 10;
const TORCH_MAX_VALUE_BYTES: usize = 8 << 20;

/// A connection to a store. Threads may share it, and a forked child may go on using it.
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
        credentials: Credentials,
        by: CallDeadline,
    ) -> Result<Self> {
        Remote::find(host, port, credentials, by).map(Self::new)
    }

    /// Connects to a server that is running, with no second attempt.
    pub fn connect_once(
        host: &str,
        port: u16,
        credentials: Credentials,
        by: CallDeadline,
    ) -> Result<Self> {
        Remote::find_once(host, port, credentials, by).map(Self::new)
    }

    fn new((remote, link): (Remote, Link)) -> Self {
        Self { remote, prefix: b"/".into(), pool: Pool::new(Some(link.connection)) }
    }

    /// The store's operations, to end by `deadline`.
    pub fn call<'a>(&'a self, deadline: CallDeadline<'a>) -> Call<'a> {
        Call { client: self, deadline }
    }
}

/// A client with a deadline.
///
/// The writes that return `()` are not acknowledged. If the server refuses one, the next call
/// that has a result fails in its place, and is not carried out.
pub struct Call<'a> {
    client: &'a Client,
    deadline: CallDeadline<'a>,
}

impl<'a> Call<'a> {
    /// A client with its own connection, which sees all that this one has written. `prefix`
    /// goes in front of its keys.
    pub fn duplicate(&self, prefix: &[u8]) -> Result<Client> {
        self.ask(Request::Ping(0), Link::array::<4>)?;
        let Client { remote, prefix: own, .. } = self.client;
        let link = remote.link(self.deadline)?;
        let (prefix, pool) = ([own, prefix].concat(), Pool::new(Some(link.connection)));
        Ok(Client { remote: remote.clone(), prefix, pool })
    }

    /// Closes the idle connections, once their writes are applied. The next call opens another.
    pub fn disconnect(&self) -> Result<()> {
        if !self.client.pool.close_confirmed() {
            self.ask(Request::Ping(0), Link::array::<4>)?;
            self.client.pool.close_confirmed();
        }
        Ok(())
    }

    /// Counts this rank as started.
    pub fn report_in(&self) -> Result<()> {
        self.ask(Request::Add(START_UP_KEY.into(), 1), Link::number).map(drop)
    }

    /// Counts this rank as started, and waits until `ranks` have. It needs our server.
    pub fn await_ranks(&self, ranks: i64) -> Result<()> {
        self.gather(START_UP_KEY.into(), ranks, |_| "the start-up".into())
    }

    /// Stores a value.
    pub fn set(&self, key: &[u8], value: &[u8]) -> Result<()> {
        self.tell(Request::Set(self.key(key)?, self.value(key, value)?))
    }

    /// Stores several values: on our server, all or none.
    pub fn multi_set(&self, keys: &[&[u8]], values: &[&[u8]]) -> Result<()> {
        if keys.len() != values.len() {
            return Err(Error::Unpaired { keys: keys.len(), values: values.len() });
        }
        let values = keys.iter().zip(values).map(|(key, value)| self.value(key, value));
        let pairs = self.keys(keys)?.into_iter().zip(values).map(|(key, value)| Ok((key, value?)));
        self.tell(Request::MultiSet(pairs.collect::<Result<_>>()?))
    }

    /// Lengthens a value, which need not exist.
    pub fn append(&self, key: &[u8], tail: &[u8]) -> Result<()> {
        self.tell(Request::Append(self.key(key)?, self.value(key, tail)?))
    }

    /// Waits for a key, and returns its value.
    pub fn get(&self, key: &[u8]) -> Result<Vec<u8>> {
        Ok(self.multi_get(&[key])?.pop().unwrap_or_default())
    }

    /// Waits for all the keys, and returns their values.
    pub fn multi_get(&self, keys: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
        self.wait_with(keys, Exchange::fetch)
    }

    /// Waits until each key has been seen.
    pub fn wait(&self, keys: &[&[u8]]) -> Result<()> {
        self.wait_with(keys, Exchange::wait_for)
    }

    /// Whether all the keys exist.
    pub fn check(&self, keys: &[&[u8]]) -> Result<bool> {
        Ok(self.ask(Request::Check(self.keys(keys)?), Link::array)? == [0])
    }

    /// Adds to a counter, which starts at 0, and returns the sum.
    pub fn add(&self, key: &[u8], delta: i64) -> Result<i64> {
        self.ask(Request::Add(self.key(key)?, delta), Link::number)
    }

    /// Stores `desired` if the value is `expected`, for which an absent key counts as empty.
    /// Returns the value now stored, or `expected` if there is none.
    pub fn compare_set(&self, key: &[u8], expected: &[u8], desired: &[u8]) -> Result<Vec<u8>> {
        let (expected, desired) = (self.value(key, expected)?, self.value(key, desired)?);
        self.ask(Request::CompareSet(self.key(key)?, expected, desired), Link::value)
    }

    /// Returns whether the key existed.
    pub fn delete_key(&self, key: &[u8]) -> Result<bool> {
        Ok(self.ask(Request::Delete(self.key(key)?), Link::number)? == 1)
    }

    /// The number of keys on the server, under any prefix.
    pub fn num_keys(&self) -> Result<usize> {
        self.ask(Request::NumKeys, Link::count)
    }

    /// The keys under this client's prefix, in no order.
    pub fn list_keys(&self) -> Result<Vec<String>> {
        let keys = self.ask(Request::ListKeys, |link| link.count().and_then(|n| link.values(n)))?;
        let own = keys.iter().filter_map(|key| key.strip_prefix(&*self.client.prefix));
        Ok(own.map(|key| String::from_utf8_lossy(key).into()).collect())
    }

    /// Puts a value at the back of a queue.
    pub fn queue_push(&self, key: &[u8], value: &[u8]) -> Result<()> {
        self.tell(Request::Push(self.key(key)?, self.value(key, value)?))
    }

    /// Takes the oldest value of a queue, waiting for one if `block`.
    pub fn queue_pop(&self, key: &[u8], block: bool) -> Result<Vec<u8>> {
        let key = self.key(key)?;
        let value = self.exchange(|it| if block { it.take(&key) } else { it.pop(&key) })?;
        value.ok_or_else(|| match block {
            true => self.missing(format!("a value in the queue {}", shown(&key))),
            false => Error::QueueEmpty(shown(&key)),
        })
    }

    /// The number of values in a queue.
    pub fn queue_len(&self, key: &[u8]) -> Result<usize> {
        self.ask(Request::QueueLen(self.key(key)?), Link::count)
    }

    /// Adds 1 to the key, and waits until it reaches `ranks`. The count is never reset.
    pub fn barrier(&self, key: &[u8], ranks: i64) -> Result<()> {
        self.gather(self.key(key)?, ranks, |key| format!("the barrier {}", shown(key)))
    }

    fn gather(&self, key: Key, expected: i64, place: fn(&[u8]) -> String) -> Result<()> {
        let too_few = self.exchange(|exchange| {
            let passed = exchange.wait(&Request::Barrier(key.clone(), expected), |_| Ok(()))?;
            passed.is_none().then(|| exchange.arrivals(&key)).transpose()
        })?;
        // The last rank may have come just after the cancellation. It has then passed, as may we.
        let Some(came) = too_few.filter(|&came| came < expected) else { return Ok(()) };
        let timeout = self.deadline.clients.allowed();
        Err(Error::TooFew { timeout, place: place(&key), came, expected })
    }

    fn wait_with<T>(
        &self,
        keys: &[&[u8]],
        wait: impl FnOnce(&mut Exchange<'a>, &[Key]) -> Result<Option<T>>,
    ) -> Result<T> {
        let keys = self.keys(keys)?;
        self.exchange(|exchange| match wait(exchange, &keys)? {
            Some(result) => Ok(Ok(result)),
            None => Ok(Err(self.missing(exchange.missing(&keys)?))),
        })?
    }

    fn missing(&self, missing: String) -> Error {
        Error::Missing { timeout: self.deadline.clients.allowed(), missing }
    }

    fn tell(&self, request: Ask) -> Result<()> {
        self.exchange(|exchange| exchange.send(&request))
    }

    fn ask<T>(&self, request: Ask, read: impl FnOnce(&mut Link<'a>) -> Result<T>) -> Result<T> {
        self.exchange(|exchange| exchange.ask(&request, read))
    }

    fn exchange<T>(&self, body: impl FnOnce(&mut Exchange<'a>) -> Result<T>) -> Result<T> {
        Exchange::run(self.client, self.deadline, body)
    }

    fn key(&self, key: &[u8]) -> Result<Key> {
        let on_the_wire = match self.client.remote.dialect() {
            Dialect::Ringlet => MAX_KEY_BYTES,
            Dialect::Torch => TORCH_MAX_KEY_BYTES,
        };
        let limit = on_the_wire.saturating_sub(self.client.prefix.len());
        if key.len() > limit {
            let what = format!("the length in bytes of the key {}", shown(key));
            return Err(Error::TooLarge { what, size: key.len(), limit, remedy: "shorten it" });
        }
        Ok([&self.client.prefix, key].concat())
    }

    fn keys(&self, keys: &[&[u8]]) -> Result<Vec<Key>> {
        let (size, limit) = (keys.len(), MAX_KEYS);
        if size > limit {
            let what = "the number of keys in one call".into();
            return Err(Error::TooLarge { what, size, limit, remedy: "make several calls" });
        }
        keys.iter().map(|key| self.key(key)).collect()
    }

    fn value<'v>(&self, key: &[u8], value: &'v [u8]) -> Result<&'v [u8]> {
        let (limit, remedy) = match self.client.remote.dialect() {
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

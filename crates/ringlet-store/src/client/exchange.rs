//! One call's use of a link: asking, waiting, and finding out why a wait expired.

use std::slice;

use ringlet_work::Backoff;

use super::Client;
use super::deadline::CallDeadline;
use super::link::{Link, OUT_OF_TURN};
use super::pool::Turn;
use crate::error::{Error, Result};
use crate::protocol::{Dialect, Key, Request, Status, counter, shown};

/// The most missing keys that a timeout names.
const NAMED_KEYS: usize = 16;
/// How many keys are checked in one round trip to find them.
const CHECKED_AT_ONCE: usize = 1024;

pub(super) type Ask<'v> = Request<&'v [u8]>;

pub(super) struct Exchange<'a> {
    turn: Turn<'a>,
    link: Link<'a>,
    has_sent_pop: bool,
}

impl<'a> Exchange<'a> {
    /// Runs `body` on a connection. One that is left out of step is closed, which also ends its
    /// wait on the server, and the next call opens another.
    pub fn run<T>(
        client: &'a Client,
        mut deadline: CallDeadline<'a>,
        body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let (turn, link) = match client.pool.take_turn(&mut deadline)? {
            (turn, Some(connection)) => (turn, Link { connection, deadline }),
            (turn, None) => (turn, client.remote.link(deadline)?),
        };
        let mut this = Self { turn, link, has_sent_pop: false };
        let outcome = body(&mut this);
        let is_ours = this.link.connection.dialect == Dialect::Ringlet;
        match outcome {
            Ok(_) | Err(Error::Refused(_)) => this.turn.finish(this.link.connection),
            Err(lost @ Error::Lost(_)) if !is_ours => return Err(Error::LostByTorch(lost.into())),
            // The server may yet pop a value that nobody will read.
            Err(_) if is_ours && this.has_sent_pop => _ = this.send(&Request::Requeue),
            Err(_) => {}
        }
        outcome
    }

    pub fn send(&mut self, request: &Ask) -> Result<()> {
        self.link.send(slice::from_ref(request))?;
        self.has_sent_pop |= matches!(request, Request::Pop(_) | Request::Take(_));
        Ok(())
    }

    /// Sends a request that the server answers at once, and reads its result with `read`.
    pub fn ask<T>(
        &mut self,
        request: &Ask,
        read: impl FnOnce(&mut Link<'a>) -> Result<T>,
    ) -> Result<T> {
        self.send(request)?;
        self.link.begin_reply()?;
        read(&mut self.link)
    }

    /// Sends a request that may wait for other clients. `None` means that time ran out.
    pub fn wait<T>(
        &mut self,
        request: &Ask,
        read: impl FnOnce(&mut Link<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        if self.link.connection.unconfirmed && self.link.connection.dialect == Dialect::Torch {
            self.ask(&Request::Ping(0), Link::array::<4>)?;
        }
        self.send(request)?;
        // With unconfirmed writes, our server answers at once, if only to say that we wait.
        let mut status = Status::Parked;
        if self.link.connection.unconfirmed {
            status = self.link.status()?;
        }
        self.turn.give_up();
        let mut cancelled = false;
        if status == Status::Parked {
            match self.link.await_reply(self.link.deadline.clients) {
                Err(Error::Silent(_)) => cancelled = true,
                other => other?,
            }
            self.link.deadline.extend();
            if cancelled {
                self.send(&Request::Cancel)?;
            }
            status = self.status_after(cancelled)?;
        }
        match status {
            Status::Cancelled if cancelled => Ok(None),
            Status::Done => {
                // A wake-up that beat the cancellation counts: it may hold a queue's value.
                let result = read(&mut self.link)?;
                if cancelled {
                    self.link.expect(Status::Cancelled)?;
                }
                Ok(Some(result))
            }
            _ => Err(OUT_OF_TURN),
        }
    }

    /// A refusal leaves the link in use, so the answer to a cancellation must not stay unread.
    fn status_after(&mut self, cancelled: bool) -> Result<Status> {
        let status = self.link.status();
        if cancelled && matches!(status, Err(Error::Refused(_))) {
            self.link.expect(Status::Cancelled)?;
        }
        status
    }

    pub fn wait_for(&mut self, keys: &[Key]) -> Result<Option<()>> {
        self.wait(&Request::Wait(keys.to_vec()), |_| Ok(()))
    }

    pub fn fetch(&mut self, keys: &[Key]) -> Result<Option<Vec<Vec<u8>>>> {
        let read = |link: &mut Link| link.values(keys.len());
        if self.link.connection.dialect == Dialect::Ringlet {
            return self.wait(&Request::Fetch(keys.to_vec()), read);
        }
        // torch's server would leave a request for no keys unanswered.
        if keys.is_empty() {
            return Ok(Some(Vec::new()));
        }
        // It sends an absent value as an empty one. Any other needs no wait.
        if let [key] = keys {
            let value = self.ask(&Request::Get(key.clone()), Link::value)?;
            if !value.is_empty() {
                return Ok(Some(vec![value]));
            }
        }
        let request = Request::MultiGet(keys.to_vec());
        self.wait_for(keys)?.map(|()| self.ask(&request, read)).transpose()
    }

    pub fn pop(&mut self, key: &Key) -> Result<Option<Vec<u8>>> {
        let read = |link: &mut Link| (link.count()? > 0).then(|| link.value()).transpose();
        self.ask(&Request::Pop(key.clone()), read)
    }

    pub fn take(&mut self, key: &Key) -> Result<Option<Vec<u8>>> {
        if self.link.connection.dialect == Dialect::Ringlet {
            return self.wait(&Request::Take(key.clone()), Link::value);
        }
        if let Some(value) = self.pop(key)? {
            return Ok(Some(value));
        }
        // A rival may be quicker, or what ends the wait may be a plain key of the same name.
        self.link.deadline.retry(Backoff::PROMPT, || {
            self.wait_for(slice::from_ref(key))?.map_or(Ok(None), |()| self.pop(key))
        })
    }

    /// The counter under `key`.
    pub fn arrivals(&mut self, key: &Key) -> Result<i64> {
        Ok(counter(&self.ask(&Request::Get(key.clone()), Link::value)?).unwrap_or(0))
    }

    /// Names the keys that do not exist.
    pub fn missing(&mut self, keys: &[Key]) -> Result<String> {
        let mut missing = Vec::new();
        for batch in keys.chunks(CHECKED_AT_ONCE) {
            let checks: Vec<_> =
                batch.iter().map(|key| Request::Check(vec![key.clone()])).collect();
            self.link.deadline.extend();
            self.link.send(&checks)?;
            for key in batch {
                self.link.begin_reply()?;
                if self.link.array()? != [0] {
                    missing.push(key);
                }
            }
        }
        let names: Vec<_> = missing.iter().take(NAMED_KEYS).map(|key| shown(key)).collect();
        Ok(match missing.len() {
            0 => "keys that came just too late".into(),
            1 => format!("the key {}", names[0]),
            2..=NAMED_KEYS => format!("the keys {}", names.join(", ")),
            all => format!("the keys {} and {} more", names.join(", "), all - NAMED_KEYS),
        })
    }
}

//! One call's use of a link: asking, waiting, and finding out why a wait expired.

use std::slice;
use std::time::Duration;

use super::deadline::{CallDeadline, WaitEnd};
use super::link::{Link, LinkError, Outcome};
use super::pool::Turn;
use crate::protocol::{Dialect, Key, Request, Status, counter, shown};

/// The most missing keys that a timeout names.
const NAMED_KEYS: usize = 16;
/// How many keys are checked in one round trip to find them.
const CHECKED_AT_ONCE: usize = 1024;
const RIVAL_PAUSE: Duration = Duration::from_millis(1);

pub(super) type Ask<'v> = Request<&'v [u8]>;

pub(super) struct Call<'a, 'p> {
    pub turn: Turn<'a>,
    pub link: Link,
    pub call_deadline: &'a mut CallDeadline<'p>,
}

impl Call<'_, '_> {
    pub fn send(&mut self, request: &Ask) -> Outcome<()> {
        self.link.send(slice::from_ref(request), self.call_deadline)
    }

    /// Sends a request that the server answers at once, and reads its result with `read`.
    pub fn ask<T>(
        &mut self,
        request: &Ask,
        read: impl FnOnce(&mut Link, &mut CallDeadline) -> Outcome<T>,
    ) -> Outcome<T> {
        self.send(request)?;
        self.link.begin_reply(self.call_deadline)?;
        read(&mut self.link, self.call_deadline)
    }

    /// Sends a request that may wait for other clients. `None` means that time ran out.
    pub fn wait<T>(
        &mut self,
        request: &Ask,
        read: impl FnOnce(&mut Link, &mut CallDeadline) -> Outcome<T>,
    ) -> Outcome<Option<T>> {
        if self.link.unconfirmed && self.link.dialect == Dialect::Torch {
            self.ask(&Request::Ping(0), Link::array::<4>)?;
        }
        self.send(request)?;
        // With unconfirmed writes, our server answers at once, if only to say that we wait.
        let mut status = Status::Parked;
        if self.link.unconfirmed {
            status = self.link.status(self.call_deadline)?;
        }
        self.turn.give_up();
        let mut cancelled = false;
        if status == Status::Parked {
            match self.link.await_reply(self.call_deadline.deadline(), self.call_deadline) {
                Err(LinkError::Stopped(WaitEnd::Expired)) => cancelled = true,
                other => other?,
            }
            self.call_deadline.extend();
            if cancelled {
                self.send(&Request::Cancel)?;
            }
            status = self.status_after(cancelled)?;
        }
        match status {
            Status::Cancelled if cancelled => Ok(None),
            Status::Done => {
                // A wake-up that beat the cancellation counts: it may hold a queue's value.
                let result = read(&mut self.link, self.call_deadline)?;
                if cancelled {
                    self.link.expect(Status::Cancelled, self.call_deadline)?;
                }
                Ok(Some(result))
            }
            _ => Err(LinkError::Malformed("a reply out of turn")),
        }
    }

    /// A refusal leaves the link in use, so the answer to a cancellation must not stay unread.
    fn status_after(&mut self, cancelled: bool) -> Outcome<Status> {
        let status = self.link.status(self.call_deadline);
        if cancelled && matches!(status, Err(LinkError::Refused(_))) {
            self.link.expect(Status::Cancelled, self.call_deadline)?;
        }
        status
    }

    pub fn wait_for(&mut self, keys: &[Key]) -> Outcome<Option<()>> {
        self.wait(&Request::Wait(keys.to_vec()), |_, _| Ok(()))
    }

    pub fn fetch(&mut self, keys: &[Key]) -> Outcome<Option<Vec<Vec<u8>>>> {
        let read = |link: &mut Link, call_deadline: &mut CallDeadline| {
            link.values(keys.len(), call_deadline)
        };
        if self.link.dialect == Dialect::Ringlet {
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

    pub fn pop(&mut self, key: &Key) -> Outcome<Option<Vec<u8>>> {
        self.ask(&Request::Pop(key.clone()), |link, call_deadline| {
            (link.count(call_deadline)? > 0).then(|| link.value(call_deadline)).transpose()
        })
    }

    pub fn take(&mut self, key: &Key) -> Outcome<Option<Vec<u8>>> {
        if self.link.dialect == Dialect::Ringlet {
            return self.wait(&Request::Take(key.clone()), Link::value);
        }
        let mut value = self.pop(key)?;
        while value.is_none() && self.wait_for(slice::from_ref(key))?.is_some() {
            value = self.pop(key)?;
            // A rival was quicker, or what ended the wait is a plain key of the same name.
            match value.is_none().then(|| self.call_deadline.sleep(RIVAL_PAUSE)) {
                Some(Err(WaitEnd::Expired)) => break,
                Some(slept) => slept?,
                None => {}
            }
        }
        Ok(value)
    }

    /// The counter under `key`.
    pub fn arrivals(&mut self, key: &Key) -> Outcome<i64> {
        Ok(counter(&self.ask(&Request::Get(key.clone()), Link::value)?).unwrap_or(0))
    }

    /// Names the keys that do not exist.
    pub fn missing(&mut self, keys: &[Key]) -> Outcome<String> {
        let mut missing = Vec::new();
        for batch in keys.chunks(CHECKED_AT_ONCE) {
            let checks: Vec<_> =
                batch.iter().map(|key| Request::Check(vec![key.clone()])).collect();
            self.call_deadline.extend();
            self.link.send(&checks, self.call_deadline)?;
            for key in batch {
                self.link.begin_reply(self.call_deadline)?;
                if self.link.array(self.call_deadline)? != [0] {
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

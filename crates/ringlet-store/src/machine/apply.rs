//! What each request does to the table, and whom it wakes.

use super::table::Refusal;
use super::waits::{Interest, Owed, Released, cost_of_wait};
use super::{ClientId, LEAST_ROOM, Machine, Replies};
use crate::protocol::{Dialect, Key, Request, Status};

impl Machine {
    /// Either carries out the request and writes its reply, or changes nothing.
    pub(super) fn apply(&mut self, client: ClientId, request: Request) -> Result<(), Refusal> {
        match request {
            Request::Set(key, value) => {
                self.table.set(&key, value)?;
                self.written(&key);
            }
            Request::Append(key, tail) => {
                self.table.append(&key, tail)?;
                self.written(&key);
            }
            Request::MultiSet(pairs) => {
                self.table.set_all(pairs)?.iter().for_each(|key| self.written(key));
            }
            Request::Push(key, value) => {
                self.table.push(&key, value)?;
                self.offer(&key);
            }
            Request::CompareSet(key, expected, desired) => {
                self.compare_set(client, &key, expected, desired)?;
            }
            Request::Add(key, delta) => {
                let sum = self.add(&key, delta)?;
                self.sessions[client].reply().number(sum);
            }
            Request::Barrier(key, size) => {
                let passed = self.add(&key, 1)? >= size;
                let missing = if passed { Vec::new() } else { vec![key] };
                self.wait(client, Interest::Count(size), missing, Owed::Nothing);
            }
            Request::Wait(mut keys) => {
                let may_pop = self.sessions[client].dialect == Dialect::Torch && keys.len() == 1;
                let interest = if may_pop { Interest::ExistsOrTurn } else { Interest::Exists };
                keys.retain(|key| !self.table.exists(key));
                self.check_room_to_wait(&keys)?;
                self.wait(client, interest, keys, Owed::Nothing);
            }
            Request::Fetch(keys) => {
                self.check_room_to_wait(&keys)?;
                self.settle(client, Owed::Values(keys));
            }
            Request::Pop(key) => {
                let (len, value) = (self.table.queue_len(&key), self.table.pop(&key));
                let session = &mut self.sessions[client];
                value.iter().fold(session.reply().count(len), Replies::value);
                session.note_pop(&key, value);
            }
            Request::Requeue => {
                self.waits.cancel(client);
                if let Some((key, value)) = self.sessions[client].popped.take() {
                    self.table.put_back(&key, value);
                    self.offer(&key);
                }
            }
            Request::Take(key) => self.settle(client, Owed::Oldest(key)),
            Request::Cancel => {
                self.waits.cancel(client);
                self.sessions[client].status(Status::Cancelled);
            }
            request => self.look_up(client, request),
        }
        Ok(())
    }

    /// Answers a request that cannot fail, wait or wake anyone.
    fn look_up(&mut self, client: ClientId, request: Request) {
        let table = &mut self.table;
        let reply = self.sessions[client].reply();
        match request {
            Request::Get(key) => reply.value_or_empty(table.get(&key)),
            Request::MultiGet(keys) => {
                keys.iter().fold(reply, |out, key| out.value_or_empty(table.get(key)))
            }
            Request::Check(keys) => {
                reply.raw(&[u8::from(keys.iter().any(|key| !table.exists(key)))])
            }
            Request::NumKeys => reply.count(table.keys().len()),
            Request::ListKeys => {
                table.keys().fold(reply.count(table.keys().len()), |out, key| out.field(key))
            }
            Request::Delete(key) => reply.count(table.delete(&key).into()),
            Request::QueueLen(key) => reply.count(table.queue_len(&key)),
            Request::Ping(nonce) => reply.raw(&nonce.to_le_bytes()),
            _ => unreachable!("`check_turn` and `apply` deal with every other request"),
        };
    }

    fn compare_set(
        &mut self,
        client: ClientId,
        key: &[u8],
        expected: Vec<u8>,
        desired: Vec<u8>,
    ) -> Result<(), Refusal> {
        let matches = self.table.get(key).map_or(expected.is_empty(), |value| **value == expected);
        if matches {
            self.table.set(key, desired)?;
        }
        // For a key that stays absent, torch answers with the expected value.
        self.sessions[client].reply().value(self.table.get(key).unwrap_or(&expected.into()));
        if matches {
            self.written(key);
        }
        Ok(())
    }

    fn add(&mut self, key: &[u8], delta: i64) -> Result<i64, Refusal> {
        let sum = self.table.add(key, delta)?;
        self.written(key);
        let released = self.waits.counted(key, sum);
        self.wake(released);
        Ok(sum)
    }

    /// Wakes those who wait for a queue to exist, and the next in line for its value.
    fn offer(&mut self, key: &[u8]) {
        let mut released = self.waits.pushed(key);
        if let Some((client, owed)) = self.waits.next_in_line(key) {
            let session = &mut self.sessions[client];
            session.turn_at = (session.dialect == Dialect::Torch).then(|| key.into());
            released.push((client, owed));
        }
        self.wake(released);
    }

    /// A client that was woken for a value and does not pop it must not hold up those behind it.
    pub(super) fn pass_turn_on(&mut self, client: ClientId, next: Option<&Request>) {
        let Some(key) = self.sessions[client].turn_at.take() else { return };
        let pops = matches!(next, Some(Request::Pop(popped)) if *popped == key);
        if !pops && self.table.queue_len(&key) > 0 {
            self.offer(&key);
        }
    }

    fn written(&mut self, key: &[u8]) {
        let released = self.waits.written(key);
        self.wake(released);
    }

    fn wake(&mut self, released: Released) {
        for (client, owed) in released {
            self.settle(client, owed);
            self.woken.push_back(client);
        }
    }

    /// Sends what is owed, or waits for it: a key seen earlier may have been deleted since.
    fn settle(&mut self, client: ClientId, owed: Owed) {
        let session = &mut self.sessions[client];
        match &owed {
            Owed::Nothing => _ = session.status(Status::Done),
            Owed::Values(keys) => {
                let missing = keys.iter().filter(|key| !self.table.exists(key));
                let missing: Vec<_> = missing.cloned().collect();
                if !missing.is_empty() {
                    return self.wait(client, Interest::Exists, missing, owed);
                }
                keys.iter()
                    .fold(session.reply(), |out, key| out.value_or_empty(self.table.get(key)));
            }
            Owed::Oldest(key) => match self.table.pop(key) {
                Some(value) => {
                    session.reply().value(&value);
                    session.note_pop(key, Some(value));
                }
                None => self.wait(client, Interest::Turn, vec![key.clone()], owed),
            },
        }
    }

    /// A wait for one key is always taken: it costs little more than its connection does.
    fn check_room_to_wait(&self, keys: &[Key]) -> Result<(), Refusal> {
        let (used, limit) = (self.waits.bytes(), self.table.limit().max(LEAST_ROOM));
        let fits = keys.len() <= 1 || used + cost_of_wait(keys) <= limit;
        if fits || keys.iter().all(|key| self.table.exists(key)) {
            return Ok(());
        }
        Err(Refusal::TooManyWaits { keys: keys.len(), used, limit })
    }

    fn wait(&mut self, client: ClientId, interest: Interest, missing: Vec<Key>, owed: Owed) {
        if missing.is_empty() {
            return self.settle(client, owed);
        }
        self.waits.park(client, interest, missing, owed);
        let session = &mut self.sessions[client];
        if session.dialect == Dialect::Ringlet && session.unconfirmed {
            session.status(Status::Parked);
        }
    }
}

//! Bytes to requests, however the bytes are split.
//!
//! Steps: the opcode picks a list of fields. Each is a number, or a length and that many bytes.
//!   When the last is complete, the parts become a [`Request`].
//! Cost: each byte is looked at and copied once, so a request that trickles in costs no more.
//! Safe: a length is checked against its limit when it arrives, and never reserves memory: a
//!   buffer is at most twice the bytes received. A request with no room is read and dropped, so
//!   the stream stays in step.

use std::mem;

use super::{Key, MAX_KEY_BYTES, MAX_KEYS, MAX_VALUE_BYTES, Request, op};

/// Why a stream cannot be read any further.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// No request starts with this byte.
    #[error("the unknown opcode {0}")]
    Opcode(u8),
    /// A length or a count is over its limit.
    #[error("a claim of {claimed} {what}, over the limit of {limit}")]
    #[allow(missing_docs)]
    Limit { what: &'static str, claimed: u64, limit: usize },
}

/// A request that has been read to its end.
#[derive(Debug, PartialEq, Eq)]
pub enum Decoded {
    /// All of it.
    Whole(Request),
    /// It outgrew its room. Only its kind and its first key remain.
    Dropped(Request, Key),
}

#[derive(Clone, Copy, Debug)]
enum Field {
    /// So many bytes, with no length in front.
    Fixed(usize),
    Key,
    Value,
    /// How many times the fields after it occur.
    Count,
}

fn fields(opcode: u8) -> Result<&'static [Field], Malformed> {
    use Field::{Count, Fixed, Key, Value};
    Ok(match opcode {
        op::NUM_KEYS | op::CANCEL | op::LIST_KEYS | op::REQUEUE => &[],
        op::VALIDATE | op::PING => &[Fixed(4)],
        op::GET | op::DELETE | op::POP | op::QUEUE_LEN | op::TAKE => &[Key],
        op::ADD | op::BARRIER => &[Key, Fixed(8)],
        op::SET | op::APPEND | op::PUSH => &[Key, Value],
        op::COMPARE_SET => &[Key, Value, Value],
        op::CHECK | op::WAIT | op::MULTI_GET | op::FETCH => &[Count, Key],
        op::MULTI_SET => &[Count, Key, Value],
        _ => return Err(Malformed::Opcode(opcode)),
    })
}

/// Reads the requests of one connection.
#[derive(Debug, Default)]
pub struct Decoder(Option<Partial>);

impl Decoder {
    /// Consumes `input` up to the end of one request, or all of it if none ends there.
    ///
    /// `room` is how many bytes the request may hold in all.
    pub fn decode(&mut self, input: &mut &[u8], room: usize) -> Result<Option<Decoded>, Malformed> {
        let partial = match &mut self.0 {
            Some(partial) => partial,
            None => match input.split_off_first() {
                Some(&opcode) => self.0.insert(Partial::new(opcode)?),
                None => return Ok(None),
            },
        };
        while let Some(field) = partial.next_field() {
            if !partial.read(field, input, room)? {
                return Ok(None);
            }
        }
        Ok(self.0.take().map(Partial::finish))
    }

    /// The bytes that the unfinished request holds.
    pub fn held(&self) -> usize {
        self.0.as_ref().map_or(0, |partial| partial.held)
    }
}

#[derive(Debug, Default)]
struct Partial {
    opcode: u8,
    /// The fields repeat until `done` reaches `total`.
    fields: &'static [Field],
    done: usize,
    total: usize,
    /// The last length, count or fixed field, and how much of the next has come.
    number: [u8; 8],
    number_len: usize,
    /// The bytes still to come of a key or value whose length is known.
    missing: Option<usize>,
    current: Vec<u8>,
    parts: Vec<Vec<u8>>,
    held: usize,
    dropped: bool,
}

impl Partial {
    fn new(opcode: u8) -> Result<Self, Malformed> {
        let fields = fields(opcode)?;
        Ok(Self { opcode, fields, total: fields.len(), ..Self::default() })
    }

    fn next_field(&self) -> Option<Field> {
        (self.done < self.total).then(|| self.fields[self.done % self.fields.len()])
    }

    /// Returns whether the field is complete.
    fn read(&mut self, field: Field, input: &mut &[u8], room: usize) -> Result<bool, Malformed> {
        let (what, limit) = match field {
            Field::Fixed(len) => {
                let complete = self.read_number(len, input);
                self.done += usize::from(complete);
                return Ok(complete);
            }
            Field::Count => {
                let Some(count) = self.read_size(input, "keys", MAX_KEYS)? else {
                    return Ok(false);
                };
                self.fields = &self.fields[1..];
                self.total = count * self.fields.len();
                return Ok(true);
            }
            Field::Key => ("bytes of key", MAX_KEY_BYTES),
            Field::Value => ("bytes of value", MAX_VALUE_BYTES),
        };
        if self.missing.is_none() {
            self.missing = self.read_size(input, what, limit)?;
        }
        Ok(self.missing.is_some_and(|missing| self.read_bytes(missing, input, room)))
    }

    fn read_number(&mut self, len: usize, input: &mut &[u8]) -> bool {
        let bytes = take(input, len - self.number_len);
        self.number[self.number_len..][..bytes.len()].copy_from_slice(bytes);
        self.number_len += bytes.len();
        let complete = self.number_len == len;
        if complete {
            self.number_len = 0;
        }
        complete
    }

    fn read_size(
        &mut self,
        input: &mut &[u8],
        what: &'static str,
        limit: usize,
    ) -> Result<Option<usize>, Malformed> {
        if !self.read_number(size_of::<u64>(), input) {
            return Ok(None);
        }
        match u64::from_le_bytes(self.number) {
            claimed if claimed > limit as u64 => Err(Malformed::Limit { what, claimed, limit }),
            size => Ok(Some(size as usize)),
        }
    }

    fn read_bytes(&mut self, missing: usize, input: &mut &[u8], room: usize) -> bool {
        let bytes = take(input, missing);
        if !self.dropped && !self.keep(bytes, missing, room) {
            self.dropped = true;
            self.current = Vec::new();
            self.parts.truncate(1);
            self.parts.shrink_to_fit();
            self.held = 0;
        }
        self.missing = Some(missing - bytes.len()).filter(|&missing| missing > 0);
        if self.missing.is_some() {
            return false;
        }
        self.done += 1;
        if !self.dropped {
            self.parts.push(mem::take(&mut self.current));
        }
        true
    }

    /// Returns whether there was room. The buffer doubles, but never past the field's end.
    fn keep(&mut self, bytes: &[u8], missing: usize, room: usize) -> bool {
        // A field's length counts too, or any number of empty keys would fit in no room.
        let cost = bytes.len() + if bytes.len() == missing { size_of::<u64>() } else { 0 };
        if self.held + cost > room {
            return false;
        }
        self.held += cost;
        if self.current.is_empty() {
            self.current = bytes.to_vec();
            return true;
        }
        if self.current.capacity() - self.current.len() < bytes.len() {
            let growth = self.current.len().clamp(bytes.len(), missing);
            if self.current.try_reserve_exact(growth).is_err() {
                return false;
            }
        }
        self.current.extend_from_slice(bytes);
        true
    }

    fn finish(mut self) -> Decoded {
        let dropped = self.dropped.then(|| self.parts.pop().unwrap_or_default());
        let mut parts = mem::take(&mut self.parts).into_iter();
        let pairs = parts.len().div_ceil(2);
        let number = i64::from_le_bytes(self.number);
        let mut part = || parts.next().unwrap_or_default();
        let request = match self.opcode {
            op::VALIDATE => Request::Validate(number as u32),
            op::SET => Request::Set(part(), part()),
            op::COMPARE_SET => Request::CompareSet(part(), part(), part()),
            op::GET => Request::Get(part()),
            op::ADD => Request::Add(part(), number),
            op::CHECK => Request::Check(parts.collect()),
            op::WAIT => Request::Wait(parts.collect()),
            op::NUM_KEYS => Request::NumKeys,
            op::DELETE => Request::Delete(part()),
            op::APPEND => Request::Append(part(), part()),
            op::MULTI_GET => Request::MultiGet(parts.collect()),
            op::MULTI_SET => Request::MultiSet((0..pairs).map(|_| (part(), part())).collect()),
            op::CANCEL => Request::Cancel,
            op::PING => Request::Ping(number as u32),
            op::PUSH => Request::Push(part(), part()),
            op::POP => Request::Pop(part()),
            op::QUEUE_LEN => Request::QueueLen(part()),
            op::LIST_KEYS => Request::ListKeys,
            op::BARRIER => Request::Barrier(part(), number),
            op::REQUEUE => Request::Requeue,
            op::FETCH => Request::Fetch(parts.collect()),
            op::TAKE => Request::Take(part()),
            opcode => unreachable!("`fields` refuses the opcode {opcode}"),
        };
        match dropped {
            Some(key) => Decoded::Dropped(request, key),
            None => Decoded::Whole(request),
        }
    }
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    taken
}

//! Requests to bytes.

use super::{Key, Request, op};

/// A value longer than this is sent from where it lies.
const COPIED_BYTES: usize = 16 << 10;

/// One or more encoded requests.
#[derive(Debug, Default)]
pub struct Frame<'a> {
    bytes: Vec<u8>,
    /// Long values, each with the offset in `bytes` at which it belongs.
    borrowed: Vec<(usize, &'a [u8])>,
}

impl<'a> Frame<'a> {
    /// Encodes the requests back to back.
    pub fn of<V: AsRef<[u8]> + 'a>(requests: impl IntoIterator<Item = &'a Request<V>>) -> Self {
        let mut frame = Self { bytes: Vec::with_capacity(256), borrowed: Vec::new() };
        for request in requests {
            frame.request(request);
        }
        frame
    }

    /// The bytes to send, in order.
    pub fn pieces(&self) -> Vec<&[u8]> {
        let mut pieces = Vec::with_capacity(2 * self.borrowed.len() + 1);
        let mut start = 0;
        for &(offset, value) in &self.borrowed {
            pieces.extend([&self.bytes[start..offset], value]);
            start = offset;
        }
        if start < self.bytes.len() {
            pieces.push(&self.bytes[start..]);
        }
        pieces
    }

    fn request<V: AsRef<[u8]>>(&mut self, request: &'a Request<V>) -> &mut Self {
        match request {
            Request::Validate(magic) => self.op(op::VALIDATE).raw(&magic.to_le_bytes()),
            Request::Set(key, value) => self.op(op::SET).field(key).field(value),
            Request::CompareSet(key, expected, desired) => {
                self.op(op::COMPARE_SET).field(key).field(expected).field(desired)
            }
            Request::Get(key) => self.op(op::GET).field(key),
            Request::Add(key, delta) => self.op(op::ADD).field(key).raw(&delta.to_le_bytes()),
            Request::Check(keys) => self.op(op::CHECK).keys(keys),
            Request::Wait(keys) => self.op(op::WAIT).keys(keys),
            Request::NumKeys => self.op(op::NUM_KEYS),
            Request::Delete(key) => self.op(op::DELETE).field(key),
            Request::Append(key, value) => self.op(op::APPEND).field(key).field(value),
            Request::MultiGet(keys) => self.op(op::MULTI_GET).keys(keys),
            Request::MultiSet(pairs) => {
                self.op(op::MULTI_SET).count(pairs.len());
                pairs.iter().fold(self, |frame, (key, value)| frame.field(key).field(value))
            }
            Request::Cancel => self.op(op::CANCEL),
            Request::Ping(nonce) => self.op(op::PING).raw(&nonce.to_le_bytes()),
            Request::Push(key, value) => self.op(op::PUSH).field(key).field(value),
            Request::Pop(key) => self.op(op::POP).field(key),
            Request::QueueLen(key) => self.op(op::QUEUE_LEN).field(key),
            Request::ListKeys => self.op(op::LIST_KEYS),
            Request::Barrier(key, size) => self.op(op::BARRIER).field(key).raw(&size.to_le_bytes()),
            Request::Requeue => self.op(op::REQUEUE),
            Request::Fetch(keys) => self.op(op::FETCH).keys(keys),
            Request::Take(key) => self.op(op::TAKE).field(key),
        }
    }

    fn op(&mut self, opcode: u8) -> &mut Self {
        self.raw(&[opcode])
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    fn count(&mut self, count: usize) -> &mut Self {
        self.raw(&(count as u64).to_le_bytes())
    }

    fn field(&mut self, field: &'a impl AsRef<[u8]>) -> &mut Self {
        let field = field.as_ref();
        self.count(field.len());
        if field.len() <= COPIED_BYTES {
            return self.raw(field);
        }
        self.borrowed.push((self.bytes.len(), field));
        self
    }

    fn keys(&mut self, keys: &'a [Key]) -> &mut Self {
        keys.iter().fold(self.count(keys.len()), Self::field)
    }
}

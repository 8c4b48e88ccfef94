//! Requests to bytes.

use super::{Key, Request, SendQueue, op};

/// One or more encoded requests.
pub type Frame<'a> = SendQueue<&'a [u8], { 16 << 10 }>;

impl<'a> Frame<'a> {
    /// Encodes the requests back to back.
    pub fn of<V: AsRef<[u8]>>(requests: &'a [Request<V>]) -> Self {
        let mut frame = Self::default();
        requests.iter().fold(&mut frame, Self::request);
        frame
    }

    fn request<V: AsRef<[u8]>>(&mut self, request: &'a Request<V>) -> &mut Self {
        match request {
            Request::Validate(magic) => self.op(op::VALIDATE).raw(&magic.to_le_bytes()),
            Request::Set(key, value) => self.op(op::SET).pair(key, value),
            Request::CompareSet(key, expected, desired) => {
                self.op(op::COMPARE_SET).pair(key, expected).value(&desired.as_ref())
            }
            Request::Get(key) => self.op(op::GET).field(key),
            Request::Add(key, delta) => self.op(op::ADD).field(key).number(*delta),
            Request::Check(keys) => self.op(op::CHECK).keys(keys),
            Request::Wait(keys) => self.op(op::WAIT).keys(keys),
            Request::NumKeys => self.op(op::NUM_KEYS),
            Request::Delete(key) => self.op(op::DELETE).field(key),
            Request::Append(key, value) => self.op(op::APPEND).pair(key, value),
            Request::MultiGet(keys) => self.op(op::MULTI_GET).keys(keys),
            Request::MultiSet(pairs) => {
                self.op(op::MULTI_SET).count(pairs.len());
                pairs.iter().fold(self, |frame, (key, value)| frame.pair(key, value))
            }
            Request::Cancel => self.op(op::CANCEL),
            Request::Ping(nonce) => self.op(op::PING).raw(&nonce.to_le_bytes()),
            Request::Push(key, value) => self.op(op::PUSH).pair(key, value),
            Request::Pop(key) => self.op(op::POP).field(key),
            Request::QueueLen(key) => self.op(op::QUEUE_LEN).field(key),
            Request::ListKeys => self.op(op::LIST_KEYS),
            Request::Barrier(key, size) => self.op(op::BARRIER).field(key).number(*size),
            Request::Requeue => self.op(op::REQUEUE),
            Request::Fetch(keys) => self.op(op::FETCH).keys(keys),
            Request::Take(key) => self.op(op::TAKE).field(key),
        }
    }

    fn op(&mut self, opcode: u8) -> &mut Self {
        self.raw(&[opcode])
    }

    fn pair(&mut self, key: &Key, value: &'a impl AsRef<[u8]>) -> &mut Self {
        self.field(key).value(&value.as_ref())
    }

    fn keys(&mut self, keys: &[Key]) -> &mut Self {
        keys.iter().fold(self.count(keys.len()), |frame, key| frame.field(key))
    }
}

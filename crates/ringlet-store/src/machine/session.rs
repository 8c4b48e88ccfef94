//! What the server remembers of one connection.

use super::Replies;
use super::admit::Stage;
use super::table::{Refusal, Value};
use crate::protocol::{Decoder, Dialect, Key, Status};

#[derive(Debug, Default)]
pub(super) struct Session {
    pub stage: Stage,
    pub dialect: Dialect,
    pub decoder: Decoder,
    pub send_queue: Replies,
    /// Whether writes have come since the last reply.
    pub unconfirmed: bool,
    /// The queue whose push woke this client, which is expected to pop it next.
    pub turn_at: Option<Key>,
    /// What the last request popped, in case the client has given up on it.
    pub popped: Option<(Key, Value)>,
    /// The first write refused since the last reply, and how many were refused after it.
    refused: Option<(Refusal, usize)>,
}

impl Session {
    pub fn status(&mut self, status: Status) -> &mut Replies {
        self.unconfirmed = false;
        self.send_queue.raw(&[status as u8])
    }

    /// Starts a reply that carries a result.
    pub fn reply(&mut self) -> &mut Replies {
        match self.dialect {
            Dialect::Torch => &mut self.send_queue,
            Dialect::Ringlet => self.status(Status::Done),
        }
    }

    /// Only our client can ask for a value to be put back.
    pub fn note_pop(&mut self, key: &[u8], value: Option<Value>) {
        let value = value.filter(|_| self.dialect == Dialect::Ringlet);
        self.popped = value.map(|value| (key.into(), value));
    }

    pub fn refuse(&mut self, reason: &str) {
        self.status(Status::Refused).field(reason.as_bytes());
    }

    /// Keeps the refusal of a write for the next reply.
    pub fn defer(&mut self, refusal: Refusal) {
        match &mut self.refused {
            Some((_, more)) => *more += 1,
            None => self.refused = Some((refusal, 0)),
        }
    }

    /// Replies with the deferred refusal, if there is one.
    pub fn report_deferred(&mut self) -> bool {
        let Some((refusal, more)) = self.refused.take() else { return false };
        let others = if more > 0 { format!(", as were {more} more") } else { String::new() };
        self.refuse(&format!(
            "{refusal}. That was an earlier write, which was dropped{others}; \
             this call was not carried out"
        ));
        true
    }
}

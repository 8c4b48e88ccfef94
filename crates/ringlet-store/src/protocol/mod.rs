//! The wire format: that of torch's `TCPStore`, and an extension of it.
//!
//! A request is an opcode and its fields, with no frame length. Integers are little-endian. A
//! key or a value is a `u64` length and the bytes; a list is a `u64` count and the items.
//!
//! A ringlet client opens with a GET of [`HELLO_KEY`], which no user can name. torch's server
//! answers with an empty value, and the connection stays in [`Dialect::Torch`]. Ours answers with
//! a [`Greeting`]. If that requires a token, the bytes of a [`ringlet_work::handshake`] follow.
//! From there on both speak [`Dialect::Ringlet`]:
//! - Every reply starts with a [`Status`] byte. For WAIT, BARRIER and CANCEL_WAIT that byte is
//!   the whole reply, just as it is for torch.
//! - A refused write, which has no reply, is reported in place of the next request that has one.
//!   That request is not carried out, so no result is lost.
//! - A request that has to wait, and follows writes that no reply has confirmed, first gets
//!   [`Status::Parked`]. The client may then go on over another connection without overtaking
//!   those writes.
//! - Three more requests exist: [`Request::Fetch`], [`Request::Take`] and [`Request::Requeue`].

mod decode;
mod encode;
mod send_queue;

pub use decode::{Decoded, Decoder, Malformed};
pub use encode::Frame;
pub use send_queue::SendQueue;

use std::time::Duration;

/// The longest key on the wire, where a user's key has one `/` in front.
pub const MAX_KEY_BYTES: usize = 1 + (8 << 10);
/// The longest value.
pub const MAX_VALUE_BYTES: usize = 256 << 20;
/// The most keys in one request.
pub const MAX_KEYS: usize = 128 << 10;
/// The field of VALIDATE.
pub const MAGIC: u32 = 0x3C85_F7CE;
/// The key whose GET asks for the extension. A later version would ask for another key first.
pub const HELLO_KEY: &[u8] = b"\0ringlet/hello/1";
/// What the handshake compares.
pub const VERSION: u16 = 1;
/// How soon either end notices that the other's host has vanished.
pub(crate) const KEEPALIVE: Option<Duration> = Some(Duration::from_secs(120));

/// A key as it travels.
pub type Key = Vec<u8>;

/// What the two ends of a connection have agreed to speak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// No error replies: a server that objects closes the connection.
    #[default]
    Torch,
    /// With the extension.
    Ringlet,
}

/// The first byte of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The result follows.
    Done = 0,
    /// The answer to CANCEL_WAIT. No wake-up comes after it.
    Cancelled = 1,
    /// The earlier writes are applied. The real reply comes later.
    Parked = 2,
    /// The reason follows, as a value.
    Refused = 3,
}

impl Status {
    pub(crate) fn from_byte(byte: u8) -> Option<Self> {
        [Self::Done, Self::Cancelled, Self::Parked, Self::Refused].get(usize::from(byte)).copied()
    }
}

/// A request whose values are `V`: borrowed when sending, owned when received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request<V = Vec<u8>> {
    /// Opens a connection with [`MAGIC`]. No reply.
    Validate(u32),
    /// No reply.
    Set(Key, V),
    /// The key, the expected value and the desired one. Replies with a value.
    CompareSet(Key, V, V),
    /// Replies at once, with an empty value if the key is absent.
    Get(Key),
    /// Replies with the sum.
    Add(Key, i64),
    /// Replies with a byte: 0 if all the keys exist.
    Check(Vec<Key>),
    /// Replies once each key has been seen.
    Wait(Vec<Key>),
    /// Replies with a count that leaves out queues.
    NumKeys,
    /// Replies with the number of keys removed.
    Delete(Key),
    /// No reply.
    Append(Key, V),
    /// Replies at once, with a value for each key.
    MultiGet(Vec<Key>),
    /// No reply.
    MultiSet(Vec<(Key, V)>),
    /// Ends the pending wait, if there is one.
    Cancel,
    /// Replies with the same number.
    Ping(u32),
    /// No reply.
    Push(Key, V),
    /// Replies with the queue's length, and then its oldest value if it has one.
    Pop(Key),
    /// Replies with the queue's length.
    QueueLen(Key),
    /// Replies with a list of keys.
    ListKeys,
    /// Adds 1 to the key, and replies once it reaches the number.
    Barrier(Key, i64),
    /// Extension: waits until all the keys exist at once, and replies with their values.
    Fetch(Vec<Key>),
    /// Extension: waits for the queue to hold a value, and replies with it.
    Take(Key),
    /// Extension: gives up on the last POP or TAKE, whose value returns to the front of its queue.
    /// Only CANCEL_WAIT may have come between. No reply.
    Requeue,
}

impl<V> Request<V> {
    /// Whether the server answers it.
    pub fn has_reply(&self) -> bool {
        use Request::{Append, MultiSet, Push, Requeue, Set, Validate};
        !matches!(self, Validate(_) | Set(..) | Append(..) | MultiSet(_) | Push(..) | Requeue)
    }
}

mod op {
    pub const VALIDATE: u8 = 0;
    pub const SET: u8 = 1;
    pub const COMPARE_SET: u8 = 2;
    pub const GET: u8 = 3;
    pub const ADD: u8 = 4;
    pub const CHECK: u8 = 5;
    pub const WAIT: u8 = 6;
    pub const NUM_KEYS: u8 = 7;
    pub const DELETE: u8 = 8;
    pub const APPEND: u8 = 9;
    pub const MULTI_GET: u8 = 10;
    pub const MULTI_SET: u8 = 11;
    pub const CANCEL: u8 = 12;
    pub const PING: u8 = 13;
    pub const PUSH: u8 = 14;
    pub const POP: u8 = 15;
    pub const QUEUE_LEN: u8 = 16;
    pub const LIST_KEYS: u8 = 17;
    pub const BARRIER: u8 = 18;
    // Far from torch's, which may grow.
    pub const FETCH: u8 = 0xC1;
    pub const TAKE: u8 = 0xC2;
    pub const REQUEUE: u8 = 0xC3;
}

/// Tells one run of a server from the next on the same port.
pub type Instance = [u8; 16];

/// Our server's answer to the GET of [`HELLO_KEY`]: its instance, then a 1 for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// Which run of the server this is.
    pub instance: Instance,
    /// Whether a handshake must follow.
    pub requires_token: bool,
}

impl Greeting {
    pub(crate) const MAX_BYTES: usize = size_of::<Instance>() + 1;

    pub(crate) fn to_bytes(self) -> Vec<u8> {
        self.instance.into_iter().chain(self.requires_token.then_some(1)).collect()
    }

    /// `None` if the bytes are no greeting.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (&instance, rest) = bytes.split_first_chunk()?;
        matches!(rest, [] | [1]).then_some(Self { instance, requires_token: rest == [1] })
    }
}

/// A key as a message shows it: quoted, without the client's slash, and cut if it is long.
pub(crate) fn shown(key: &[u8]) -> String {
    const SHOWN_BYTES: usize = 200;
    let key = key.strip_prefix(b"/").unwrap_or(key);
    let text = String::from_utf8_lossy(&key[..key.len().min(SHOWN_BYTES)]);
    format!("{text:?}{}", if key.len() > SHOWN_BYTES { "..." } else { "" })
}

/// The number that ADD and BARRIER keep in a value, as decimal text.
pub(crate) fn counter(value: &[u8]) -> Option<i64> {
    str::from_utf8(value.trim_ascii()).ok()?.parse().ok()
}

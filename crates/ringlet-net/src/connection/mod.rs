//! The connection between two ranks on different hosts. Collectives and messages move all their
//! bytes over the network through it.
//!
//! Steps: bytes go in [pieces](piece), each of which names the stream that the next one is on. A
//!   small send is one piece on the primary stream. A large one is spread over that and the
//!   sender's extra streams, and its last piece names the primary again.
//! Cost: 12 bytes a piece, in the same write. Each end waits for one socket at a time, and pieces
//!   that come early stay in the kernel, so there is no further copy or thread.
//! Safe: pieces are written and read in one order, so the reader always waits for the oldest piece
//!   and a full stream cannot deadlock it. Each says where it belongs, which is checked.

mod extras;
mod growth;
pub mod piece;
mod receiver;
mod schedule;
mod sender;
mod span_io;
mod striper;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use ringlet_call::{Span, SpanMut};
use ringlet_sys::event::Interest;
use ringlet_sys::socket::Socket;
use ringlet_work::Deadline;

pub use self::extras::{Extras, Permit};
use self::receiver::Receiver;
use self::sender::Sender;
pub use self::striper::Striping;
use self::striper::UNSENT;
use crate::Stream;

/// How long to wait for the cause when a connection ends. A peer that gave up because of another
/// rank's fault closes its connections too, and must not get the blame.
const GRACE: Duration = Duration::from_secs(5);

/// An ordered, reliable stream of bytes each way, which never blocks. Before it is open and after
/// it has ended it only stays silent, since its users learn of faults from elsewhere.
#[derive(Default)]
pub struct Connection(State);

#[derive(Default)]
enum State {
    #[default]
    Connecting,
    Open(Box<Open>),
    Ended {
        how: String,
        grace: Deadline,
    },
}

struct Open {
    primary: Stream,
    sender: Sender,
    receiver: Receiver,
}

impl Connection {
    /// Over a stream that has passed the handshake.
    pub fn open(primary: Stream, striping: Striping) -> Self {
        let _ = primary.socket().limit_unsent(2 * UNSENT);
        let receiver = Receiver::new(striping.extras.clone());
        Self(State::Open(Open { primary, sender: Sender::new(striping), receiver }.into()))
    }

    /// Takes some of `head` followed by `body`, not both empty, and returns how many bytes. The
    /// next send must go on with the rest.
    pub fn send(&mut self, head: &[u8], body: Span<'_>) -> usize {
        self.attempt(|open| open.sender.send(&mut open.primary, head, body))
    }

    /// Fills the start of `into`, which is not empty, and returns how many bytes have come. The
    /// rest of `into` may be overwritten.
    pub fn receive(&mut self, into: SpanMut<'_>) -> usize {
        self.attempt(|open| open.receiver.receive(&mut open.primary, into))
    }

    fn attempt(&mut self, io: impl FnOnce(&mut Open) -> io::Result<usize>) -> usize {
        let State::Open(open) = &mut self.0 else { return 0 };
        let began = open.sender.striper.observe(&open.primary);
        let (how, grace) = match io(open) {
            Ok(0) => ("it closed its connection".to_owned(), GRACE),
            Ok(moved) => {
                began.into_iter().for_each(|began| open.sender.striper.note_work(began));
                return moved;
            }
            Err(cause) => match cause.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted => return 0,
                ErrorKind::InvalidData => (format!("on its connection, {cause}"), Duration::ZERO),
                _ => (
                    format!("its connection failed: {cause}; check the network and any firewall"),
                    GRACE,
                ),
            },
        };
        self.0 = State::Ended { how, grace: Deadline::after(grace) };
        0
    }

    /// What to poll once a send or a receive has moved nothing; none unless it is open.
    pub fn socket(&self, interest: Interest) -> Option<&Arc<Socket>> {
        let State::Open(open) = &self.0 else { return None };
        let extra = match interest {
            Interest::Read => open.receiver.blocked_on(),
            Interest::Write => open.sender.blocked_on(),
        };
        Some(extra.unwrap_or(open.primary.socket()))
    }

    /// Whether it was open, and will move nothing more.
    pub fn has_ended(&self) -> bool {
        matches!(self.0, State::Ended { .. })
    }

    /// How it ended, if that is so long ago that a fault which caused it would be known.
    pub fn cut_off(&self) -> Option<&str> {
        match &self.0 {
            State::Ended { how, grace } if grace.expired() => Some(how),
            _ => None,
        }
    }
}

//! The way from any thread to the node's service thread.

use std::io;
use std::sync::Arc;

use mio::{Poll, Token, Waker};
use parking_lot::Mutex;
use ringlet_work::Work;

use super::GroupId;
use super::directory::Peer;
use super::handshake::Purpose;
use super::link::Attachment;
use super::message::Message;

/// The token of the event that a new command makes.
pub(super) const COMMANDS: Token = Token(usize::MAX);

pub(super) enum Command {
    Send {
        peer: Peer,
        group: GroupId,
        message: Message,
        file: Option<Attachment>,
    },
    Dial {
        peer: Peer,
        purpose: Purpose,
    },
    /// Finishes the work once all that was sent before, to one peer or to all, has been handed to
    /// the kernel.
    Flush(Option<Peer>, Arc<Work>),
    Stop,
}

/// Empty once the thread has stopped, so that no descriptor outlives it.
pub(super) struct Commands(Mutex<Option<(Vec<Command>, Waker)>>);

impl Commands {
    pub(super) fn new(poll: &Poll) -> io::Result<Self> {
        Ok(Self(Mutex::new(Some((Vec::new(), Waker::new(poll.registry(), COMMANDS)?)))))
    }

    pub(super) fn push(&self, command: Command) {
        if let Some((queue, waker)) = &mut *self.0.lock() {
            queue.push(command);
            // Writing to an eventfd that is open cannot fail.
            let _ = waker.wake();
        }
    }

    pub(super) fn take(&self) -> Vec<Command> {
        self.0.lock().as_mut().map(|(queue, _)| std::mem::take(queue)).unwrap_or_default()
    }

    /// Drops what is queued, and all that is pushed later.
    pub(super) fn close(&self) {
        *self.0.lock() = None;
    }
}

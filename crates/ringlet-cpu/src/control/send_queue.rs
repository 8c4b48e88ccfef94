//! The control messages that are on their way to one peer, over whichever link it has now.

use std::collections::VecDeque;

use mio::Token;

use super::link::{Attachment, Link};

#[derive(Default)]
pub(super) struct SendQueue {
    /// The link that is written to.
    pub(super) link: Option<Token>,
    pub(super) dialling: bool,
    /// Whether the peer was ever reached.
    pub(super) met: bool,
    frames: VecDeque<(Vec<u8>, Option<Attachment>)>,
    /// How much of the first frame has been written.
    written: usize,
}

impl SendQueue {
    pub(super) fn push(&mut self, frame: Vec<u8>, file: Option<Attachment>) {
        self.frames.push_back((frame, file));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Drops the frames of a peer that is lost.
    pub(super) fn clear(&mut self) {
        self.frames.clear();
        self.written = 0;
    }

    /// Tells whether `closed` was this route's link. The next one gets the first frame whole.
    pub(super) fn lose_link(&mut self, closed: Token) -> bool {
        self.link.take_if(|link| *link == closed).inspect(|_| self.written = 0).is_some()
    }

    /// Writes what `link` will take.
    pub(super) fn write(&mut self, link: &Link) {
        while let Some((frame, file)) = self.frames.front() {
            let file = file.as_ref().filter(|_| self.written == 0);
            // An error shows again when the link is read, after all that came before it.
            let Ok(written) = link.write(&frame[self.written..], file) else { return };
            self.written += written;
            if self.written == frame.len() {
                self.frames.pop_front();
                self.written = 0;
            }
        }
    }
}

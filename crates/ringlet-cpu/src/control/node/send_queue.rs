//! The control messages that are on their way to one peer, over whichever link it has now.

use std::collections::VecDeque;
use std::io::Write;
use std::os::fd::AsFd;

use mio::Token;
use ringlet_net::Stream;
use ringlet_sys::memory::SharedMemory;

use crate::control::protocol::{self, GroupId, Message};

#[derive(Default)]
pub(super) struct SendQueue {
    /// The link that is written to.
    pub(super) link: Option<Token>,
    pub(super) frames: VecDeque<(Vec<u8>, Option<SharedMemory>)>,
    /// How much of the first frame that link has taken.
    pub(super) written: usize,
}

impl SendQueue {
    pub(super) fn push(&mut self, group: GroupId, message: Message) {
        let frame = protocol::encode(group, &message);
        let memory = if let Message::Memory { memory, .. } = message { memory } else { None };
        self.frames.extend(frame.map(|frame| (frame, memory)));
    }

    /// Writes what `link` will take.
    pub(super) fn write(&mut self, link: &mut Stream) {
        while let Some((frame, memory)) = self.frames.front() {
            let file = memory.as_ref().and_then(|memory| Some(memory.file.as_ref()?.as_fd()));
            let (rest, file) = (&frame[self.written..], file.filter(|_| self.written == 0));
            let written = match file {
                Some(_) => link.socket().write_with_file(rest, file),
                None => link.write(rest),
            };
            // An error shows again when the link is read, after all that came before it.
            let Ok(written) = written else { return };
            self.written += written;
            if self.written == frame.len() {
                self.frames.pop_front();
                self.written = 0;
            }
        }
    }
}

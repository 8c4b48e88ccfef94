//! The sending half of a connection, which cuts sends into pieces and writes them in order.

use std::io;
use std::sync::Arc;

use ringlet_call::Span;
use ringlet_sys::socket::Socket;

use super::extras::{Extras, Outgoing};
use super::piece::{PRIMARY, Piece, StreamId};
use super::span_io;
use super::striper::{Striper, Striping};
use crate::Stream;

/// A smaller send stays on the primary stream, and nothing is measured for it.
const LARGE: usize = 128 << 10;
/// Fits a piece's header.
const LONGEST: usize = 1 << 30;

pub(super) struct Sender {
    extras: Arc<Extras>,
    pub(super) striper: Striper,
    /// The stream of the last piece that was begun.
    stream: StreamId,
    blocked_on: Option<Arc<Socket>>,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    piece: Piece,
    /// What has yet to be written of it and of its header.
    left: usize,
}

impl Sender {
    pub(super) fn new(striping: Striping) -> Self {
        let (extras, progress) = (striping.extras.clone(), Progress::default());
        Self {
            extras,
            striper: Striper::new(striping),
            stream: PRIMARY,
            blocked_on: None,
            progress,
        }
    }

    /// Like [`io::Write::write`], of `head` followed by `body`.
    pub(super) fn send(
        &mut self,
        primary: &mut Stream,
        head: &[u8],
        body: Span<'_>,
    ) -> io::Result<usize> {
        loop {
            if self.progress.left == 0 {
                self.begin_piece(primary, (head.len() + body.len()).min(LONGEST));
            }
            self.blocked_on = None;
            let (written, taken) = if self.stream == PRIMARY {
                self.progress.write(primary, head, body)?
            } else {
                let Outgoing { streams, named, .. } = &mut *self.extras.outgoing.lock();
                let Some(extra) = streams.get_mut(&self.stream) else { return Ok(0) };
                let written = self.progress.write(&mut extra.stream, head, body);
                if self.progress.left == 0 {
                    named[0] = PRIMARY;
                }
                written.inspect_err(|_| self.blocked_on = Some(extra.stream.socket().clone()))?
            };
            self.striper.note_written(self.stream, written);
            if taken > 0 {
                return Ok(taken);
            }
        }
    }

    fn begin_piece(&mut self, primary: &Stream, offered: usize) {
        let last = self.progress.piece;
        let (len, next) = match offered >= LARGE || self.striper.is_within_send() {
            true => self.striper.plan(primary, last.next, offered),
            false => (offered, PRIMARY),
        };
        let piece = Piece { offset: last.end(), len: len as u32, next };
        (self.stream, self.progress) = (last.next, Progress { piece, left: Piece::SIZE + len });
    }

    /// The extra stream that had no room for the last send.
    pub(super) fn blocked_on(&self) -> Option<&Arc<Socket>> {
        self.blocked_on.as_ref()
    }
}

impl Progress {
    /// Returns how many bytes the stream took, and how many of them were the caller's.
    fn write(
        &mut self,
        stream: &mut Stream,
        head: &[u8],
        body: Span<'_>,
    ) -> io::Result<(usize, usize)> {
        let room = self.left.min(self.piece.len as usize);
        let header = &self.piece.encode()[Piece::SIZE - (self.left - room)..];
        let head = &head[..head.len().min(room)];
        let written = span_io::write(stream, [header, head], body.window(0, room - head.len()))?;
        self.left -= written;
        Ok((written, written.saturating_sub(header.len())))
    }
}

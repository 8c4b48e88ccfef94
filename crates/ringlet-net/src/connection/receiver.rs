//! The receiving half of a connection, which follows the pieces from stream to stream.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use ringlet_call::SpanMut;
use ringlet_sys::socket::Socket;

use super::extras::Extras;
use super::piece::{PRIMARY, Piece, StreamId};
use super::span_io;
use crate::Stream;

pub(super) struct Receiver {
    extras: Arc<Extras>,
    /// The stream of the next byte.
    stream: StreamId,
    blocked_on: Option<Arc<Socket>>,
    progress: Progress,
}

#[derive(Default)]
struct Progress {
    /// The last piece whose header has come, and how much of it has not.
    piece: Piece,
    left: usize,
    /// The next header, and how much of it has come.
    header: [u8; Piece::SIZE],
    header_len: usize,
}

impl Receiver {
    pub(super) fn new(extras: Arc<Extras>) -> Self {
        Self { extras, stream: PRIMARY, blocked_on: None, progress: Progress::default() }
    }

    /// Like [`Read::read`].
    pub(super) fn receive(&mut self, primary: &mut Stream, into: SpanMut<'_>) -> io::Result<usize> {
        loop {
            self.blocked_on = None;
            let read = if self.stream == PRIMARY {
                self.progress.read(primary, into)?
            } else {
                // The sender has a stream only once it is here, so one that is not has ended.
                let mut incoming = self.extras.incoming.lock();
                let Some((stream, _)) = incoming.get_mut(&self.stream) else { return Ok(0) };
                let read = self.progress.read(stream, into);
                read.inspect_err(|_| self.blocked_on = Some(stream.socket().clone()))?
            };
            if self.progress.left == 0 {
                self.stream = self.progress.piece.next;
            }
            if let Some(len) = read {
                return Ok(len);
            }
        }
    }

    /// The extra stream that had nothing for the last receive.
    pub(super) fn blocked_on(&self) -> Option<&Arc<Socket>> {
        self.blocked_on.as_ref()
    }
}

impl Progress {
    /// `None` after a piece that is empty.
    fn read(&mut self, stream: &mut Stream, into: SpanMut<'_>) -> io::Result<Option<usize>> {
        if self.left == 0 {
            while self.header_len < Piece::SIZE {
                match stream.read(&mut self.header[self.header_len..])? {
                    0 => return Ok(Some(0)),
                    len => self.header_len += len,
                }
            }
            let piece = Piece::decode(&self.header);
            if piece.offset != self.piece.end() {
                let what = "bytes came that are not ringlet's. Check that nothing between the \
                            hosts alters their traffic";
                return Err(io::Error::new(ErrorKind::InvalidData, what));
            }
            (self.piece, self.left, self.header_len) = (piece, piece.len as usize, 0);
        }
        if self.left == 0 {
            return Ok(None);
        }
        let len = span_io::read(stream, into.window(0, self.left))?;
        self.left -= len;
        Ok(Some(len))
    }
}

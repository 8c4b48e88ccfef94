//! The connection between two ranks on different hosts. Collectives and messages move all their
//! bytes over the network through this file.
#![allow(unsafe_code)]

use std::io::{self, BufReader, ErrorKind, IoSlice, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use ringlet_call::{Span, SpanMut};
use ringlet_sys::socket::Socket;
use ringlet_work::Deadline;

/// How long to wait for the cause when a connection ends. A peer that gave up because of another
/// rank's fault closes its connections too, and must not get the blame.
const GRACE: Duration = Duration::from_secs(5);
/// Lets a header and a short payload come in one read. Longer reads bypass the buffer.
const READ_AHEAD: usize = 4096;
/// Strided memory is packed this much at a time. Contiguous memory is not copied.
const PACKED: usize = 64 << 10;

/// An ordered, reliable stream of bytes each way, which never blocks. Before it is open and after
/// it has ended it only stays silent, since its users learn of faults from elsewhere.
#[derive(Default)]
pub struct Connection(State);

#[derive(Default)]
enum State {
    #[default]
    Connecting,
    Open(BufReader<Stream>),
    Ended {
        how: String,
        grace: Deadline,
    },
}

/// Shared, so that a thread can poll it while another moves bytes.
struct Stream(Arc<Socket>);

impl Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(into)
    }
}

impl Connection {
    /// Over a stream that has passed the handshake.
    pub fn open(socket: Socket) -> Self {
        Self(State::Open(BufReader::with_capacity(READ_AHEAD, Stream(socket.into()))))
    }

    /// Takes some of `head` followed by `body`, not both empty, and returns how many bytes.
    pub fn send(&mut self, head: &[u8], body: Span<'_>) -> usize {
        self.attempt(|reader| {
            let mut socket = &*reader.get_ref().0;
            let mut write = |body: &[u8]| match head {
                [] => socket.write(body),
                _ => socket.write_vectored(&[IoSlice::new(head), IoSlice::new(body)]),
            };
            // SAFETY: the slice lives for one system call.
            match unsafe { body.as_slice() } {
                Some(memory) => write(memory),
                None => write(&body.window(0, PACKED).to_vec()),
            }
        })
    }

    /// Fills the start of `into`, which is not empty, and returns how many bytes have come.
    pub fn receive(&mut self, into: SpanMut<'_>) -> usize {
        // SAFETY: the slice lives for one read.
        self.attempt(|reader| match unsafe { into.as_mut_slice() } {
            Some(memory) => reader.read(memory),
            None => {
                let mut packed = vec![0; into.len().min(PACKED)];
                reader.read(&mut packed).inspect(|&len| into.window(0, len).write(&packed[..len]))
            }
        })
    }

    fn attempt(&mut self, io: impl FnOnce(&mut BufReader<Stream>) -> io::Result<usize>) -> usize {
        let State::Open(reader) = &mut self.0 else { return 0 };
        let how = match io(reader) {
            Ok(0) => "it closed its connection".to_owned(),
            Ok(moved) => return moved,
            Err(e) if matches!(e.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                return 0;
            }
            Err(cause) => format!("its connection failed: {cause}"),
        };
        self.0 = State::Ended { how, grace: Deadline::after(GRACE) };
        0
    }

    /// What to poll once a send or a receive has moved nothing; none unless it is open.
    pub fn socket(&self) -> Option<&Arc<Socket>> {
        if let State::Open(reader) = &self.0 { Some(&reader.get_ref().0) } else { None }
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

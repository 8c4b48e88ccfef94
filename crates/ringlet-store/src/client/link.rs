//! One connection to a server: sending requests and reading replies, within a deadline.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsFd;
use std::time::Duration;

use ringlet_sys::event::{Interest, poll};
use ringlet_sys::socket::{Address, Socket};
use ringlet_work::{Deadline, Spin, Spinner, TICK};

use super::deadline::CallDeadline;
use crate::error::{Error, Result};
use crate::protocol::{Dialect, Frame, KEEPALIVE, MAX_VALUE_BYTES, Request, Status};
use crate::stream::Stream;
use crate::tls::Tls;

const BUFFER_BYTES: usize = 16 << 10;
pub(super) const OUT_OF_TURN: Error = Error::Malformed("a reply out of turn");

/// What lasts from one call to the next.
#[derive(Debug)]
pub(super) struct Connection {
    stream: Stream,
    pub dialect: Dialect,
    /// Whether writes were sent that no reply has confirmed.
    pub unconfirmed: bool,
    buffer: Box<[u8]>,
    unread: Range<usize>,
    spinner: Spinner,
}

/// A connection in the hands of a call.
pub(super) struct Link<'a> {
    pub connection: Connection,
    pub deadline: CallDeadline<'a>,
}

impl<'a> Link<'a> {
    pub fn connect(
        to: SocketAddr,
        tls: Option<&Tls>,
        until: Deadline,
        mut deadline: CallDeadline<'a>,
    ) -> Result<Self> {
        let socket = Socket::connect(&Address::Tcp(to))?;
        deadline.block(until, |max_sleep| ready(&socket, Interest::Write, max_sleep))?;
        socket.check_connected()?;
        socket.set_keepalive(KEEPALIVE)?;
        socket.set_read_timeout(TICK)?;
        let connection = Connection {
            stream: Stream::new(socket, tls.map(|tls| tls.dial(to.ip())).transpose()?),
            dialect: Dialect::Torch,
            unconfirmed: false,
            buffer: vec![0; BUFFER_BYTES].into(),
            unread: 0..0,
            spinner: Spin::Adaptive.start(),
        };
        Ok(Self { connection, deadline })
    }

    pub fn send(&mut self, requests: &[Request<&[u8]>]) -> Result<()> {
        self.connection.unconfirmed |= requests.iter().any(|request| !request.has_reply());
        self.write(&mut Frame::of(requests))
    }

    pub fn write(&mut self, frame: &mut Frame) -> Result<()> {
        let stream = &mut self.connection.stream;
        while !frame.is_empty() || stream.has_unsent() {
            match frame.write_to(&mut *stream) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let has_room = |max_sleep| ready(&stream.socket, Interest::Write, max_sleep);
                    self.deadline.block(self.deadline.server, has_room)?;
                }
                sent => _ = sent?,
            }
        }
        Ok(())
    }

    /// Waits for the first byte of a reply. An expiry leaves the connection in step.
    pub fn await_reply(&mut self, until: Deadline) -> Result<()> {
        let Connection { stream, buffer, unread, spinner, unconfirmed, .. } = &mut self.connection;
        if Range::is_empty(unread) {
            // A failure or the end of the stream shows again in the read that blocks.
            let mut len = 0;
            spinner.restart().until(|| {
                let read = stream.read(buffer).map(|read| len = read);
                !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            });
            if len == 0 {
                len = receive(stream, buffer, until, &mut self.deadline)?;
            }
            *unread = 0..len;
        }
        *unconfirmed = false;
        Ok(())
    }

    /// Reads up to the result of a request that does not wait.
    pub fn begin_reply(&mut self) -> Result<()> {
        match self.connection.dialect {
            Dialect::Torch => self.await_reply(self.deadline.server),
            Dialect::Ringlet => self.expect(Status::Done),
        }
    }

    pub fn expect(&mut self, status: Status) -> Result<()> {
        (self.status()? == status).then_some(()).ok_or(OUT_OF_TURN)
    }

    pub fn status(&mut self) -> Result<Status> {
        let [byte] = self.array()?;
        match Status::from_byte(byte).ok_or(Error::Malformed("an unknown status"))? {
            Status::Refused => Err(Error::Refused(String::from_utf8_lossy(&self.value()?).into())),
            status => Ok(status),
        }
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub fn number(&mut self) -> Result<i64> {
        self.array().map(i64::from_le_bytes)
    }

    pub fn count(&mut self) -> Result<usize> {
        self.number()?.try_into().map_err(|_| Error::Malformed("a negative length"))
    }

    pub fn value(&mut self) -> Result<Vec<u8>> {
        let len = self.count()?;
        // Zeroed pages cost nothing until bytes arrive in them. Only appends on torch's server
        // make a value longer than one step.
        let mut value = vec![0; len.min(MAX_VALUE_BYTES)];
        self.fill(&mut value)?;
        while value.len() < len {
            let start = value.len();
            value.resize(len.min(start + BUFFER_BYTES), 0);
            self.fill(&mut value[start..])?;
        }
        Ok(value)
    }

    pub fn values(&mut self, count: usize) -> Result<Vec<Vec<u8>>> {
        (0..count).map(|_| self.value()).collect()
    }

    pub fn fill(&mut self, mut target: &mut [u8]) -> Result<()> {
        let until = self.deadline.server;
        while !target.is_empty() {
            let len = if self.connection.unread.is_empty() && target.len() >= BUFFER_BYTES {
                receive(&mut self.connection.stream, target, until, &mut self.deadline)?
            } else {
                self.await_reply(until)?;
                let Connection { buffer, unread, .. } = &mut self.connection;
                (&buffer[unread.clone()]).read(target).inspect(|len| unread.start += len)?
            };
            target = &mut target[len..];
        }
        Ok(())
    }
}

fn receive(
    stream: &mut Stream,
    target: &mut [u8],
    until: Deadline,
    deadline: &mut CallDeadline,
) -> Result<usize> {
    let len = deadline.block(until, |max_sleep| {
        // A read that blocks for a tick spares a poll. Near the deadline that is too long.
        if stream.is_plain() && until.remaining() > 2 * TICK {
            return stream.socket.read_blocking(target);
        }
        // TLS may hold bytes that a poll would not see, or have a handshake to get on with.
        match stream.read(target) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let interest = if stream.has_unsent() { Interest::Write } else { Interest::Read };
                ready(&stream.socket, interest, max_sleep).and_then(|()| stream.read(target))
            }
            read => read,
        }
    })?;
    if len > 0 { Ok(len) } else { Err(io::Error::other("the server closed it").into()) }
}

fn ready(socket: &Socket, interest: Interest, max_sleep: Duration) -> io::Result<()> {
    let is_ready = poll([(socket.as_fd(), interest)], max_sleep)?;
    is_ready.then_some(()).ok_or(ErrorKind::WouldBlock.into())
}

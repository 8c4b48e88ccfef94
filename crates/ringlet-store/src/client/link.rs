//! One connection to a server: sending requests and reading replies, within a deadline.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use ringlet_work::TICK;
use ringlet_work::fork::Guarded;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use super::deadline::{CallDeadline, WaitEnd};
use crate::protocol::{Dialect, Frame, MAX_VALUE_BYTES, Request, Status};
use crate::socket;
use crate::spin::Spinner;

const BUFFER_BYTES: usize = 16 << 10;

/// Why an exchange failed. Only after `Refused` is the link still in step.
#[derive(Debug)]
pub(super) enum LinkError {
    Stopped(WaitEnd),
    Io(io::Error),
    Malformed(&'static str),
    Refused(String),
}

impl From<WaitEnd> for LinkError {
    fn from(stop: WaitEnd) -> Self {
        Self::Stopped(stop)
    }
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub(super) type Outcome<T> = Result<T, LinkError>;

#[derive(Debug)]
pub(super) struct Link {
    socket: Guarded<Socket>,
    pub dialect: Dialect,
    /// Whether writes were sent that no reply has confirmed.
    pub unconfirmed: bool,
    buffer: Box<[u8]>,
    unread: Range<usize>,
    spinner: Spinner,
}

impl Link {
    pub fn connect(
        address: SocketAddr,
        until: Instant,
        call_deadline: &mut CallDeadline,
    ) -> Outcome<Self> {
        let socket = socket::open(address)?;
        match socket.connect(&address.into()) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INPROGRESS) => {
                ready(&socket, PollFlags::OUT, until, call_deadline)?;
                socket.take_error()?.map_or(Ok(()), Err)?;
            }
            connected => connected?,
        }
        // With nobody listening, the kernel may pick the very port as the source, and connect
        // the socket to itself.
        if socket.local_addr()? == socket.peer_addr()? {
            socket.set_linger(Some(Duration::ZERO))?;
            return Err(io::Error::from(Errno::CONNREFUSED).into());
        }
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(TICK))?;
        let buffer = vec![0; BUFFER_BYTES].into();
        Ok(Self {
            socket,
            dialect: Dialect::Torch,
            unconfirmed: false,
            buffer,
            unread: 0..0,
            spinner: Spinner::default(),
        })
    }

    pub fn send(
        &mut self,
        requests: &[Request<&[u8]>],
        call_deadline: &mut CallDeadline,
    ) -> Outcome<()> {
        self.unconfirmed |= requests.iter().any(|request| !request.has_reply());
        let frame = Frame::of(requests);
        let mut pieces: Vec<_> = frame.pieces().into_iter().map(IoSlice::new).collect();
        let mut pieces = pieces.as_mut_slice();
        while !pieces.is_empty() {
            match socket::send(&self.socket, pieces.iter().map(|piece| &**piece)) {
                Ok(sent) => IoSlice::advance_slices(&mut pieces, sent),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    ready(&self.socket, PollFlags::OUT, call_deadline.answer_by, call_deadline)?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Waits for the first byte of a reply. An expiry leaves the link in step.
    pub fn await_reply(&mut self, until: Instant, call_deadline: &mut CallDeadline) -> Outcome<()> {
        if self.unread.is_empty() {
            // A failure or the end of the stream shows again in the read that blocks.
            let mut len = 0;
            self.spinner.spin(|| {
                let read = recv(&self.socket, &mut self.buffer[..], RecvFlags::DONTWAIT);
                len = read.map_or(0, |(len, _)| len);
                read != Err(Errno::AGAIN)
            });
            if len == 0 {
                len = receive(&self.socket, &mut self.buffer, until, call_deadline)?;
            }
            self.unread = 0..len;
        }
        self.unconfirmed = false;
        Ok(())
    }

    /// Reads up to the result of a request that does not wait.
    pub fn begin_reply(&mut self, call_deadline: &mut CallDeadline) -> Outcome<()> {
        match self.dialect {
            Dialect::Torch => self.await_reply(call_deadline.answer_by, call_deadline),
            Dialect::Ringlet => self.expect(Status::Done, call_deadline),
        }
    }

    pub fn expect(&mut self, status: Status, call_deadline: &mut CallDeadline) -> Outcome<()> {
        (self.status(call_deadline)? == status)
            .then_some(())
            .ok_or(LinkError::Malformed("a reply out of turn"))
    }

    pub fn status(&mut self, call_deadline: &mut CallDeadline) -> Outcome<Status> {
        let [byte] = self.array(call_deadline)?;
        match Status::from_byte(byte).ok_or(LinkError::Malformed("an unknown status"))? {
            Status::Refused => {
                Err(LinkError::Refused(String::from_utf8_lossy(&self.value(call_deadline)?).into()))
            }
            status => Ok(status),
        }
    }

    pub fn array<const N: usize>(&mut self, call_deadline: &mut CallDeadline) -> Outcome<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes, call_deadline).map(|()| bytes)
    }

    pub fn number(&mut self, call_deadline: &mut CallDeadline) -> Outcome<i64> {
        self.array(call_deadline).map(i64::from_le_bytes)
    }

    pub fn count(&mut self, call_deadline: &mut CallDeadline) -> Outcome<usize> {
        self.number(call_deadline)?
            .try_into()
            .map_err(|_| LinkError::Malformed("a negative length"))
    }

    pub fn value(&mut self, call_deadline: &mut CallDeadline) -> Outcome<Vec<u8>> {
        let len = self.count(call_deadline)?;
        // Zeroed pages cost nothing until bytes arrive in them. Only appends on torch's server
        // make a value longer than one step.
        let mut value = vec![0; len.min(MAX_VALUE_BYTES)];
        self.fill(&mut value, call_deadline)?;
        while value.len() < len {
            let start = value.len();
            value.resize(len.min(start + BUFFER_BYTES), 0);
            self.fill(&mut value[start..], call_deadline)?;
        }
        Ok(value)
    }

    pub fn values(
        &mut self,
        count: usize,
        call_deadline: &mut CallDeadline,
    ) -> Outcome<Vec<Vec<u8>>> {
        (0..count).map(|_| self.value(call_deadline)).collect()
    }

    pub fn fill(&mut self, mut target: &mut [u8], call_deadline: &mut CallDeadline) -> Outcome<()> {
        while !target.is_empty() {
            let len = if self.unread.is_empty() && target.len() >= BUFFER_BYTES {
                receive(&self.socket, target, call_deadline.answer_by, call_deadline)?
            } else {
                self.await_reply(call_deadline.answer_by, call_deadline)?;
                let len = target.len().min(self.unread.len());
                target[..len].copy_from_slice(&self.buffer[self.unread.start..][..len]);
                self.unread.start += len;
                len
            };
            target = &mut target[len..];
        }
        Ok(())
    }
}

fn receive(
    mut socket: &Socket,
    target: &mut [u8],
    until: Instant,
    call_deadline: &mut CallDeadline,
) -> Outcome<usize> {
    loop {
        // A read that blocks for a tick spares a poll. Near the deadline that is too long.
        match call_deadline.slice(until.checked_sub(2 * TICK).unwrap_or(until)) {
            Ok(_) => {}
            Err(WaitEnd::Expired) => ready(socket, PollFlags::IN, until, call_deadline)?,
            Err(stop) => return Err(stop.into()),
        }
        match socket.read(target) {
            Ok(0) => {
                let closed = io::Error::new(ErrorKind::UnexpectedEof, "the server closed it");
                return Err(closed.into());
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            result => return Ok(result?),
        }
    }
}

fn ready(
    socket: &Socket,
    flags: PollFlags,
    until: Instant,
    call_deadline: &mut CallDeadline,
) -> Outcome<()> {
    loop {
        // Look once more at the deadline: it may be this process that was held up.
        let (slice, last) = match call_deadline.slice(until) {
            Ok(slice) => (Timespec::try_from(slice).unwrap_or_default(), false),
            Err(WaitEnd::Expired) => (Timespec::default(), true),
            Err(stop) => return Err(stop.into()),
        };
        match poll(&mut [PollFd::new(socket, flags)], Some(&slice)) {
            Ok(0) if last => return Err(WaitEnd::Expired.into()),
            Ok(0) | Err(Errno::INTR) => {}
            Ok(_) => return Ok(()),
            Err(errno) => return Err(io::Error::from(errno).into()),
        }
    }
}

//! One client's socket, and what is known of its readiness.

use std::io::{ErrorKind, Read};
use std::mem;
use std::net::SocketAddr;
use std::time::Instant;

use mio::event::Event;

use crate::machine::{ClientId, Machine, Replies, Violation};
use crate::stream::Stream;
use crate::tls::TlsFailure;

/// A turn stops writing once it has sent this much.
const WRITE_BYTES: usize = 1 << 20;

pub(super) struct Connection {
    pub stream: Stream,
    pub peer: Option<SocketAddr>,
    pub since: Instant,
    /// Read, but not yet taken by the machine.
    backlog: Vec<u8>,
    readable: bool,
    writable: bool,
    /// The peer has closed. No further event will say so, so read on until the end.
    closing: bool,
    /// Why its certificate was rejected. What it sends is dropped until it closes: a close from
    /// here would fail the writes of torch's client, which then retries with the alert unread.
    rejection: Option<TlsFailure>,
    pub in_line: bool,
}

pub(super) enum End {
    Gone,
    Expelled(Violation),
}

impl From<TlsFailure> for End {
    fn from(failure: TlsFailure) -> Self {
        Self::Expelled(Violation::Tls(failure))
    }
}

impl Connection {
    pub fn new(stream: Stream, peer: Option<SocketAddr>) -> Self {
        Self {
            stream,
            peer,
            since: Instant::now(),
            backlog: Vec::new(),
            readable: false,
            writable: true,
            closing: false,
            rejection: None,
            in_line: false,
        }
    }

    pub fn note(&mut self, event: &Event) {
        self.closing |= event.is_read_closed() || event.is_error();
        self.readable |= event.is_readable() || self.closing;
        self.writable |= event.is_writable() || self.closing;
    }

    /// Whether a turn would get something done.
    pub fn has_work(&self, client: ClientId, machine: &mut Machine) -> bool {
        let has_input = self.readable || !self.backlog.is_empty();
        (has_input && machine.is_listening_to(client))
            || (self.writable && self.has_output(machine.send_queue(client)))
    }

    fn has_output(&self, send_queue: &Replies) -> bool {
        !send_queue.is_empty() || self.stream.has_unsent()
    }

    pub fn read(
        &mut self,
        client: ClientId,
        machine: &mut Machine,
        buffer: &mut [u8],
    ) -> Result<(), End> {
        if !machine.is_listening_to(client) {
            return Ok(());
        }
        let backlog = mem::take(&mut self.backlog);
        let mut input = if backlog.is_empty() { self.receive(buffer)? } else { &backlog };
        machine.receive(client, &mut input).map_err(End::Expelled)?;
        self.backlog = input.to_vec();
        Ok(())
    }

    fn receive<'a>(&mut self, buffer: &'a mut [u8]) -> Result<&'a [u8], End> {
        if !self.readable {
            return Ok(&[]);
        }
        let read = match self.rejection {
            None => self.stream.read(buffer),
            Some(_) => self.stream.socket.read(buffer),
        };
        let len = match read.map_err(TlsFailure::of) {
            Ok(len @ 1..) => len,
            Err(Err(error)) if error.kind() == ErrorKind::WouldBlock => 0,
            Err(Ok(failure)) if failure.is_of_certificate() => {
                self.rejection = Some(failure);
                return Ok(&[]);
            }
            Err(Ok(failure)) => return Err(failure.into()),
            Ok(0) | Err(Err(_)) => return Err(self.rejection.take().map_or(End::Gone, End::from)),
        };
        // A short read has emptied the socket, and more bytes will bring another event.
        self.readable = len == buffer.len() || (self.closing && len > 0);
        Ok(if self.rejection.is_some() { &[] } else { &buffer[..len] })
    }

    pub fn write(&mut self, client: ClientId, machine: &mut Machine) {
        let send_queue = machine.send_queue(client);
        let mut sent = 0;
        while self.writable && self.has_output(send_queue) && sent < WRITE_BYTES {
            match send_queue.write_to(&mut self.stream) {
                Ok(len) => sent += len,
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.writable = false,
                // Nobody will read it. The writes that did arrive are still to be applied.
                Err(_) => {
                    send_queue.advance(send_queue.len());
                    (self.closing, self.readable) = (true, true);
                    return;
                }
            }
        }
    }
}

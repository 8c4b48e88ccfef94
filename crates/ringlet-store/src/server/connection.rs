//! One client's socket, and what is known of its readiness.

use std::io::{ErrorKind, Read};
use std::mem;
use std::net::SocketAddr;
use std::time::Instant;

use mio::event::Event;
use ringlet_sys::socket::Socket;

use crate::machine::{ClientId, Machine, Violation};

/// A turn stops writing once it has sent this much.
const WRITE_BYTES: usize = 1 << 20;

pub(super) struct Connection {
    pub socket: Socket,
    pub peer: Option<SocketAddr>,
    pub since: Instant,
    /// Read, but not yet taken by the machine.
    backlog: Vec<u8>,
    readable: bool,
    writable: bool,
    /// The peer has closed. No further event will say so, so read on until the end.
    closing: bool,
    pub in_line: bool,
}

pub(super) enum End {
    Gone,
    Expelled(Violation),
}

impl Connection {
    pub fn new(socket: Socket, peer: Option<SocketAddr>) -> Self {
        Self {
            socket,
            peer,
            since: Instant::now(),
            backlog: Vec::new(),
            readable: false,
            writable: true,
            closing: false,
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
            || (self.writable && !machine.send_queue(client).is_empty())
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
        let len = match self.socket.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Ok(0) | Err(_) => return Err(End::Gone),
            Ok(len) => len,
        };
        // A short read has emptied the socket, and more bytes will bring another event.
        self.readable = len == buffer.len() || (self.closing && len > 0);
        Ok(&buffer[..len])
    }

    pub fn write(&mut self, client: ClientId, machine: &mut Machine) {
        let send_queue = machine.send_queue(client);
        let mut sent = 0;
        while self.writable && !send_queue.is_empty() && sent < WRITE_BYTES {
            match send_queue.write_to(&self.socket) {
                Ok(len) => sent += len,
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.writable = false,
                // Nobody will read it. The writes that did arrive are still to be applied.
                Err(_) => {
                    send_queue.advance(send_queue.len());
                    (self.closing, self.readable) = (true, true);
                }
            }
        }
    }
}

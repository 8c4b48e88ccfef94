//! The server's one loop.
//!
//! Steps: wait for events; accept; give each connection that has work one turn, of one read and
//!   a bounded write; a connection with more to do goes to the back of the line.
//! Cost: a request and its reply take one wait, one read and one write. An idle connection
//!   holds no buffer but that of TLS, since all read into the same one.
//! Safe: no socket blocks and no turn is long, so no client delays another. Events are edge
//!   triggered, so a connection stays marked readable or writable until a call shows otherwise.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use ringlet_work::{Spin, Spinner};

use super::Listeners;
use super::connection::{Connection, End};
use crate::machine::{ClientId, Machine};
use crate::stream::Stream;
use crate::tls::Tls;

const STOP: Token = Token(usize::MAX);
const LISTENER: Token = Token(usize::MAX - 1);
const READ_BYTES: usize = 256 << 10;
const ACCEPTS_PER_TURN: usize = 256;
/// How soon to accept again after running out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// When descriptors are short, a connection this old that is not yet admitted gives way.
const HANDSHAKE_TIME: Duration = Duration::from_secs(2);
/// Clients can cause warnings, so only this many are logged in a minute.
const WARNINGS_PER_MINUTE: u32 = 20;

pub(super) struct EventLoop {
    poll: Poll,
    spinner: Spinner,
    listeners: Listeners,
    tls: Option<Tls>,
    machine: Machine,
    connections: Vec<Option<Connection>>,
    line: VecDeque<ClientId>,
    buffer: Vec<u8>,
    /// When to accept next, if connections may be waiting.
    accept_at: Option<Instant>,
    /// Whether accepting has failed since the backlog was last empty.
    starved: bool,
    warnings: (Instant, u32),
}

impl EventLoop {
    /// The loop, and what stops it.
    pub fn new(
        listeners: Listeners,
        tls: Option<Tls>,
        machine: Machine,
    ) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        for listener in &listeners.sockets {
            let source = &mut SourceFd(&listener.as_fd().as_raw_fd());
            poll.registry().register(source, LISTENER, Interest::READABLE)?;
        }
        let stop = Waker::new(poll.registry(), STOP)?;
        let event_loop = Self {
            poll,
            spinner: Spin::Adaptive.start(),
            listeners,
            tls,
            machine,
            connections: Vec::new(),
            line: VecDeque::new(),
            buffer: vec![0; READ_BYTES],
            accept_at: None,
            starved: false,
            warnings: (Instant::now(), 0),
        };
        Ok((event_loop, stop))
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(1024);
        let mut stopping = false;
        while !stopping {
            match self.wait(&mut events) {
                Err(error) if error.kind() != ErrorKind::Interrupted => {
                    return log::error!("the store on {} failed: {error}", self.listeners.address);
                }
                _ => {}
            }
            for event in &events {
                match event.token() {
                    STOP => stopping = true,
                    LISTENER => _ = self.accept_at.get_or_insert_with(Instant::now),
                    Token(client) => self.note(client, event),
                }
            }
            if self.accept_at.is_some_and(|at| at <= Instant::now()) {
                self.accept();
            }
            for _ in 0..self.line.len() {
                let Some(client) = self.line.pop_front() else { break };
                self.give_turn(client);
            }
        }
    }

    fn wait(&mut self, events: &mut Events) -> io::Result<()> {
        let to_accept = self.accept_at.map(|at| at.saturating_duration_since(Instant::now()));
        let timeout = if self.line.is_empty() { to_accept } else { Some(Duration::ZERO) };
        let arrived = || self.poll.poll(events, Some(Duration::ZERO)).is_ok() && !events.is_empty();
        if timeout.is_none() && self.spinner.restart().until(arrived) {
            return Ok(());
        }
        self.poll.poll(events, timeout)
    }

    fn note(&mut self, client: ClientId, event: &Event) {
        let Some(connection) = &mut self.connections[client] else { return };
        connection.note(event);
        self.line_up(client);
    }

    fn line_up(&mut self, client: ClientId) {
        let Some(connection) = &mut self.connections[client] else { return };
        let has_work = connection.has_work(client, &mut self.machine);
        if has_work && !mem::replace(&mut connection.in_line, true) {
            self.line.push_back(client);
        }
    }

    fn give_turn(&mut self, client: ClientId) {
        let Some(connection) = &mut self.connections[client] else { return };
        connection.in_line = false;
        let outcome = connection.read(client, &mut self.machine, &mut self.buffer);
        // Waiters first: the client that woke them may be this process, about to exit.
        self.flush_woken();
        self.flush(client);
        if let Err(end) = outcome {
            self.close(client, end);
        }
    }

    fn flush_woken(&mut self) {
        while let Some(woken) = self.machine.next_woken() {
            self.flush(woken);
        }
    }

    fn flush(&mut self, client: ClientId) {
        let Some(connection) = &mut self.connections[client] else { return };
        connection.write(client, &mut self.machine);
        self.line_up(client);
    }

    fn close(&mut self, client: ClientId, end: End) {
        let Some(connection) = self.connections[client].take() else { return };
        self.machine.close(client);
        self.flush_woken();
        // A child between fork and exec may share the socket, and keep its events coming.
        let source = &mut SourceFd(&connection.stream.socket.as_fd().as_raw_fd());
        let _ = self.poll.registry().deregister(source);
        if let End::Expelled(violation) = end {
            let peer = connection.peer.map_or("a client".into(), |peer| peer.to_string());
            self.warn(format_args!("closed the connection from {peer}: {violation}"));
        }
    }

    fn accept(&mut self) {
        self.accept_at = None;
        for listener in 0..self.listeners.sockets.len() {
            match (0..ACCEPTS_PER_TURN).try_for_each(|_| self.accept_one(listener)) {
                Ok(()) => self.accept_at = Some(Instant::now()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return self.pause_accepting(&error),
            }
        }
        self.starved &= self.accept_at.is_some();
    }

    fn accept_one(&mut self, listener: usize) -> io::Result<()> {
        let (socket, peer) = match self.listeners.sockets[listener].accept() {
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => return Ok(()),
            accepted => accepted?,
        };
        let stream = Stream::new(socket, self.tls.as_ref().map(Tls::accept).transpose()?);
        let client = self.machine.open();
        self.connections.resize_with(self.connections.len().max(client + 1), || None);
        let source = &mut SourceFd(&stream.socket.as_fd().as_raw_fd());
        let interest = Interest::READABLE | Interest::WRITABLE;
        let registered = self.poll.registry().register(source, Token(client), interest);
        registered.inspect_err(|_| self.machine.close(client))?;
        self.connections[client] = Some(Connection::new(stream, peer));
        Ok(())
    }

    /// Newcomers wait in the kernel's backlog meanwhile, and those connected are served as ever.
    fn pause_accepting(&mut self, error: &io::Error) {
        self.accept_at = Some(Instant::now() + ACCEPT_RETRY);
        if !mem::replace(&mut self.starved, true) {
            self.warn(format_args!("cannot accept more clients for now: {error}"));
        }
        for client in 0..self.connections.len() {
            let Some(connection) = &self.connections[client] else { continue };
            if !self.machine.is_admitted(client) && connection.since.elapsed() > HANDSHAKE_TIME {
                self.close(client, End::Gone);
            }
        }
    }

    fn warn(&mut self, what: std::fmt::Arguments<'_>) {
        let (since, count) = &mut self.warnings;
        if since.elapsed() > Duration::from_secs(60) {
            (*since, *count) = (Instant::now(), 0);
        }
        *count = count.saturating_add(1);
        let level =
            if *count <= WARNINGS_PER_MINUTE { log::Level::Warn } else { log::Level::Debug };
        log::log!(level, "the store on {} {what}", self.listeners.address);
    }
}

//! The node's one thread. It carries out the protocol's actions on sockets, and tells it what
//! becomes of them. It never runs a collective and never takes the GIL.
//!
//! A process that is out of descriptors must still be able to say so. So some are held in reserve,
//! for links alone: a stream for which there is no other room breaks its group.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::mem::take;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use ringlet_sys::descriptors::{EXHAUSTED, Reserve};
use ringlet_sys::event;
use ringlet_sys::socket::Socket;
use ringlet_work::{Error, TICK, Work};

use super::connection::Connection;
use super::console::{self, Sampler};
use super::extras::ExtraStreams;
use super::send_queue::SendQueue;
use super::{Endpoint, Node};
use crate::control::protocol::{Action, LinkEvent, Peer, Purpose, Target};

/// How long a caller may take to prove itself, and how many unproven ones are kept at once. A real
/// peer that is turned away dials again.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const MAX_UNPROVEN: usize = 512;

const ACCEPT: &str = "accept a peer's connection";

const WAKER: Token = Token(0);
const CONSOLE: Token = Token(1);
const LISTENERS: Token = Token(2);

struct Service {
    node: Arc<Node>,
    poll: Poll,
    listeners: Vec<Socket>,
    /// Where `ringlet status` asks.
    console: Socket,
    sampler: Sampler,
    extras: ExtraStreams,
    reserve: Reserve,
    /// When to accept again, after a failure for want of descriptors.
    accept_at: Option<Instant>,
    connections: HashMap<Token, Connection>,
    last_token: Token,
    /// The callers that have yet to prove themselves, oldest first, with their deadlines.
    unproven: BTreeMap<Token, Instant>,
    send_queues: HashMap<Peer, SendQueue>,
    flushes: Vec<(Option<Peer>, Arc<Work>)>,
}

/// Two ranks that dial each other at once have two links.
pub(super) fn reserved_descriptors(ranks: usize) -> usize {
    (2 * ranks).min(16)
}

pub(super) fn start(
    node: &Arc<Node>,
    listeners: Vec<Socket>,
    warn_after: Duration,
) -> io::Result<()> {
    let reserve = Reserve::new(reserved_descriptors(node.directory.entries.len()))?;
    let poll = Poll::new()?;
    listeners.iter().try_for_each(|listener| register(&poll, listener, LISTENERS))?;
    let (console, sampler) = (console::listen(node)?, Sampler::new(node, warn_after));
    register(&poll, &console, CONSOLE)?;
    let mut state = node.state.lock();
    state.waker = Some(Waker::new(poll.registry(), WAKER)?);
    let (accept_at, connections, unproven, send_queues, flushes) = Default::default();
    let (node, last_token) = (node.clone(), LISTENERS);
    let service = Service {
        extras: ExtraStreams::new(node.clone()),
        node,
        poll,
        listeners,
        console,
        sampler,
        reserve,
        accept_at,
        connections,
        last_token,
        unproven,
        send_queues,
        flushes,
    };
    let thread = std::thread::Builder::new().name("ringlet-node".into());
    state.thread = Some(thread.spawn(|| service.run())?);
    Ok(())
}

fn register(poll: &Poll, socket: &impl AsFd, token: Token) -> io::Result<()> {
    let interest = Interest::READABLE | Interest::WRITABLE;
    poll.registry().register(&mut SourceFd(&socket.as_fd().as_raw_fd()), token, interest)
}

impl Service {
    fn run(mut self) {
        let mut events = Events::with_capacity(128);
        while let Some(actions) = self.take_actions() {
            actions.into_iter().for_each(|action| self.act(action));
            self.dial_extras();
            let is_waiting = |queue: &SendQueue| !queue.frames.is_empty();
            let done = self.flushes.extract_if(.., |(peer, _)| match peer {
                Some(peer) => !self.send_queues.get(peer).is_some_and(is_waiting),
                None => !self.send_queues.values().any(is_waiting),
            });
            done.for_each(|(_, flush)| _ = flush.finish(Ok(())));
            let timeout = self.run_timers();
            let _ = self.reserve.refill();
            if self.poll.poll(&mut events, timeout).is_err() {
                continue;
            }
            for event in &events {
                match event.token() {
                    WAKER => {}
                    CONSOLE => self.accept_commands(),
                    LISTENERS => self.accept(),
                    token => self.serve(token).unwrap_or_else(|error| self.close(token, error)),
                }
            }
        }
    }

    /// `None` when it is time to stop. A flush comes with the actions that it waits for.
    fn take_actions(&mut self) -> Option<Vec<Action>> {
        let mut state = self.node.state.lock();
        self.flushes.append(&mut state.flushes);
        state.thread.is_some().then(|| take(&mut state.protocol.links.actions))
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Send(peer, group, message) => {
                self.send_queues.entry(peer).or_default().push(group, message);
                self.write(peer);
            }
            Action::Dial(target) => {
                if let Err(error) = self.dial(target) {
                    self.node.handle(LinkEvent::DialFailed(target, error));
                }
            }
            Action::HangUp(target) => {
                let dial = self.connections.iter().find(|(_, it)| it.dialling == Some(target));
                dial.map(|(&token, _)| token).and_then(|token| self.release(token));
            }
            Action::Discard(peer) => _ = self.send_queues.remove(&peer),
        }
    }

    fn dial_extras(&mut self) {
        let requests = take(&mut self.node.state.lock().extra_requests);
        for request in requests {
            let connection = self.reserve.refill().ok().and_then(|()| self.extras.dial(request));
            let _ = connection.map(|connection| self.adopt(connection));
        }
    }

    /// Does what is due, and returns how long there is nothing more to do.
    fn run_timers(&mut self) -> Option<Duration> {
        let now = Instant::now();
        if self.accept_at.take_if(|at| *at <= now).is_some() {
            self.accept();
        }
        self.evict_unproven(now);
        self.sampler.run_if_due(&self.node, now);
        self.extras.tidy(now);
        // Here, so that a rank which is stuck or holds the GIL writes its own too.
        if self.node.owes_dump() {
            self.node.on_survey_thread(Node::dump);
        }
        let due = self.node.state.lock().protocol.links.next_timeout();
        if due.is_some_and(|due| due <= now) {
            self.node.handle(LinkEvent::Timeout);
        }
        let next =
            [due, Some(self.sampler.due), self.accept_at, self.unproven.values().next().copied()];
        next.into_iter().flatten().min().map(|at| at - now)
    }

    fn dial(&mut self, target @ (_, purpose): Target) -> io::Result<Token> {
        loop {
            match self.check_reserve(purpose).and_then(|()| Connection::dial(&self.node, target)) {
                Err(error) if error.kind() == EXHAUSTED => {
                    // Callers who may be strangers give way first.
                    if let Some(&oldest) = self.unproven.keys().next() {
                        self.release(oldest);
                    } else if purpose != Purpose::Control || !self.reserve.spend() {
                        self.fail(purpose, "connect to a peer", &error);
                        return Err(error);
                    }
                }
                dialled => return self.adopt(dialled?),
            }
        }
    }

    fn accept_commands(&self) {
        while let Ok((socket, _)) = self.console.accept() {
            if socket.is_own_user().unwrap_or(false) {
                self.node.on_survey_thread(move |node| drop(console::serve(node, socket)));
            }
        }
    }

    fn accept(&mut self) {
        for index in 0..self.listeners.len() {
            loop {
                let (accepted, now) = (self.accept_from(index), Instant::now());
                match accepted.map_err(|error| error.kind()) {
                    Ok(token) => _ = self.unproven.insert(token, now + HANDSHAKE_TIME),
                    Err(ErrorKind::WouldBlock) => break,
                    Err(_) => break self.accept_at = Some(now + TICK),
                }
                self.evict_unproven(now);
            }
        }
    }

    fn accept_from(&mut self, listener: usize) -> io::Result<Token> {
        loop {
            let listener = &self.listeners[listener];
            match Connection::accept(&self.node, listener) {
                // The reserve is lent to one caller at a time, who may be a stranger.
                Err(error) if error.kind() == EXHAUSTED && self.unproven.is_empty() => {
                    // The kernel looks for room before it looks for a caller.
                    if !event::poll([(listener.as_fd(), event::Interest::Read)], Duration::ZERO)? {
                        return Err(ErrorKind::WouldBlock.into());
                    } else if !self.reserve.spend() {
                        self.fail(Purpose::Control, ACCEPT, &error);
                        return Err(error);
                    }
                }
                accepted => return self.adopt(accepted?),
            }
        }
    }

    /// A stream may have only what a full reserve leaves.
    fn check_reserve(&mut self, purpose: Purpose) -> io::Result<()> {
        if purpose == Purpose::Control { Ok(()) } else { self.reserve.refill() }
    }

    /// Breaks the groups that need a connection which this process cannot have.
    fn fail(&self, purpose: Purpose, what: &str, cause: &io::Error) {
        let error = Error::system(what, cause);
        self.node.announce(|state| match purpose {
            Purpose::Control => state.protocol.fail_all(&error),
            Purpose::Data(group, _) => state.protocol.fail(group, error),
            Purpose::Survey | Purpose::Extra(..) => {}
        });
    }

    fn evict_unproven(&mut self, now: Instant) {
        while let Some((&oldest, &deadline)) = self.unproven.first_key_value()
            && (deadline <= now || self.unproven.len() > MAX_UNPROVEN)
        {
            self.release(oldest);
        }
    }

    fn adopt(&mut self, connection: Connection) -> io::Result<Token> {
        self.last_token.0 += 1;
        register(&self.poll, &connection.stream, self.last_token)?;
        self.connections.insert(self.last_token, connection);
        Ok(self.last_token)
    }

    fn release(&mut self, token: Token) -> Option<Connection> {
        self.unproven.remove(&token);
        let connection = self.connections.remove(&token)?;
        let _ =
            self.poll.registry().deregister(&mut SourceFd(&connection.stream.as_fd().as_raw_fd()));
        Some(connection)
    }

    fn close(&mut self, token: Token, error: io::Error) {
        let Some(Connection { dialling, peer, .. }) = self.release(token) else { return };
        if let Some(target) = dialling {
            return self.node.handle(LinkEvent::DialFailed(target, error));
        }
        // A new link would not bring back the messages that could not be read.
        if let Some(peer) = peer.filter(|_| error.kind() == ErrorKind::InvalidData) {
            let from = &self.node.directory.entries[peer].process;
            self.fail(Purpose::Control, &format!("read a message from {from}"), &error);
        }
        if let Some(peer) = peer
            && let Some(queue) = self.send_queues.get_mut(&peer).filter(|it| it.link == Some(token))
        {
            // The next link gets the first frame whole.
            (queue.link, queue.written) = (None, 0);
            self.node.handle(LinkEvent::Closed(peer, error));
        }
    }

    fn serve(&mut self, token: Token) -> io::Result<()> {
        let Some(connection) = self.connections.get_mut(&token) else { return Ok(()) };
        if let Some(peer) = connection.peer {
            while let Some((group, message)) = connection.receive()? {
                match message {
                    Ok(message) => self.node.receive(peer, group, message),
                    Err(error) => self.node.announce(|state| state.protocol.fail(group, error)),
                }
            }
            self.write(peer);
            return Ok(());
        }
        if let Some(target) = connection.dialling {
            connection.check_connected(&self.node)?;
            self.node.handle(LinkEvent::Connected(target));
        }
        connection.shake_hands(&self.node)?.map_or(Ok(()), |target| self.establish(token, target))
    }

    fn establish(&mut self, token: Token, target @ (peer, purpose): Target) -> io::Result<()> {
        if let Purpose::Survey | Purpose::Extra(..) = purpose {
            let connection = self.release(token).filter(|_| self.check_reserve(purpose).is_ok());
            let Some(connection) = connection else { return Ok(()) };
            if let Purpose::Extra(group, channel, id) = purpose {
                return self.extras.establish(connection, (peer, group, channel), id);
            }
            self.node.on_survey_thread(move |node| drop(node.answer(peer, connection)));
            return Ok(());
        }
        let Some(connection) = self.connections.get_mut(&token) else { return Ok(()) };
        if purpose != Purpose::Control {
            connection.limit_silence(None)?;
        }
        let dialled = connection.dialling.take().is_some();
        connection.peer = Some(peer);
        self.unproven.remove(&token);
        self.node.handle(LinkEvent::Established { target, dialled });
        let Purpose::Data(group, channel) = purpose else {
            // If both ends dialled, each writes to the link that it had first and reads both.
            self.send_queues.entry(peer).or_default().link.get_or_insert(token);
            return self.serve(token);
        };
        let Some(Connection { stream, .. }) = self.release(token) else { return Ok(()) };
        if !dialled && let Err(error) = self.check_reserve(purpose) {
            self.fail(purpose, ACCEPT, &error);
        } else {
            let end = if dialled { Endpoint::Dialled(stream) } else { Endpoint::Accepted(stream) };
            self.node.announce(|state| state.deliver(peer, group, channel, end));
        }
        Ok(())
    }

    fn write(&mut self, peer: Peer) {
        if let Some(queue) = self.send_queues.get_mut(&peer)
            && let Some(link) = queue.link.and_then(|token| self.connections.get_mut(&token))
        {
            queue.write(&mut link.stream);
        }
    }
}

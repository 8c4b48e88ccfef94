//! The node's one thread. It accepts and dials connections, carries control messages, and learns
//! from its sockets which peers are gone. It never runs a collective and never takes the GIL.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use ringlet_work::fork::Guarded;
use ringlet_work::{Error, TICK, Work};
use socket2::Socket;

use super::commands::{COMMANDS, Command, Commands};
use super::dial::{Dial, Failure, Next};
use super::directory::{Peer, random};
use super::handshake::{Handshake, Purpose, Refusal};
use super::link::Link;
use super::message::{self, Parser};
use super::registry::Registry;
use super::send_queue::SendQueue;
use crate::region::Region;

/// How long a caller may take to prove itself, and how many unproven ones are kept at once.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const MAX_UNAUTHENTICATED: usize = 512;

enum Stage {
    /// `connected` once the other host has answered.
    Dialling {
        dial: Dial,
        handshake: Handshake,
        connected: bool,
    },
    Accepting {
        since: Instant,
        handshake: Handshake,
    },
    Control {
        peer: Peer,
        parser: Parser,
    },
}

pub(super) struct Service {
    registry: Arc<Registry>,
    commands: Arc<Commands>,
    poll: Poll,
    /// Their tokens are their indices.
    listeners: Vec<Guarded<Socket>>,
    /// Whether accepting failed for want of descriptors, and must be tried again.
    backlogged: bool,
    connections: HashMap<Token, (Link, Stage)>,
    next_token: usize,
    send_queues: HashMap<Peer, SendQueue>,
    retries: Vec<(Instant, Dial)>,
    flushes: Vec<(Option<Peer>, Arc<Work>)>,
    /// How long a host may be silent.
    silence_limit: Duration,
}

impl Service {
    pub(super) fn new(
        registry: Arc<Registry>,
        commands: Arc<Commands>,
        poll: Poll,
        listeners: Vec<Guarded<Socket>>,
        host_timeout: Duration,
    ) -> io::Result<Self> {
        for (index, listener) in listeners.iter().enumerate() {
            let source = &mut SourceFd(&listener.as_raw_fd());
            poll.registry().register(source, Token(index), Interest::READABLE)?;
        }
        Ok(Self {
            registry,
            commands,
            poll,
            next_token: listeners.len(),
            listeners,
            backlogged: false,
            connections: HashMap::new(),
            send_queues: HashMap::new(),
            retries: Vec::new(),
            flushes: Vec::new(),
            // Leaves time for the last probe and for the news to spread.
            silence_limit: host_timeout.saturating_sub(Duration::from_secs(2)).mul_f32(0.9),
        })
    }

    pub(super) fn run(mut self) {
        let mut events = Events::with_capacity(128);
        while self.run_commands() {
            let timeout = self.run_timers();
            self.finish_flushes();
            if self.poll.poll(&mut events, timeout).is_err() {
                continue;
            }
            for event in &events {
                match event.token() {
                    COMMANDS => {}
                    Token(index) if index < self.listeners.len() => self.accept(),
                    token => self.serve(token),
                }
            }
        }
        self.commands.close();
    }

    fn finish_flushes(&mut self) {
        let done = self.flushes.extract_if(.., |(peer, _)| match peer {
            Some(peer) => self.send_queues.get(peer).is_none_or(SendQueue::is_empty),
            None => self.send_queues.values().all(SendQueue::is_empty),
        });
        for (_, flush) in done {
            flush.finish(Ok(()));
        }
    }

    /// Returns `false` when told to stop.
    fn run_commands(&mut self) -> bool {
        for command in self.commands.take() {
            match command {
                Command::Send { peer, group, message, file } => {
                    if let (None, Ok(frame)) =
                        (self.registry.loss(peer), message::encode(group, &message))
                    {
                        self.send_queues.entry(peer).or_default().push(frame, file);
                        self.flush_queue(peer);
                    }
                }
                Command::Dial { peer, purpose } => self.dial(Dial::new(peer, purpose)),
                Command::Flush(peer, work) => self.flushes.push((peer, work)),
                Command::Stop => return false,
            }
        }
        true
    }

    /// Does what is due, and returns how long there is nothing more to do.
    fn run_timers(&mut self) -> Option<Duration> {
        let now = Instant::now();
        for (_, dial) in self.retries.extract_if(.., |(at, _)| *at <= now).collect::<Vec<_>>() {
            self.dial(dial);
        }
        if std::mem::take(&mut self.backlogged) {
            self.accept();
        }
        let deadlines = self.connections.iter().filter_map(|(&token, (_, stage))| match stage {
            Stage::Accepting { since, .. } => Some((*since + HANDSHAKE_TIME, token)),
            Stage::Dialling { dial, connected: false, .. } => {
                Some((dial.since + self.silence_limit, token))
            }
            _ => None,
        });
        let (due, coming): (Vec<_>, Vec<_>) = deadlines.partition(|(at, _)| *at <= now);
        for (_, token) in due {
            self.close(token, io::Error::from(ErrorKind::TimedOut).into());
        }
        let retries = self.retries.iter().map(|(at, _)| *at);
        let next = coming.iter().map(|(at, _)| *at).chain(retries);
        next.chain(self.backlogged.then(|| now + TICK)).min().map(|at| at - now)
    }

    fn accept(&mut self) {
        for index in 0..self.listeners.len() {
            loop {
                let accepted = Link::accept(&self.listeners[index], self.silence_limit);
                match accepted.and_then(|link| Ok((link, random()?))) {
                    Ok((link, nonce)) => {
                        self.evict_unauthenticated();
                        let handshake = Handshake::accept(
                            self.registry.directory.secret,
                            self.registry.me,
                            nonce,
                        );
                        self.adopt(link, Stage::Accepting { since: Instant::now(), handshake });
                    }
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                    Err(error) => {
                        self.backlogged |= error.kind() != ErrorKind::WouldBlock;
                        break;
                    }
                }
            }
        }
    }

    /// Makes room for one more unproven caller. A real peer that is evicted dials again.
    fn evict_unauthenticated(&mut self) {
        let unauthenticated = self
            .connections
            .iter()
            .filter(|(_, (_, stage))| matches!(stage, Stage::Accepting { .. }));
        let unauthenticated: Vec<_> = unauthenticated.map(|(&token, _)| token).collect();
        if let (true, Some(&oldest)) =
            (unauthenticated.len() >= MAX_UNAUTHENTICATED, unauthenticated.iter().min())
        {
            self.close(oldest, Failure::Refused(Refusal::Unauthenticated));
        }
    }

    fn dial(&mut self, dial: Dial) {
        let link =
            dial.address(&self.registry).and_then(|to| Link::connect(&to, self.silence_limit));
        match link.and_then(|link| Ok((link, random()?))) {
            Ok((link, nonce)) => {
                let (secret, me) = (self.registry.directory.secret, self.registry.me);
                let handshake = Handshake::dial(secret, me, nonce, dial.peer, dial.purpose);
                self.adopt(link, Stage::Dialling { dial, handshake, connected: false });
            }
            Err(error) => self.dial_failed(dial, error.into()),
        }
    }

    fn dial_failed(&mut self, mut dial: Dial, failure: Failure) {
        let send_queue = self.send_queues.entry(dial.peer).or_default();
        match dial.failed(&self.registry, failure, self.silence_limit, send_queue.met) {
            Next::RetryIn(delay) => self.retries.push((Instant::now() + delay, dial)),
            Next::Lost { how, certain } => {
                send_queue.clear();
                self.registry.lose(dial.peer, how, certain);
            }
        }
    }

    fn adopt(&mut self, link: Link, stage: Stage) {
        let token = Token(self.next_token);
        self.next_token += 1;
        let source = &mut SourceFd(&link.socket.as_raw_fd());
        let registered =
            self.poll.registry().register(source, token, Interest::READABLE | Interest::WRITABLE);
        self.connections.insert(token, (link, stage));
        if let Err(error) = registered {
            self.close(token, error.into());
        }
    }

    fn release(&mut self, token: Token) -> Option<(Link, Stage)> {
        let (link, stage) = self.connections.remove(&token)?;
        let _ = self.poll.registry().deregister(&mut SourceFd(&link.socket.as_raw_fd()));
        Some((link, stage))
    }

    fn close(&mut self, token: Token, failure: Failure) {
        match self.release(token) {
            Some((_, Stage::Dialling { mut dial, connected, .. })) => {
                if connected && !failure.is_silence() {
                    dial.since = Instant::now();
                }
                self.dial_failed(dial, failure);
            }
            Some((_, Stage::Control { peer, .. })) => {
                let send_queue = self.send_queues.entry(peer).or_default();
                if !send_queue.lose_link(token) {
                    return;
                }
                send_queue.dialling = true;
                let mut dial = Dial::new(peer, Purpose::Control);
                if failure.is_silence() {
                    // The kernel has been patient already.
                    dial.since = dial.since.checked_sub(self.silence_limit).unwrap_or(dial.since);
                    self.dial_failed(dial, failure);
                } else {
                    self.dial(dial);
                }
            }
            Some((_, Stage::Accepting { .. })) | None => {}
        }
    }

    fn serve(&mut self, token: Token) {
        if let Err(failure) = self.shake_hands(token).and_then(|()| self.read_messages(token)) {
            self.close(token, failure);
        } else if let Some(&(_, Stage::Control { peer, .. })) = self.connections.get(&token) {
            self.flush_queue(peer);
        }
    }

    fn shake_hands(&mut self, token: Token) -> Result<(), Failure> {
        let (link, handshake) = match self.connections.get_mut(&token) {
            Some((link, Stage::Dialling { handshake, connected, .. })) => {
                link.socket.take_error()?.map_or(Ok(()), Err)?;
                *connected = true;
                (link, handshake)
            }
            Some((link, Stage::Accepting { handshake, .. })) => (link, handshake),
            _ => return Ok(()),
        };
        let mut decision = Ok(());
        loop {
            // A few bytes always fit a new socket.
            let outgoing = handshake.take_outgoing();
            if !outgoing.is_empty() && link.write(&outgoing, None)? < outgoing.len() {
                return Err(io::Error::from(ErrorKind::WriteZero).into());
            }
            decision.map_err(Failure::Refused)?;
            if let Some((peer, purpose)) = handshake.established() {
                return self.establish(token, peer, purpose);
            }
            let mut buffer = [0; 64];
            let Some(bytes) = link.read(&mut buffer[..handshake.wanted()])? else { return Ok(()) };
            decision = handshake.feed(bytes);
        }
    }

    fn establish(&mut self, token: Token, peer: Peer, purpose: Purpose) -> Result<(), Failure> {
        if peer >= self.registry.directory.entries.len() {
            return Err(Failure::Refused(Refusal::Unauthenticated));
        }
        let send_queue = self.send_queues.entry(peer).or_default();
        send_queue.met = true;
        if purpose == Purpose::Control {
            // If both ends dialled, each writes to the link that it had first and reads both.
            send_queue.link.get_or_insert(token);
            if let Some((_, stage)) = self.connections.get_mut(&token) {
                send_queue.dialling &= !matches!(stage, Stage::Dialling { .. });
                *stage = Stage::Control { peer, parser: Parser::default() };
            }
        } else if let Some((link, stage)) = self.release(token).filter(|(link, _)| !link.is_local) {
            let dialled = matches!(stage, Stage::Dialling { .. });
            match link.into_stream() {
                Ok(stream) => self.registry.deliver_stream(peer, purpose, dialled, stream),
                Err(error) => self.registry.lose(peer, format!("no stream to it: {error}"), false),
            }
        }
        Ok(())
    }

    fn read_messages(&mut self, token: Token) -> Result<(), Failure> {
        let Some((link, Stage::Control { peer, parser })) = self.connections.get_mut(&token) else {
            return Ok(());
        };
        let mut buffer = [0; 4096];
        while let Some(bytes) = link.read(&mut buffer)? {
            parser.feed(bytes);
            while let Some((group, message)) = parser.next().map_err(io::Error::other)? {
                let memory = message.has_memory().then(|| {
                    // The kernel drops a descriptor that the process has no room for.
                    let file =
                        link.files.pop_front().ok_or(io::Error::from(rustix::io::Errno::MFILE));
                    let region = file.and_then(Region::map).map(Arc::new);
                    region.map_err(|cause| Error::system("map a peer's memory", cause))
                });
                self.registry.deliver(*peer, group, message, memory);
            }
        }
        Ok(())
    }

    /// Writes what the link will take, or starts to make one.
    fn flush_queue(&mut self, peer: Peer) {
        let send_queue = self.send_queues.entry(peer).or_default();
        if let Some((link, _)) = send_queue.link.and_then(|token| self.connections.get(&token)) {
            send_queue.write(link);
        } else if !send_queue.is_empty() && !std::mem::replace(&mut send_queue.dialling, true) {
            self.dial(Dial::new(peer, Purpose::Control));
        }
    }
}

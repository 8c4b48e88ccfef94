//! One socket between two nodes: how it is made, watched by the kernel, proved and read.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringlet_net::{Route, Stream, StreamHandshake};
use ringlet_sys::descriptors::make_room;
use ringlet_sys::event::{Interest, poll};
use ringlet_sys::memory::{Region, SharedMemory};
use ringlet_sys::random;
use ringlet_sys::socket::{Address, Socket};
use ringlet_work::handshake::{Handshake, Secret};
use ringlet_work::{Error, Result};

use super::Node;
use super::extras::DialledExtra;
use crate::control::protocol::report::SurveyMessage;
use crate::control::protocol::{GroupId, Message, Parser, Peer, Purpose, Target, VERSION, encode};
use crate::control::setup::Credential;

/// Room for the dialler's rank, purpose and credential.
const HELLO: usize = 48;
/// How long an address may be silent, where there are others to try or the stream can be done without.
const TRIAL_TIME: Duration = Duration::from_secs(2);

pub(super) struct Connection {
    pub(super) stream: Stream,
    is_local: bool,
    /// Which of the peer's addresses is being dialled, if it has more to try.
    on_trial: Option<(Peer, usize)>,
    pub(super) extra: Option<DialledExtra>,
    /// What this node is dialling, until the handshake has ended.
    pub(super) dialling: Option<Target>,
    /// The other end, once this is a link.
    pub(super) peer: Option<Peer>,
    handshake: StreamHandshake<HELLO>,
    parser: Parser,
    /// Descriptors that have come, for the frames that they came with.
    files: VecDeque<OwnedFd>,
    /// Why none could come with the last read.
    no_room: Option<io::Error>,
}

impl Connection {
    pub(super) fn dial(node: &Node, target @ (peer, _): Target) -> io::Result<Self> {
        let entry = &node.directory.entries[peer];
        let (address, is_local) = match entry.addresses[..] {
            [] => (entry.token.local_address(), true),
            [only] => (Address::Tcp(only), false),
            ref several => {
                let index = node.failovers[peer].in_use();
                let route = Route { source: None, destination: several[index] };
                let on_trial = Some((peer, index));
                let connection = fail_over(node, on_trial, Self::try_route(node, target, route))?;
                return Ok(Self { on_trial, ..connection });
            }
        };
        Self::dialled(node, target, Socket::connect(&address)?, is_local)
    }

    /// Gives up soon if the route is silent.
    pub(super) fn try_route(node: &Node, target: Target, route: Route) -> io::Result<Self> {
        let socket = Socket::connect_from(route.source, &Address::Tcp(route.destination))?;
        let connection = Self::dialled(node, target, socket, false)?;
        let share = node.silence_limit / node.directory.entries[target.0].addresses.len() as u32;
        connection.stream.socket().set_user_timeout(Some(share.min(TRIAL_TIME)))?;
        Ok(connection)
    }

    fn dialled(node: &Node, target: Target, socket: Socket, is_local: bool) -> io::Result<Self> {
        let mut hello = [0; HELLO];
        let caller = ((node.me, target.1), node.directory.credential);
        postcard::to_slice(&caller, &mut hello).map_err(io::Error::other)?;
        let handshake = Handshake::dial(&secret(node, target.0), VERSION, random()?, hello);
        Self::new(node, socket, is_local, handshake, Some(target))
    }

    pub(super) fn accept(node: &Node, listener: &Socket) -> io::Result<Self> {
        let (socket, from) = listener.accept()?;
        let handshake = Handshake::accept(&secret(node, node.me), VERSION, random()?);
        Self::new(node, socket, from.is_none(), handshake, None)
    }

    fn new(
        node: &Node,
        socket: Socket,
        is_local: bool,
        handshake: Handshake<HELLO>,
        dialling: Option<Target>,
    ) -> io::Result<Self> {
        let encrypts = node.directory.encrypts && !is_local;
        let handshake = StreamHandshake::new(handshake, dialling.is_some(), encrypts);
        let (on_trial, extra, peer, parser, files, no_room) = Default::default();
        let stream = Stream::new(socket);
        let connection = Self {
            stream,
            is_local,
            on_trial,
            extra,
            dialling,
            peer,
            handshake,
            parser,
            files,
            no_room,
        };
        connection.limit_silence(Some(node.silence_limit)).map(|()| connection)
    }

    /// A stream for data has no limit, since it must outlast a peer that is not reading yet.
    pub(super) fn limit_silence(&self, limit: Option<Duration>) -> io::Result<()> {
        if self.is_local {
            return Ok(());
        }
        self.stream.socket().set_keepalive(limit)?;
        self.stream.socket().set_user_timeout(limit)
    }

    /// The error, if a dial whose socket has become writable has failed.
    pub(super) fn check_connected(&self, node: &Node) -> io::Result<()> {
        fail_over(node, self.on_trial, self.stream.socket().check_connected())?;
        self.on_trial.map_or(Ok(()), |_| self.limit_silence(Some(node.silence_limit)))
    }

    /// Who is at the other end and why, once both have proved themselves. The caller of an extra
    /// stream is then still to be [welcomed](Self::welcome).
    pub(super) fn shake_hands(&mut self, node: &Node) -> io::Result<Option<Target>> {
        let Some(hello) = fail_over(node, self.on_trial, self.exchange_proofs())? else {
            return Ok(None);
        };
        self.on_trial.into_iter().for_each(|(peer, index)| node.failovers[peer].succeeded(index));
        let target = self.dialling.map_or_else(|| caller(node, &hello), Ok)?;
        if self.dialling.is_some() || !matches!(target.1, Purpose::Extra(..)) {
            self.welcome()?;
        }
        Ok(Some(target))
    }

    fn exchange_proofs(&mut self) -> io::Result<Option<[u8; HELLO]>> {
        let mut verdict = Ok(());
        while self.handshake.established().is_none() {
            let written = self.write_handshake();
            verdict.map_err(io::Error::other).and(written)?;
            let mut buffer = [0; 128];
            let Some(bytes) = self.read_raw(&mut buffer[..self.handshake.wanted()])? else { break };
            verdict = self.handshake.feed(bytes);
            // A stranger does not get to use up this process's descriptors.
            self.files.clear();
        }
        Ok(self.handshake.established())
    }

    /// Ends the handshake.
    pub(super) fn welcome(&mut self) -> io::Result<()> {
        self.write_handshake()?;
        let cipher = self.handshake.take_cipher().map_err(io::Error::other)?;
        cipher.into_iter().for_each(|cipher| self.stream.encrypt(cipher));
        Ok(())
    }

    /// A few bytes always fit a new socket.
    fn write_handshake(&mut self) -> io::Result<()> {
        self.stream.write_all(&self.handshake.take_outgoing())
    }

    /// The next message on a link, or why the memory that it brought cannot be had.
    pub(super) fn receive(&mut self) -> io::Result<Option<(GroupId, Result<Message>)>> {
        loop {
            match self.parser.next().map_err(io::Error::other)? {
                Some((group, Message::Memory { channel, .. })) => {
                    let message =
                        self.map_file().map(|it| Message::Memory { channel, memory: Some(it) });
                    return Ok(Some((group, message)));
                }
                Some((group, message)) => return Ok(Some((group, Ok(message)))),
                None => {
                    // The kernel drops a descriptor that the process has no room for.
                    self.no_room = make_room(1).err();
                    let mut buffer = [0; 4096];
                    let Some(bytes) = self.read(&mut buffer)? else { return Ok(None) };
                    self.parser.feed(bytes);
                }
            }
        }
    }

    /// The next message on a connection of a survey.
    pub(super) fn receive_survey(&mut self) -> io::Result<Option<SurveyMessage>> {
        match self.receive()? {
            None => Ok(None),
            Some((_, Ok(Message::Survey(message)))) => Ok(Some(message)),
            Some(_) => Err(ErrorKind::InvalidData.into()),
        }
    }

    pub(super) fn await_survey(&mut self, limit: Duration) -> io::Result<SurveyMessage> {
        let deadline = Instant::now() + limit;
        loop {
            if let Some(message) = self.receive_survey()? {
                return Ok(message);
            }
            let left =
                deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            poll([(self.stream.as_fd(), Interest::Read)], left)?;
        }
    }

    pub(super) fn send_survey(
        &mut self,
        message: SurveyMessage,
        limit: Duration,
    ) -> io::Result<()> {
        let frame = encode(0, &Message::Survey(message)).map_err(io::Error::other)?;
        write_within(&mut self.stream, &frame, limit)
    }

    fn map_file(&mut self) -> Result<SharedMemory> {
        let dropped = || io::Error::other("its descriptor was dropped; check `ulimit -n`");
        let file =
            self.files.pop_front().ok_or_else(|| self.no_room.take().unwrap_or_else(dropped));
        let region =
            file.and_then(Region::map).map_err(|e| Error::system("map a peer's memory", e))?;
        Ok(SharedMemory { region: Arc::new(region), file: None })
    }

    /// `None` if nothing has come. The end of the stream is an error.
    fn read<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
        if self.is_local {
            return self.read_raw(buffer);
        }
        filled(self.stream.read(buffer), buffer)
    }

    /// Like `read`, from the socket itself. It takes descriptors too, and reads nothing ahead.
    fn read_raw<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
        let read = self.stream.socket().read_with_file(buffer);
        filled(read.map(|(len, file)| (self.files.extend(file), len).1), buffer)
    }
}

fn filled(read: io::Result<usize>, buffer: &[u8]) -> io::Result<Option<&[u8]>> {
    match read {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Ok(len) => Ok(Some(&buffer[..len])),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(error),
    }
}

fn fail_over<T>(
    node: &Node,
    tried: Option<(Peer, usize)>,
    outcome: io::Result<T>,
) -> io::Result<T> {
    let Some((peer, index)) = tried else { return outcome };
    let count = node.directory.entries[peer].addresses.len();
    outcome.map_err(|error| node.failovers[peer].failed(index, count, error))
}

pub(super) fn write_within(
    socket: &mut (impl Write + AsFd),
    mut bytes: &[u8],
    limit: Duration,
) -> io::Result<()> {
    let deadline = Instant::now() + limit;
    while !bytes.is_empty() {
        match socket.write(bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && Instant::now() < deadline => {
                poll([(socket.as_fd(), Interest::Write)], deadline - Instant::now())?;
            }
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

/// The rank and purpose in a hello, if its credential is that rank's.
fn caller(node: &Node, hello: &[u8]) -> io::Result<Target> {
    let (target, credential): (Target, Credential) =
        postcard::from_bytes(hello).map_err(io::Error::other)?;
    let entry = node.directory.entries.get(target.0);
    let is_genuine = entry.is_some_and(|entry| entry.token == credential.token());
    is_genuine.then_some(target).ok_or(ErrorKind::PermissionDenied.into())
}

/// A proof holds for one node, not for whichever has its address or its rank now.
fn secret(node: &Node, listener: Peer) -> Secret {
    Secret::new(&node.directory.key, &node.directory.entries[listener].token.0)
}

//! One socket between two nodes: how it is made, watched by the kernel, proved and read.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use ringlet_sys::descriptors::make_room;
use ringlet_sys::memory::{Region, SharedMemory};
use ringlet_sys::random;
use ringlet_sys::socket::{Address, Socket};
use ringlet_work::handshake::{Handshake, Secret};
use ringlet_work::{Error, Result};

use super::Node;
use crate::control::protocol::{GroupId, Message, Parser, Peer, Target, VERSION};
use crate::control::setup::Credential;

/// Room for the dialler's rank, purpose and credential.
const HELLO: usize = 40;

pub(super) struct Connection {
    pub(super) socket: Socket,
    /// What this node is dialling, until the handshake has ended.
    pub(super) dialling: Option<Target>,
    /// The other end, once this is a link.
    pub(super) peer: Option<Peer>,
    handshake: Handshake<HELLO>,
    parser: Parser,
    /// Descriptors that have come, for the frames that they came with.
    files: VecDeque<OwnedFd>,
    /// Why none could come with the last read.
    no_room: Option<io::Error>,
}

impl Connection {
    pub(super) fn dial(node: &Node, (peer, purpose): Target) -> io::Result<Self> {
        let mut hello = [0; HELLO];
        let caller = ((node.me, purpose), node.directory.credential);
        postcard::to_slice(&caller, &mut hello).map_err(io::Error::other)?;
        let handshake = Handshake::dial(&secret(node, peer), VERSION, random()?, hello);
        let entry = &node.directory.entries[peer];
        let address = entry.address.map_or_else(|| entry.token.local_address(), Address::Tcp);
        let connection =
            Self::new(node, Socket::connect(&address)?, entry.address.is_none(), handshake)?;
        Ok(Self { dialling: Some((peer, purpose)), ..connection })
    }

    pub(super) fn accept(node: &Node, listener: &Socket) -> io::Result<Self> {
        let (socket, from) = listener.accept()?;
        let handshake = Handshake::accept(&secret(node, node.me), VERSION, random()?);
        Self::new(node, socket, from.is_none(), handshake)
    }

    fn new(
        node: &Node,
        socket: Socket,
        is_local: bool,
        handshake: Handshake<HELLO>,
    ) -> io::Result<Self> {
        if !is_local {
            socket.set_keepalive(Some(node.silence_limit))?;
            socket.set_user_timeout(Some(node.silence_limit))?;
        }
        let (dialling, peer, parser, files, no_room) = Default::default();
        Ok(Self { socket, dialling, peer, handshake, parser, files, no_room })
    }

    /// Who is at the other end and why, once both have proved themselves.
    pub(super) fn shake_hands(&mut self, node: &Node) -> io::Result<Option<Target>> {
        let mut verdict = Ok(());
        loop {
            // A few bytes always fit a new socket.
            let written = (&self.socket).write_all(&self.handshake.take_outgoing());
            verdict.map_err(io::Error::other).and(written)?;
            if let Some(hello) = self.handshake.established() {
                return self.dialling.map_or_else(|| caller(node, &hello), Ok).map(Some);
            }
            let mut buffer = [0; 128];
            let Some(bytes) = self.read(&mut buffer[..self.handshake.wanted()])? else {
                return Ok(None);
            };
            verdict = self.handshake.feed(bytes);
            // A stranger does not get to use up this process's descriptors.
            self.files.clear();
        }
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
        match self.socket.read_with_file(buffer) {
            Ok((0, _)) => Err(ErrorKind::UnexpectedEof.into()),
            Ok((len, file)) => {
                self.files.extend(file);
                Ok(Some(&buffer[..len]))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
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

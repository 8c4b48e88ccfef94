//! One socket between two nodes: how it is made, watched by the kernel, written and read.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use ringlet_work::fork::Guarded;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

/// A descriptor that goes with a frame.
pub(super) type Attachment = Arc<Guarded<OwnedFd>>;

pub(super) struct Link {
    pub(super) socket: Guarded<Socket>,
    pub(super) is_local: bool,
    /// Descriptors that have come, for the frames that they came with.
    pub(super) files: VecDeque<OwnedFd>,
}

impl Link {
    /// Starts to connect. A TCP socket becomes writable when that is done.
    pub(super) fn connect(address: &SockAddr, silence_limit: Duration) -> io::Result<Self> {
        let socket =
            Guarded::open(|| Socket::new(address.domain(), Type::STREAM.nonblocking(), None))?;
        match socket.connect(address) {
            Err(error)
                if error.raw_os_error() != Some(rustix::io::Errno::INPROGRESS.raw_os_error()) =>
            {
                Err(error)
            }
            _ => Self::new(socket, address.is_unix(), silence_limit),
        }
    }

    pub(super) fn accept(listener: &Socket, silence_limit: Duration) -> io::Result<Self> {
        let socket = Guarded::open(|| Ok(listener.accept()?.0))?;
        socket.set_nonblocking(true)?;
        Self::new(socket, listener.local_addr()?.is_unix(), silence_limit)
    }

    fn new(socket: Guarded<Socket>, is_local: bool, silence_limit: Duration) -> io::Result<Self> {
        if is_local {
            if net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
        } else {
            // The peer's kernel answers these probes even while its process is stopped, so a
            // rank that is slow is never taken for a host that is gone.
            let second = Duration::from_secs(1);
            let probes = TcpKeepalive::new().with_time((silence_limit / 4).max(second));
            socket.set_tcp_keepalive(&probes.with_interval(second))?;
            socket.set_tcp_user_timeout(Some(silence_limit))?;
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self { socket, is_local, files: VecDeque::new() })
    }

    /// The socket as a data stream, which must outlast a peer that is not reading yet.
    pub(super) fn into_stream(self) -> io::Result<Guarded<std::net::TcpStream>> {
        self.socket.set_keepalive(false)?;
        self.socket.set_tcp_user_timeout(None)?;
        Guarded::open(|| Ok(self.socket.try_clone()?.into()))
    }

    pub(super) fn write(&self, bytes: &[u8], file: Option<&Attachment>) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let file = file.map(|file| file.as_fd());
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        Ok(net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
    }

    /// `None` if nothing has come. The end of the stream is an error.
    pub(super) fn read<'a>(&mut self, buffer: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let into = &mut [IoSliceMut::new(buffer)];
        let got = match net::recvmsg(&self.socket, into, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(received) if received.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(received) => received.bytes,
            Err(rustix::io::Errno::AGAIN) => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(files) = message {
                self.files.extend(files);
            }
        }
        Ok(Some(&buffer[..got]))
    }
}

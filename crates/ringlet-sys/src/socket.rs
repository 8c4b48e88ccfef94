//! TCP and Unix sockets. They never raise SIGPIPE, which a host program may not ignore, forked
//! children do not keep them, and no call blocks unless its name says so.

use std::ffi::c_int;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::ioctl::{Getter, Opcode, ioctl};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use socket2::{SockAddr, TcpKeepalive, Type};

use crate::descriptors;
use crate::fork::Guarded;

const SEND: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);
/// The kernel cuts this down to `somaxconn`.
const BACKLOG: i32 = i32::MAX;

/// Where a socket listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// `[::]` takes both families.
    Tcp(SocketAddr),
    /// An abstract Unix address, which leaves no file and dies with its socket.
    Local(String),
}

impl Address {
    fn encode(&self) -> io::Result<SockAddr> {
        match self {
            Self::Tcp(address) => Ok((*address).into()),
            Self::Local(name) => SockAddr::unix(format!("\0{name}")),
        }
    }
}

/// A listener, a stream or a datagram socket. TCP streams have `TCP_NODELAY` set.
#[derive(Debug)]
pub struct Socket(Guarded<socket2::Socket>);

impl Socket {
    fn open(address: &SockAddr, kind: Type) -> io::Result<Self> {
        let open = || {
            descriptors::open(|| socket2::Socket::new(address.domain(), kind.nonblocking(), None))
        };
        let socket = Guarded::open(open).map_err(|error| match error.raw_os_error() {
            // A host without IPv6 has none of its addresses.
            Some(libc::EAFNOSUPPORT) => io::Error::from_raw_os_error(libc::EADDRNOTAVAIL),
            _ => error,
        })?;
        if !address.is_unix() {
            socket.set_tcp_nodelay(true)?;
        }
        Ok(Self(socket))
    }

    /// A listener, which hands its options on to the streams that it accepts.
    pub fn listen(address: &Address) -> io::Result<Self> {
        let address = address.encode()?;
        let Self(socket) = Self::open(&address, Type::STREAM)?;
        // A restarted job must get its port back while the old connections are in TIME_WAIT. But
        // two sockets that allow reuse while the kernel picks their ports may get the same one.
        socket.set_reuse_address(address.as_socket().is_some_and(|at| at.port() != 0))?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address)?;
        socket.listen(BACKLOG)?;
        socket.set_reuse_address(true)?;
        Ok(Self(socket))
    }

    /// Listens on a TCP socket that is bound already.
    pub fn listen_on(bound: OwnedFd) -> io::Result<Self> {
        let socket = Guarded::open(|| Ok(socket2::Socket::from(bound)))?;
        socket.set_nonblocking(true)?;
        socket.set_cloexec(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.listen(BACKLOG)?;
        Ok(Self(socket))
    }

    /// The next caller, with its address if it is not local.
    pub fn accept(&self) -> io::Result<(Self, Option<SocketAddr>)> {
        let mut from = None;
        let accept = || {
            let (socket, address) = self.0.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
            from = address.as_socket();
            Ok(socket)
        };
        Ok((Self(Guarded::open(|| descriptors::open(accept))?), from))
    }

    /// Starts to connect. Once the socket is writable, [`Self::check_connected`] says how it went.
    pub fn connect(address: &Address) -> io::Result<Self> {
        Self::connect_from(None, address)
    }

    /// Like [`Self::connect`], from one of this host's addresses.
    pub fn connect_from(source: Option<IpAddr>, address: &Address) -> io::Result<Self> {
        let address = address.encode()?;
        let socket = Self::open(&address, Type::STREAM)?;
        source.map_or(Ok(()), |ip| socket.0.bind(&SocketAddr::new(ip, 0).into()))?;
        match socket.0.connect(&address) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    /// The error, if connecting has failed.
    pub fn check_connected(&self) -> io::Result<()> {
        self.0.take_error()?.map_or(Ok(()), Err)?;
        // With nobody listening, the kernel may pick the very port as the source, and connect
        // the socket to itself.
        if self.0.peer_addr().ok() == Some(self.0.local_addr()?) {
            self.0.set_linger(Some(Duration::ZERO))?;
            return Err(io::Error::from_raw_os_error(libc::ECONNREFUSED));
        }
        Ok(())
    }

    /// A socket that reads the datagrams for `address`.
    pub fn bind_datagram(address: &Address) -> io::Result<Self> {
        let address = address.encode()?;
        let socket = Self::open(&address, Type::DGRAM)?;
        socket.0.bind(&address).map(|()| socket)
    }

    /// Sends a datagram.
    pub fn send_to(&self, bytes: &[u8], address: &Address) -> io::Result<usize> {
        self.0.send_to(bytes, &address.encode()?)
    }

    /// Whether the other end of a local stream is a process of this one's user.
    pub fn is_own_user(&self) -> io::Result<bool> {
        Ok(net::sockopt::socket_peercred(self)?.uid == rustix::process::geteuid())
    }

    /// A TCP socket's own address.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()?.as_socket().ok_or(ErrorKind::AddrNotAvailable.into())
    }

    /// The address of a TCP stream's other end.
    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        self.0.peer_addr()?.as_socket().ok_or(ErrorKind::AddrNotAvailable.into())
    }

    /// The bytes that were written to a TCP stream, and that the other host has not acknowledged.
    #[allow(unsafe_code)]
    pub fn unacknowledged(&self) -> io::Result<usize> {
        // SAFETY: on a socket this request is SIOCOUTQ, which writes one int and nothing else.
        let bytes = unsafe { ioctl(self, Getter::<{ libc::TIOCOUTQ as Opcode }, c_int>::new()) }?;
        Ok(bytes.try_into().unwrap_or(0))
    }

    /// Has a TCP stream take no more while it holds this many bytes that it has not begun to send.
    pub fn limit_unsent(&self, bytes: u32) -> io::Result<()> {
        self.0.set_tcp_notsent_lowat(bytes)
    }

    /// Whether the other end has closed, and all that it sent has been read.
    pub fn is_at_end(&self) -> bool {
        matches!(net::recv(self, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT), Ok((0, _)))
    }

    /// Fails an idle stream whose peer's host is silent for about this long. That host's kernel
    /// answers even while the process is stopped, so a slow peer is never taken for a lost one.
    pub fn set_keepalive(&self, silence_limit: Option<Duration>) -> io::Result<()> {
        let Some(limit) = silence_limit else { return self.0.set_keepalive(false) };
        let share = |parts: u32| (limit / parts).max(Duration::from_secs(1));
        let probes = TcpKeepalive::new().with_time(share(4)).with_interval(share(32));
        self.0.set_tcp_keepalive(&probes.with_retries(24))
    }

    /// Fails a stream whose bytes or probes are not taken for this long, even by a live host.
    pub fn set_user_timeout(&self, limit: Option<Duration>) -> io::Result<()> {
        self.0.set_tcp_user_timeout(limit)
    }

    /// Sets how long [`Self::read_blocking`] blocks, which until then it does not.
    pub fn set_read_timeout(&self, limit: Duration) -> io::Result<()> {
        self.0.set_nonblocking(false)?;
        self.0.set_read_timeout(Some(limit))
    }

    /// One system call in place of a poll and a read.
    pub fn read_blocking(&self, into: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(into)
    }

    /// Like `write`. On a local stream, `file` goes with the first byte.
    pub fn write_with_file(&self, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> io::Result<usize> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        Ok(net::sendmsg(self, &[IoSlice::new(bytes)], &mut control, SEND)?)
    }

    /// Like `read`, with the file that came with the bytes, unless the process has no room for it.
    pub fn read_with_file(&self, into: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let received = net::recvmsg(self, &mut [IoSliceMut::new(into)], &mut control, flags)?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok((received.bytes, file))
    }
}

impl Read for &Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self, into, RecvFlags::DONTWAIT)?.0)
    }
}

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&*self).read(into)
    }
}

impl Write for &Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(net::send(self, bytes, SEND)?)
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        match pieces {
            [piece] => self.write(piece),
            _ => Ok(net::sendmsg(self, pieces, &mut SendAncillaryBuffer::default(), SEND)?),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{EventFd, Interest, poll};

    fn await_ready(source: &impl AsFd, interest: Interest) {
        assert!(poll([(source.as_fd(), interest)], Duration::from_secs(30)).unwrap());
    }

    fn pair(listener: &Socket, address: &Address) -> (Socket, Socket) {
        let dialler = Socket::connect(address).unwrap();
        await_ready(&dialler, Interest::Write);
        dialler.check_connected().unwrap();
        await_ready(listener, Interest::Read);
        (dialler, listener.accept().unwrap().0)
    }

    #[test]
    fn a_port_that_the_kernel_picked_can_be_had_again_at_once() {
        let listener = Socket::listen(&Address::Tcp(([127, 0, 0, 1], 0).into())).unwrap();
        let address = Address::Tcp(listener.local_address().unwrap());
        assert_eq!(Socket::listen(&address).unwrap_err().kind(), ErrorKind::AddrInUse);
        let (mut dialler, acceptor) = pair(&listener, &address);
        assert!(dialler.0.tcp_nodelay().unwrap() && acceptor.0.tcp_nodelay().unwrap());
        assert_eq!(dialler.read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
        drop((acceptor, listener, dialler));
        Socket::listen(&address).unwrap();
    }

    #[test]
    fn a_file_crosses_a_local_stream() {
        let address = Address::Local(format!("ringlet-test-{}", std::process::id()));
        let (dialler, acceptor) = pair(&Socket::listen(&address).unwrap(), &address);
        let event = EventFd::new().unwrap();
        assert_eq!(dialler.write_with_file(b"abc", Some(event.as_fd())).unwrap(), 3);
        let (len, file) = acceptor.read_with_file(&mut [0; 8]).unwrap();
        let is_rung = || poll([(file.as_ref().unwrap().as_fd(), Interest::Read)], Duration::ZERO);
        event.ring();
        assert!(len == 3 && is_rung().unwrap());
        event.drain();
        assert!(!is_rung().unwrap());
    }
}

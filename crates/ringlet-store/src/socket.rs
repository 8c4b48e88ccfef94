//! What the server's sockets and the client's have in common.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use ringlet_work::fork::Guarded;
use rustix::net::SendFlags;
use socket2::{Domain, Socket, TcpKeepalive, Type};

/// The most pieces that one system call sends.
const PIECES: usize = 64;

/// A non-blocking TCP socket that forked children do not keep.
pub(crate) fn open(address: SocketAddr) -> io::Result<Guarded<Socket>> {
    let kind = Type::STREAM.nonblocking();
    let socket = Guarded::open(|| Socket::new(Domain::for_address(address), kind, None))?;
    tune(&socket)?;
    Ok(socket)
}

/// A listener hands these settings on to the connections that it accepts.
pub(crate) fn tune(socket: &Socket) -> io::Result<()> {
    // A vanished host is noticed in two minutes. A stopped process's kernel still answers.
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(60))
        .with_interval(Duration::from_secs(10))
        .with_retries(6);
    socket.set_tcp_keepalive(&keepalive)?;
    socket.set_tcp_nodelay(true)
}

/// Sends a prefix of the pieces, without blocking or SIGPIPE, and returns its length.
pub(crate) fn send<'a>(
    socket: &Socket,
    pieces: impl Iterator<Item = &'a [u8]>,
) -> io::Result<usize> {
    let flags = (SendFlags::NOSIGNAL | SendFlags::DONTWAIT).bits() as i32;
    let mut pieces = pieces.take(PIECES).peekable();
    let first = pieces.next().unwrap_or_default();
    if pieces.peek().is_none() {
        return socket.send_with_flags(first, flags);
    }
    let slices: Vec<_> = [first].into_iter().chain(pieces).map(IoSlice::new).collect();
    socket.send_vectored_with_flags(&slices, flags)
}

/// The distinct addresses of `host`, best first. It blocks for as long as the resolver does.
pub(crate) fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for address in (unbracketed(host), port).to_socket_addrs()? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

pub(crate) fn unbracketed(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

/// `host:port`, as a message shows it.
pub(crate) fn label(host: &str, port: u16) -> String {
    let host = unbracketed(host);
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

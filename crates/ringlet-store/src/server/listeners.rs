//! Which addresses a server listens on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use ringlet_work::fork::Guarded;
use rustix::io::Errno;
use socket2::Socket;

use crate::error::{Error, Result};
use crate::socket;

/// The kernel cuts this down to its own limit.
const BACKLOG: i32 = i32::MAX;
/// A port picked for a name's first address may be taken on its second.
const PORT_PICKS: usize = 16;

/// Listening sockets that share a port.
#[derive(Debug)]
pub struct Listeners {
    pub(super) sockets: Vec<Guarded<Socket>>,
    pub(super) address: String,
    pub(super) port: u16,
    widened: bool,
}

impl Listeners {
    /// Listens on the addresses of `host` that belong to this machine. Port 0 picks a free one.
    pub fn bind(host: &str, port: u16) -> Result<Self> {
        let failed = |source| Error::Listen { address: socket::label(host, port), source };
        let addresses = socket::resolve(host, port).map_err(failed)?;
        let widened = is_misconfigured(host, &addresses);
        let attempt = || if widened { listen_everywhere(port) } else { listen_on_each(&addresses) };
        let mut sockets = attempt();
        for _ in 1..PORT_PICKS {
            match &sockets {
                Err(error) if port == 0 && error.kind() == io::ErrorKind::AddrInUse => {}
                _ => break,
            }
            sockets = attempt();
        }
        sockets.and_then(|sockets| Self::new(host, sockets, widened)).map_err(failed)
    }

    /// Takes over a TCP socket that is bound already.
    pub fn adopt(host: &str, descriptor: OwnedFd) -> Result<Self> {
        let socket = Guarded::new(Socket::from(descriptor));
        let adopt = || {
            socket.set_nonblocking(true)?;
            socket.set_cloexec(true)?;
            socket::tune(&socket)?;
            socket.listen(BACKLOG)?;
            Self::new(host, vec![socket], false)
        };
        adopt().map_err(|source| Error::Listen { address: "the given descriptor".into(), source })
    }

    /// Whether they listen on all interfaces, because the host's name resolves only to loopback.
    /// The caller should tell the user.
    pub fn widened(&self) -> bool {
        self.widened
    }

    fn new(host: &str, sockets: Vec<Guarded<Socket>>, widened: bool) -> io::Result<Self> {
        let port = port_of(sockets.first().ok_or(Errno::ADDRNOTAVAIL)?)?;
        Ok(Self { sockets, address: socket::label(host, port), port, widened })
    }
}

/// Many distributions map the machine's own name to 127.0.1.1. Whoever gave that name meant the
/// address under which other hosts know it.
fn is_misconfigured(host: &str, addresses: &[SocketAddr]) -> bool {
    let numeric = host.contains(':') || host.bytes().all(|byte| b"0123456789.".contains(&byte));
    let localhost = host.trim_end_matches('.').eq_ignore_ascii_case("localhost");
    !numeric && !localhost && addresses.iter().all(|address| address.ip().is_loopback())
}

fn listen_everywhere(port: u16) -> io::Result<Vec<Guarded<Socket>>> {
    let socket = match listen((Ipv6Addr::UNSPECIFIED, port).into()) {
        Err(error) if is_not_ours(&error) => listen((Ipv4Addr::UNSPECIFIED, port).into()),
        both_families => both_families,
    };
    Ok(vec![socket?])
}

fn listen_on_each(addresses: &[SocketAddr]) -> io::Result<Vec<Guarded<Socket>>> {
    let mut sockets: Vec<Guarded<Socket>> = Vec::new();
    for mut address in addresses.iter().copied() {
        if let Some(first) = sockets.first() {
            address.set_port(port_of(first)?);
        }
        match listen(address) {
            Ok(socket) => sockets.push(socket),
            Err(error) if is_not_ours(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(sockets)
}

fn listen(address: SocketAddr) -> io::Result<Guarded<Socket>> {
    let socket = socket::open(address)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

fn is_not_ours(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT))
}

fn port_of(socket: &Socket) -> io::Result<u16> {
    Ok(socket.local_addr()?.as_socket().ok_or(Errno::AFNOSUPPORT)?.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_that_hides_loopback_is_misconfigured() {
        let loopback = ["127.0.1.1:1".parse().unwrap(), "[::1]:1".parse().unwrap()];
        assert!(is_misconfigured("node7", &loopback));
        for meant in ["localhost", "LocalHost.", "127.0.1.1", "127.1", "::1", "[::1]"] {
            assert!(!is_misconfigured(meant, &loopback), "{meant}");
        }
        assert!(!is_misconfigured("node7", &[loopback[0], "192.0.2.7:1".parse().unwrap()]));
    }
}

//! Which addresses a server listens on.

use std::io::{
    self,
    ErrorKind::{AddrInUse, AddrNotAvailable},
};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use ringlet_sys::host::{hides_loopback, label, resolve};
use ringlet_sys::socket::{Address, Socket};

use crate::protocol::KEEPALIVE;

/// A port picked for a name's first address may be taken on its second.
const PORT_PICKS: usize = 16;

/// Listening sockets that share a port.
#[derive(Debug)]
pub struct Listeners {
    pub(super) sockets: Vec<Socket>,
    pub(super) address: String,
    pub(super) port: u16,
}

impl Listeners {
    /// Listens on the addresses of `host` that belong to this machine. Port 0 picks a free one.
    pub fn bind(host: &str, port: u16) -> io::Result<Self> {
        let addresses = resolve(host, port)?;
        let widened = hides_loopback(host, &addresses);
        if widened {
            log::warn!(
                "the name '{host}' resolves only to a loopback address, which other hosts cannot \
                 reach, so the store listens on all interfaces; give an address, or \"localhost\", \
                 to listen on that alone"
            );
        }
        let attempt = || if widened { listen_everywhere(port) } else { listen_on_each(&addresses) };
        let mut sockets = attempt();
        for _ in 1..PORT_PICKS {
            if port == 0 && sockets.as_ref().is_err_and(|error| error.kind() == AddrInUse) {
                sockets = attempt();
            }
        }
        Self::new(host, sockets?)
    }

    /// Takes over a TCP socket that is bound already.
    pub fn adopt(host: &str, descriptor: OwnedFd) -> io::Result<Self> {
        Self::new(host, vec![Socket::listen_on(descriptor)?])
    }

    fn new(host: &str, sockets: Vec<Socket>) -> io::Result<Self> {
        sockets.iter().try_for_each(|socket| socket.set_keepalive(KEEPALIVE))?;
        let port = sockets.first().ok_or(AddrNotAvailable)?.local_address()?.port();
        Ok(Self { sockets, address: label(host, port), port })
    }
}

fn listen_everywhere(port: u16) -> io::Result<Vec<Socket>> {
    match listen_on_each(&[(Ipv6Addr::UNSPECIFIED, port).into()]) {
        Err(error) if error.kind() == AddrNotAvailable => {
            listen_on_each(&[(Ipv4Addr::UNSPECIFIED, port).into()])
        }
        both_families => both_families,
    }
}

/// Passes over the addresses of other hosts, unless all are.
fn listen_on_each(addresses: &[SocketAddr]) -> io::Result<Vec<Socket>> {
    let (mut sockets, mut not_ours) = (Vec::<Socket>::new(), None);
    for mut address in addresses.iter().copied() {
        if let Some(first) = sockets.first() {
            address.set_port(first.local_address()?.port());
        }
        match Socket::listen(&Address::Tcp(address)) {
            Err(error) if error.kind() == AddrNotAvailable => not_ours = Some(error),
            socket => sockets.push(socket?),
        }
    }
    not_ours.filter(|_| sockets.is_empty()).map_or(Ok(sockets), Err)
}

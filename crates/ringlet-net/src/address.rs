//! The address that a rank gives its peers, and the listener on it.
//!
//! The address comes from the routing table, never from what the host's own name resolves to,
//! which is often 127.0.1.1. Nothing here sends a packet to a peer.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;

use ringlet_sys::host;
use ringlet_sys::socket::{Address, Socket};
use ringlet_work::{Error, Result, setting};

/// An address of this host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    /// Where peers can reach this rank.
    pub ip: IpAddr,
    /// The addresses of the further interfaces that were asked for.
    pub others: Vec<IpAddr>,
    /// Where it came from, as a phrase such as `the default route, on eth0`.
    pub why: String,
}

impl Choice {
    fn new(ip: IpAddr, why: String) -> Self {
        Self { ip, others: Vec::new(), why }
    }
}

/// Picks this rank's address from the first of these that gives one:
///
/// 1. `interface`: a name, or those in a list that have an address here. One must.
/// 2. The route to `store_host`, unless that is loopback.
/// 3. If it is: the route to one of `remote_peers` that is not loopback, else loopback.
/// 4. The default route.
/// 5. The only interface besides loopback, as on a cluster with no way out.
/// 6. Loopback.
pub fn choose(
    interface: Option<&str>,
    store_host: Option<&str>,
    remote_peers: &[IpAddr],
) -> Result<Choice> {
    let addresses =
        host::addresses().map_err(|cause| Error::system("list the network interfaces", cause));
    let resolve = |host: &str| host::resolve(host, ANY_PORT).unwrap_or_default();
    let network =
        Network { resolve, route, addresses, default_interfaces: host::default_interfaces };
    choose_on(network, interface, store_host, remote_peers)
}

/// As [`choose`], before any peer is known. Where the store's host has a name that means loopback
/// only to itself, peers may be elsewhere, so the route to it is no guide.
pub fn choose_early(interface: Option<&str>, store_host: Option<&str>) -> Result<Choice> {
    let hides =
        |name| host::hides_loopback(name, &host::resolve(name, ANY_PORT).unwrap_or_default());
    choose(interface, store_host.filter(|name| !hides(name)), &[])
}

/// A listener on `ip` alone, with its address: on the first free one of `ports`, else on any port.
pub fn open_listener(
    ip: IpAddr,
    ports: Option<RangeInclusive<u16>>,
) -> Result<(Socket, SocketAddr)> {
    let (first, last) = ports.map_or((0, 0), RangeInclusive::into_inner);
    for port in first..=last {
        let address = SocketAddr::new(ip, port);
        match Socket::listen(&Address::Tcp(address)).and_then(|it| Ok((it.local_address()?, it))) {
            Ok((address, listener)) => return Ok((listener, address)),
            Err(error) if error.kind() == ErrorKind::AddrInUse && port != 0 => {}
            Err(error) => return Err(Error::system(format!("listen on {address}"), error)),
        }
    }
    Err(Error::System(format!(
        "could not listen on {ip}: every port from {first} to {last} is taken. Each rank on a \
         host needs one: widen the port range"
    )))
}

/// What the choice depends on, so that tests can describe any host.
struct Network {
    resolve: fn(&str) -> Vec<SocketAddr>,
    route: fn(SocketAddr) -> Option<IpAddr>,
    /// Each address with the name of its interface. A failure matters only if they are needed.
    addresses: Result<Vec<(String, IpAddr)>>,
    /// The interfaces that default routes leave by, best first.
    default_interfaces: fn() -> Vec<String>,
}

fn choose_on(
    network: Network,
    interface: Option<&str>,
    store_host: Option<&str>,
    remote_peers: &[IpAddr],
) -> Result<Choice> {
    let routed = by_route(&network, store_host, remote_peers);
    let names = setting::list(interface.unwrap_or(""));
    if !names.is_empty() {
        return by_name(&network.addresses?, &names, routed.map(|choice| choice.ip));
    }
    if let Some(choice) = routed {
        return Ok(choice);
    }
    let addresses = network.addresses?;
    let by_default = (network.default_interfaces)().into_iter().find_map(|name| {
        let ip = best_of(&addresses, &name, None)?;
        Some(Choice::new(ip, format!("the default route, on {name}")))
    });
    let by_elimination = || {
        let mut outward = addresses.iter().filter(|(_, ip)| is_portable(*ip) && !ip.is_loopback());
        let (name, _) = outward.next()?;
        let ip =
            best_of(&addresses, name, None).filter(|_| outward.all(|other| other.0 == *name))?;
        Some(Choice::new(ip, format!("the only interface, {name}")))
    };
    Ok(by_default.or_else(by_elimination).unwrap_or_else(|| {
        Choice::new(Ipv4Addr::LOCALHOST.into(), "loopback, for want of a default route".into())
    }))
}

fn by_route(network: &Network, store_host: Option<&str>, peers: &[IpAddr]) -> Option<Choice> {
    let source = |to| (network.route)(to).filter(|ip| is_portable(*ip));
    let host = store_host?;
    let ip = (network.resolve)(host).into_iter().find_map(source)?;
    let to_store = Some(Choice::new(ip, format!("the route to the store's host, {host}")));
    if !ip.is_loopback() {
        return to_store;
    }
    // Other ranks on the store's host have come up with loopback too, which says nothing.
    let remote = peers.iter().map(IpAddr::to_canonical).filter(|peer| !peer.is_loopback());
    let mut to_peers = remote.filter_map(|peer| {
        let ip = source((peer, ANY_PORT).into()).filter(|ip| !ip.is_loopback())?;
        Some(Choice::new(ip, format!("the route to the peer at {peer}")))
    });
    to_peers.next().or(to_store)
}

fn by_name(all: &[(String, IpAddr)], names: &[&str], routed: Option<IpAddr>) -> Result<Choice> {
    let mut seen = HashSet::new();
    let found = names.iter().filter_map(|name| Some((name, best_of(all, name, routed)?)));
    let mut found = found.filter(|&(_, ip)| seen.insert(ip));
    let choice = found.next().map(|(name, ip)| Choice {
        others: found.map(|(_, ip)| ip).collect(),
        ..Choice::new(ip, format!("the interface that was asked for, {name}"))
    });
    choice.ok_or_else(|| {
        let usable = all.iter().filter(|(_, ip)| is_portable(*ip));
        let list: Vec<_> = usable.map(|(name, ip)| format!("{name} ({ip})")).collect();
        Error::Value(format!(
            "this host has no network interface {:?} with an IPv4 address or an IPv6 address \
             that is not link-local. Set RINGLET_SOCKET_IFNAME to one of: {}",
            names.join(","),
            list.join(", ")
        ))
    })
}

/// Of an interface's addresses: the one that routing picks, else one of its family, else IPv4.
fn best_of(all: &[(String, IpAddr)], interface: &str, routed: Option<IpAddr>) -> Option<IpAddr> {
    let wants_v6 = routed.is_some_and(|ip| ip.is_ipv6() && !ip.is_loopback());
    let own = all.iter().filter(|(name, ip)| name == interface && is_portable(*ip));
    own.map(|(_, ip)| *ip).min_by_key(|ip| (Some(*ip) != routed, ip.is_ipv6() != wants_v6))
}

/// A link-local IPv6 address means nothing without a scope, which differs from host to host.
fn is_portable(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Routing needs a port, and any will do.
const ANY_PORT: u16 = 9;

/// The source address of a packet to `destination`.
pub(crate) fn route(mut destination: SocketAddr) -> Option<IpAddr> {
    destination.set_ip(destination.ip().to_canonical());
    let any: IpAddr = match destination {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    // Connecting a datagram socket only looks the route up.
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(destination).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    /// Has loopback, `eth0` with the default route, `ib0`, and `ll0` with a link-local address.
    fn network() -> Network {
        fn resolve(host: &str) -> Vec<SocketAddr> {
            let found = if host == "myself" { Ok(ip("127.0.1.1")) } else { host.parse() };
            found.into_iter().map(|ip| (ip, ANY_PORT).into()).collect()
        }

        fn route(to: SocketAddr) -> Option<IpAddr> {
            let table = [
                ("127.", "127.0.0.1"),
                ("192.0.2.", "192.0.2.1"),
                ("198.51.100.", "198.51.100.1"),
                ("2001:", "2001:db8::1"),
                ("fe80:", "fe80::1"),
            ];
            let to = to.ip().to_string();
            table.iter().find(|(net, _)| to.starts_with(net)).map(|(_, source)| ip(source))
        }

        let all = [
            ("lo", "127.0.0.1"),
            ("eth0", "192.0.2.1"),
            ("ib0", "2001:db8::1"),
            ("ib0", "198.51.100.1"),
            ("ll0", "fe80::1"),
        ];
        let addresses = Ok(all.map(|(name, address)| (name.to_owned(), ip(address))).to_vec());
        let default_interfaces = || vec!["ll0".into(), "eth0".into()];
        Network { resolve, route, addresses, default_interfaces }
    }

    fn chosen(interface: Option<&str>, store: Option<&str>, peers: &[&str]) -> String {
        let peers: Vec<_> = peers.iter().map(|peer| ip(peer)).collect();
        choose_on(network(), interface, store, &peers).unwrap().ip.to_string()
    }

    #[test]
    fn the_route_to_the_store_decides() {
        assert_eq!(chosen(None, Some("198.51.100.7"), &["192.0.2.9"]), "198.51.100.1");
        assert_eq!(chosen(Some(""), Some("2001:db8::7"), &[]), "2001:db8::1");
    }

    #[test]
    fn on_the_stores_host_a_remote_peer_decides() {
        let peers = ["127.0.0.1", "::ffff:127.0.0.1", "203.0.113.1", "198.51.100.7"];
        assert_eq!(chosen(None, Some("myself"), &peers), "198.51.100.1");
        assert_eq!(chosen(None, Some("myself"), &peers[..2]), "127.0.0.1");
    }

    #[test]
    fn without_a_usable_store_address_the_default_route_decides() {
        for store in [None, Some("fe80::7"), Some("unknown")] {
            assert_eq!(chosen(None, store, &["198.51.100.7"]), "192.0.2.1");
        }
    }

    #[test]
    fn an_interface_wins_and_follows_the_stores_family() {
        assert_eq!(chosen(Some("ib0, eth0"), Some("192.0.2.7"), &[]), "198.51.100.1");
        assert_eq!(chosen(Some("ib0"), Some("2001:db8::7"), &[]), "2001:db8::1");
    }

    #[test]
    fn of_a_list_each_interface_that_this_host_has_counts_once() {
        let ib0 = vec![ip("198.51.100.1")];
        for (names, others) in
            [("ib9,eth0", vec![]), ("ll0; eth0, ib0", ib0), ("eth0,eth0,", vec![])]
        {
            let choice = choose_on(network(), Some(names), None, &[]).unwrap();
            assert_eq!((choice.ip, choice.others), (ip("192.0.2.1"), others));
        }
    }

    #[test]
    fn an_unusable_interface_lists_the_others() {
        for names in ["eth9", "ll0,eth9", "ll0"] {
            let error = choose_on(network(), Some(names), None, &[]).unwrap_err().to_string();
            assert!(error.contains("one of: lo (127.0.0.1), eth0 (192.0.2.1), ib0"), "{error}");
        }
    }

    #[test]
    fn the_kernel_knows_loopback() {
        assert_eq!(choose(Some("lo"), None, &[]).unwrap().ip, ip("127.0.0.1"));
        assert_eq!(choose(None, Some("127.0.1.1"), &[]).unwrap().ip, ip("127.0.0.1"));
    }

    #[test]
    fn a_used_up_port_range_is_named() {
        let (first, taken) = open_listener(ip("127.0.0.1"), None).unwrap();
        assert_eq!(taken.ip(), ip("127.0.0.1"));
        assert_eq!(first.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
        let error = open_listener(taken.ip(), Some(taken.port()..=taken.port())).unwrap_err();
        assert!(error.to_string().contains(&format!("from {0} to {0} is taken", taken.port())));
    }
}

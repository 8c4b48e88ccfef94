//! The ways to a peer, where both ranks were given several interfaces.

use std::net::{IpAddr, SocketAddr};

use crate::address;

/// One of a peer's addresses, and how to get there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The address to send from; by default the kernel's choice.
    pub source: Option<IpAddr>,
    /// Where the peer listens.
    pub destination: SocketAddr,
}

impl Route {
    /// Begins with the route to `theirs[first]`, which is known to work. The others leave by one of
    /// this rank's `own` addresses, but may not arrive.
    pub fn all(own: &[IpAddr], theirs: &[SocketAddr], first: usize) -> Vec<Self> {
        Self::all_by(address::route, own, theirs, first)
    }

    fn all_by(
        lookup: fn(SocketAddr) -> Option<IpAddr>,
        own: &[IpAddr],
        theirs: &[SocketAddr],
        first: usize,
    ) -> Vec<Self> {
        let mut routes = vec![Self { source: None, destination: theirs[first] }];
        if own.len() == 1 || theirs.len() == 1 {
            return routes;
        }
        let sources = Vec::from_iter(theirs.iter().map(|&destination| lookup(destination)));
        let mut spare = Vec::from_iter(own.iter().filter(|&&ip| !sources.contains(&Some(ip))));
        let mut taken = vec![sources[first]];
        for (&destination, &routed) in theirs.iter().zip(&sources) {
            if destination == theirs[first] || !routed.is_some_and(|ip| own.contains(&ip)) {
                continue;
            }
            // Interfaces in one subnet share a route. Such hosts route by the source address.
            let is_alike = |ip: &mut &IpAddr| ip.is_ipv4() == destination.is_ipv4();
            let source = taken.contains(&routed).then(|| spare.extract_if(.., is_alike).next());
            routes.push(Self { source: source.flatten().copied(), destination });
            taken.push(routed);
        }
        routes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of hosts that are 192.0.N.1 here and 192.0.N.2 there, with a default route by network 9.
    fn routes(own: &[&str], theirs: &[&str], first: usize) -> Vec<String> {
        fn lookup(to: SocketAddr) -> Option<IpAddr> {
            let IpAddr::V4(to) = to.ip() else { return None };
            let network = Some(to.octets()[2]).filter(|network| *network < 3);
            Some([192, 0, network.unwrap_or(9), 1].into())
        }
        let ip = |end: &&str| format!("192.0.{end}").parse::<IpAddr>().unwrap();
        let own = Vec::from_iter(own.iter().map(ip));
        let theirs = Vec::from_iter(theirs.iter().map(|end| (ip(end), 7).into()));
        let show = |Route { source, destination }| {
            let source = source.map_or("any".into(), |ip| ip.to_string());
            format!("{source} to {}", destination.ip()).replace("192.0.", "")
        };
        Route::all_by(lookup, &own, &theirs, first).into_iter().map(show).collect()
    }

    #[test]
    fn each_shared_network_is_a_route_and_the_one_in_use_is_first() {
        assert_eq!(routes(&["1.1", "2.1"], &["1.2", "2.2"], 1), ["any to 2.2", "any to 1.2"]);
    }

    #[test]
    fn no_route_leaves_by_an_interface_that_was_not_asked_for() {
        assert_eq!(routes(&["1.1", "2.1"], &["1.2", "5.2"], 0), ["any to 1.2"]);
        assert_eq!(routes(&["1.1"], &["1.2", "2.2"], 0), ["any to 1.2"]);
    }

    #[test]
    fn interfaces_in_one_subnet_are_paired() {
        let found = routes(&["1.1", "1.11"], &["1.2", "1.12", "1.22"], 0);
        assert_eq!(found, ["any to 1.2", "1.11 to 1.12", "any to 1.22"]);
    }
}

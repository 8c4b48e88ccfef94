//! What a process can tell about the machine that it runs on.

use std::fs::read_to_string;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The host's name.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Equal for processes that share a kernel. Clones of one virtual machine may share it too.
pub fn boot_id() -> Option<String> {
    read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

/// This thread's network namespace, among those of its kernel.
pub fn network_namespace() -> Option<u64> {
    Some(std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino())
}

/// The cores that this process may use, by its affinity and its cgroup's quota.
pub fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The numbers of the cores that this thread may run on, in order.
pub fn affinity() -> Vec<usize> {
    match sched_getaffinity(None) {
        Ok(set) => (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect(),
        Err(_) => (0..usable_cores()).collect(),
    }
}

/// Whether memory is nearer to some cores than to others.
pub fn has_numa_nodes() -> bool {
    static HAS: LazyLock<bool> = LazyLock::new(|| {
        read_to_string("/sys/devices/system/node/online").is_ok_and(|nodes| nodes.trim() != "0")
    });
    *HAS
}

/// The bytes of memory and swap.
pub fn memory() -> u64 {
    let info = rustix::system::sysinfo();
    (info.totalram + info.totalswap) * u64::from(info.mem_unit)
}

/// The bytes of the third-level cache, divided among the processors that share it.
pub fn cache_per_core() -> Option<usize> {
    let read = |name| read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index3/{name}"));
    share(&read("size").ok()?, &read("shared_cpu_map").ok()?)
}

fn share(kibibytes: &str, hexadecimal_mask: &str) -> Option<usize> {
    let digits = hexadecimal_mask.chars().filter_map(|digit| digit.to_digit(16));
    let sharers: u32 = digits.map(u32::count_ones).sum();
    (kibibytes.trim().strip_suffix('K')?.parse::<usize>().ok()? << 10).checked_div(sharers as usize)
}

/// The distinct addresses of `host`, best first. It blocks for as long as the resolver does.
pub fn resolve(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut seen = std::collections::HashSet::new();
    Ok((unbracketed(host), port).to_socket_addrs()?.filter(|&at| seen.insert(at)).collect())
}

/// `host:port`, as a message shows it.
pub fn label(host: &str, port: u16) -> String {
    let host = unbracketed(host);
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn unbracketed(host: &str) -> &str {
    host.trim().trim_start_matches('[').trim_end_matches(']')
}

/// Each address of this host, with the name of its interface.
pub fn addresses() -> io::Result<Vec<(String, IpAddr)>> {
    let all = if_addrs::get_if_addrs()?;
    Ok(all.into_iter().map(|interface| (interface.name.clone(), interface.ip())).collect())
}

/// The interfaces that default routes leave by: IPv4 before IPv6, and then by metric.
pub fn default_interfaces() -> Vec<String> {
    let table = |name| read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    default_interfaces_in(&table("route"), &table("ipv6_route"))
}

fn default_interfaces_in(v4: &str, v6: &str) -> Vec<String> {
    let zero = |field: &str| field.bytes().all(|digit| digit == b'0');
    let mut routes = Vec::new();
    for line in v4.lines().chain(v6.lines()) {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [name, _, _, _, _, _, metric, mask, _, _, _] if zero(mask) => {
                routes.push((4, metric.parse().ok(), name));
            }
            [_, prefix, _, _, _, metric, _, _, _, name] if zero(prefix) => {
                routes.push((6, u32::from_str_radix(metric, 16).ok(), name));
            }
            _ => {}
        }
    }
    routes.sort_unstable();
    // The kernel keeps its "unreachable" routes on loopback.
    routes.into_iter().filter(|route| route.2 != "lo").map(|route| route.2.to_owned()).collect()
}

/// Whether `host` is a name, not `localhost`, and yet all its `addresses` are loopback.
///
/// Many distributions map the machine's own name to 127.0.1.1. Whoever gave that name meant the
/// address under which other hosts know it.
pub fn hides_loopback(host: &str, addresses: &[SocketAddr]) -> bool {
    let numeric = host.contains(':') || host.bytes().all(|byte| b"0123456789.".contains(&byte));
    let localhost = host.trim_end_matches('.').eq_ignore_ascii_case("localhost");
    !numeric && !localhost && addresses.iter().all(|address| address.ip().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_read_as_the_kernel_writes_it() {
        assert_eq!(share("32768K\n", "000000ff,000000ff\n"), Some(2 << 20));
        assert_eq!(share("32768K\n", "0\n"), None);
    }

    #[test]
    fn routing_tables_give_their_default_interfaces_in() {
        let v4 = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n\
                  wlan0 00000000 010200C0 0003 0 0 600 00000000 0 0 0\n\
                  ib0 006433C6 00000000 0001 0 0 0 00FFFFFF 0 0 0\n\
                  eth0 00000000 010200C0 0003 0 0 100 00000000 0 0 0";
        let v6 = "0 00 0 00 0 ffffffff 1 0 00200200 lo\n0 00 0 00 1 00000400 1 0 00000003 eth6";
        assert_eq!(default_interfaces_in(v4, v6), ["eth0", "wlan0", "eth6"]);
    }

    #[test]
    fn only_a_name_that_hides_loopback_hides_loopback() {
        let loopback = ["127.0.1.1:1".parse().unwrap(), "[::1]:1".parse().unwrap()];
        assert!(hides_loopback("node7", &loopback));
        for meant in ["localhost", "LocalHost.", "127.0.1.1", "127.1", "::1", "[::1]"] {
            assert!(!hides_loopback(meant, &loopback), "{meant}");
        }
        assert!(!hides_loopback("node7", &[loopback[0], "192.0.2.7:1".parse().unwrap()]));
    }
}

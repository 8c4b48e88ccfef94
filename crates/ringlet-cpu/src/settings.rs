//! What users can set, through `RINGLET_*` variables or a group's options.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ringlet_work::Result;
use ringlet_work::setting::{self, Parsed};

use crate::secret::JobSecret;

/// Read once for each group. `docs/settings.md` describes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// What a node is made with, and so what all the groups on it share.
    pub node: NodeSettings,
    /// The most that a rank hands over in one step; by default it depends on the ranks.
    pub slot_size: Option<usize>,
    /// How long a call waits before it logs who is missing.
    pub warn_after: Duration,
    /// The threads of a large collective; by default, as many as the rank computes on.
    pub threads: Option<usize>,
    /// Whether the kernel may be asked to copy from a peer's private memory.
    pub kernel_copy: bool,
    /// The streams that large data goes on to a rank on another host; by default, as many as help.
    pub streams: Option<usize>,
}

/// How a rank finds its peers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeSettings {
    /// Whether every rank counts as a host of its own.
    pub tcp_only: bool,
    /// The interfaces to listen and to send on, best first.
    pub socket_ifname: Option<String>,
    /// With it, all traffic between hosts is encrypted. It is no option, as those are printed.
    pub secret: Option<JobSecret>,
    /// The ports that may be listened on.
    pub port_range: Option<RangeInclusive<u16>>,
    /// How soon a host that has fallen silent is reported as lost.
    pub host_timeout: Duration,
    /// Ranks with different labels never share memory, so that tests can place them.
    pub host_label: Option<String>,
    /// Where the record of calls goes at a fault, before the rank's number. torch's variables say.
    pub dump_prefix: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        let node = NodeSettings {
            tcp_only: false,
            socket_ifname: None,
            secret: None,
            port_range: None,
            host_timeout: Duration::from_secs(30),
            host_label: None,
            dump_prefix: None,
        };
        Self {
            node,
            slot_size: None,
            warn_after: Duration::from_secs(60),
            threads: None,
            kernel_copy: true,
            streams: None,
        }
    }
}

impl Settings {
    /// The options' names. Each is also a variable, in capitals after `RINGLET_`.
    pub const NAMES: [&str; 9] = [
        "transport",
        "socket_ifname",
        "port_range",
        "host_timeout",
        "slot_size",
        "warn_after",
        "threads",
        "kernel_copy",
        "streams",
    ];

    /// The defaults, overridden by the environment, overridden by `options`.
    pub fn resolve(options: &[(String, String)]) -> Result<Self> {
        let mut settings = Self::default();
        settings.node.host_label = setting::variable("_RINGLET_TEST_HOST", |text| Ok(text.into()))?;
        settings.node.secret = JobSecret::from_environment()?;
        settings.node.dump_prefix = dump_prefix();
        setting::variable("GLOO_SOCKET_IFNAME", |text| settings.set("socket_ifname", text))?;
        for name in Self::NAMES {
            let variable = format!("RINGLET_{}", name.to_uppercase());
            setting::variable(&variable, |text| settings.set(name, text))?;
        }
        for (name, text) in options {
            setting::parse(&format!("the option `{name}`"), text, |text| settings.set(name, text))?;
        }
        Ok(settings)
    }

    fn set(&mut self, name: &str, text: &str) -> Parsed<()> {
        let is_auto = text.is_empty() || text.eq_ignore_ascii_case("auto");
        match name {
            "socket_ifname" if is_auto => self.node.socket_ifname = None,
            "port_range" if is_auto => self.node.port_range = None,
            "slot_size" if is_auto => self.slot_size = None,
            "threads" if is_auto => self.threads = None,
            "kernel_copy" => self.kernel_copy = is_auto || setting::boolean(text)?,
            "threads" => self.threads = Some(parse_count(text, 256)?),
            "streams" if is_auto => self.streams = None,
            "streams" => self.streams = Some(parse_count(text, 64)?),
            "transport" => self.node.tcp_only = setting::choice(text, &["auto", "tcp"])? == 1,
            "socket_ifname" => self.node.socket_ifname = Some(setting::list(text).join(",")),
            "port_range" => {
                let ports = parse_ports(text).ok_or("a range of ports such as 30000-30100")?;
                self.node.port_range = Some(ports);
            }
            "host_timeout" => {
                self.node.host_timeout = setting::duration(text)?;
                if !(3..=86_400).contains(&self.node.host_timeout.as_secs()) {
                    return Err("from 3s to 24h".into());
                }
            }
            "slot_size" => {
                let size = setting::size(text)?;
                if !(256..=2 << 20).contains(&size) {
                    return Err("from 256 bytes to 2 MiB".into());
                }
                self.slot_size = Some(size);
            }
            "warn_after" => self.warn_after = setting::duration(text)?,
            _ => return Err("left out, since there is no such setting".into()),
        }
        Ok(())
    }

    /// The value in force for each of [`Settings::NAMES`].
    pub fn values(&self) -> [String; 9] {
        let or_auto = |value: Option<String>| value.unwrap_or_else(|| "auto".into());
        let ports = self.node.port_range.as_ref();
        [
            or_auto(self.node.tcp_only.then(|| "tcp".into())),
            or_auto(self.node.socket_ifname.clone()),
            or_auto(ports.map(|ports| format!("{}-{}", ports.start(), ports.end()))),
            format!("{:?}", self.node.host_timeout),
            or_auto(self.slot_size.map(|size| size.to_string())),
            match self.warn_after {
                Duration::MAX => "off".into(),
                delay => format!("{delay:?}"),
            },
            or_auto(self.threads.map(|count| count.to_string())),
            or_auto((!self.kernel_copy).then(|| "off".into())),
            or_auto(self.streams.map(|count| count.to_string())),
        ]
    }
}

/// These are torch's variables, so it is not for ringlet to refuse a value.
fn dump_prefix() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let is_on = ["TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"]
        .into_iter()
        .find_map(|name| setting::variable(name, setting::boolean).ok().flatten());
    let named = variable("TORCH_FR_DUMP_TEMP_FILE").or(variable("TORCH_NCCL_DEBUG_INFO_TEMP_FILE"));
    let usual = || {
        let home = PathBuf::from(variable("HOME").unwrap_or("/tmp".into()));
        let cache = variable("XDG_CACHE_HOME").map_or(home.join(".cache"), PathBuf::from);
        cache.join("torch/comm_lib_trace_rank_")
    };
    // torch dumps unless it is told not to, so whoever has named a file expects one.
    is_on.unwrap_or(named.is_some()).then(|| named.map_or_else(usual, PathBuf::from))
}

fn parse_count(text: &str, most: usize) -> Parsed<usize> {
    let count = text.parse().ok().filter(|count| (1..=most).contains(count));
    count.ok_or_else(|| format!("a number from 1 to {most}, or auto"))
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) =
        text.split_once("..").or_else(|| text.split_once(['-', ':', '–'])).unwrap_or((text, text));
    let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
    (0 < first && first <= last).then_some(first..=last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_that_are_printed_can_be_typed_in() {
        let resolve = |values: [String; 9]| {
            Settings::resolve(
                &Settings::NAMES.map(String::from).into_iter().zip(values).collect::<Vec<_>>(),
            )
        };
        let set = resolve(
            ["tcp", "a, b", "7:9", "1min", "1K", "never", "3", "no", "4"].map(String::from),
        )
        .unwrap();
        for settings in [Settings::default(), set] {
            assert_eq!(resolve(settings.values()), Ok(settings));
        }
    }

    #[test]
    fn port_ranges() {
        for text in ["100-200", "100:200", "100 - 200", "100..200"] {
            assert_eq!(parse_ports(text), Some(100..=200));
        }
        assert_eq!(["200-100", "0-5", "1-70000"].map(parse_ports), [None, None, None]);
    }
}

//! Which ranks share memory: those that can make a memfd and reach each other's abstract Unix
//! socket. Host names, users, process ids and `LOCAL_WORLD_SIZE` all lie in containers.

use std::io::ErrorKind;

use ringlet_call::stable_hash;
use ringlet_sys::host;
use ringlet_sys::memory::SharedMemory;
use ringlet_sys::socket::Socket;
use serde::{Deserialize, Serialize};

use super::directory::Token;
use crate::settings::NodeSettings;

/// What a process can tell alone about where it runs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Host {
    /// Only ranks with the same one share memory. Absent for a rank that shares with nobody.
    label: Option<u64>,
    /// The kernel and its network namespace, which spare trying to reach most ranks. Absent
    /// without `/proc`.
    place: Option<(u64, u64)>,
}

impl Host {
    pub(super) fn of_this_process(settings: &NodeSettings) -> Self {
        let shares = !settings.tcp_only && can_make_shared_memory();
        let place = host::boot_id().map(stable_hash).zip(host::network_namespace());
        Self { label: shares.then(|| stable_hash(&settings.host_label)), place }
    }

    /// Whether the two would share memory if they could reach each other.
    pub(super) fn would_share(&self, other: &Self) -> bool {
        self.label.is_some() && self.label == other.label
    }

    /// Whether the rank with this `token` seems to be within reach, and would share memory.
    pub(super) fn may_share(&self, other: &Self, token: Token) -> bool {
        self.would_share(other)
            && self.place.zip(other.place).map_or_else(|| is_alive(token), |(a, b)| a == b)
    }

    /// Whether the rank with this `token` runs on the same cores.
    pub(super) fn shares_kernel(&self, other: &Self, token: Token) -> bool {
        self.place.zip(other.place).map_or_else(|| is_alive(token), |(a, b)| a.0 == b.0)
    }
}

/// A sandbox may refuse it.
fn can_make_shared_memory() -> bool {
    let warn = |cause: &_| {
        log::warn!("this rank uses TCP even within its host, as it cannot make a memfd: {cause}");
    };
    SharedMemory::for_processes(1).inspect_err(warn).is_ok()
}

/// Whether the node with this token listens within this process's reach.
pub(super) fn is_alive(token: Token) -> bool {
    // A full backlog shows a listener as well as a connection does.
    Socket::connect(&token.local_address()).err().is_none_or(|e| e.kind() == ErrorKind::WouldBlock)
}

//! What the front ends and the command line need to know about this build and this machine.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, IntoRawFd, RawFd};

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use ringlet_cpu::Settings;
use ringlet_net::address;
use ringlet_work::{Error, NamedRanks, Rank};

/// The vector instructions that the kernels use here.
#[pyfunction]
pub(crate) fn instruction_set() -> String {
    ringlet_kernels::InstructionSet::best().name()
}

/// The cores that this process may use, by its affinity and its cgroup's quota.
#[pyfunction]
pub(crate) fn usable_cores() -> usize {
    ringlet_sys::host::usable_cores()
}

/// How many SIGINTs have been noticed. Call it only while Python has a handler for them.
#[pyfunction]
pub(crate) fn count_interrupts() -> u64 {
    ringlet_sys::sigint::count_interrupts()
}

/// Such as `rank 3` or `ranks 0-7, 9, 10`, as in the engine's errors.
#[pyfunction]
pub(crate) fn name_ranks(mut ranks: Vec<Rank>) -> String {
    ranks.sort_unstable();
    NamedRanks::unmet(ranks).to_string()
}

/// The address that a rank would give its peers, and why.
#[pyfunction]
pub(crate) fn choose_address(
    store_host: Option<&str>,
    peers: Vec<IpAddr>,
) -> PyResult<(String, String)> {
    let interface = Settings::resolve(&[]).map_err(local_error)?.node.socket_ifname;
    let choice = address::choose(interface.as_deref(), store_host, &peers).map_err(local_error)?;
    Ok((choice.ip.to_string(), choice.why))
}

/// A listener on `ip` as a rank would open it. The caller owns the descriptor.
#[pyfunction]
pub(crate) fn listen(ip: IpAddr) -> PyResult<RawFd> {
    listener(ip, Settings::resolve(&[]).map_err(local_error)?.node.port_range)
}

pub(crate) fn listener(ip: IpAddr, ports: Option<RangeInclusive<u16>>) -> PyResult<RawFd> {
    let (listener, _) = address::open_listener(ip, ports).map_err(local_error)?;
    Ok(listener.as_fd().try_clone_to_owned()?.into_raw_fd())
}

pub(crate) fn local_error(error: Error) -> PyErr {
    match error {
        Error::Value(message) => PyValueError::new_err(message),
        other => PyOSError::new_err(other.to_string()),
    }
}

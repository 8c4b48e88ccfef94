//! What the front ends and the command line need to know about this build and this machine.

use std::net::IpAddr;
use std::os::fd::{AsFd, IntoRawFd, RawFd};

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use ringlet_cpu::Settings;
use ringlet_kernels::ReduceOp;
use ringlet_net::address;
use ringlet_work::{Error, Rank, RankList};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("OPS", PyTuple::new(module.py(), ReduceOp::ALL.map(ReduceOp::name))?)?;
    module.add("RENDEZVOUS_KEY", ringlet_cpu::RENDEZVOUS_KEY)?;
    module.add_function(wrap_pyfunction!(instruction_set, module)?)?;
    module.add_function(wrap_pyfunction!(usable_cores, module)?)?;
    module.add_function(wrap_pyfunction!(count_interrupts, module)?)?;
    module.add_function(wrap_pyfunction!(choose_address, module)?)?;
    module.add_function(wrap_pyfunction!(listen, module)?)?;
    module.add_function(wrap_pyfunction!(name_ranks, module)?)?;
    crate::setting::register(module)
}

/// The vector instructions that the kernels use here.
#[pyfunction]
fn instruction_set() -> &'static str {
    ringlet_kernels::instruction_set()
}

/// The cores that this process may use, by its affinity and its cgroup's quota.
#[pyfunction]
fn usable_cores() -> usize {
    ringlet_sys::host::usable_cores()
}

/// How many SIGINTs have been noticed. Call it only while Python has a handler for them.
#[pyfunction]
fn count_interrupts() -> u64 {
    ringlet_sys::sigint::count_interrupts()
}

/// Such as `rank 3` or `ranks 0-7, 9, 10`, as in the engine's errors.
#[pyfunction]
fn name_ranks(mut ranks: Vec<Rank>) -> String {
    ranks.sort_unstable();
    RankList(&ranks).to_string()
}

/// The address that a rank would give its peers, and why.
#[pyfunction]
fn choose_address(store_host: Option<&str>, peers: Vec<IpAddr>) -> PyResult<(String, String)> {
    let interface = Settings::resolve(&[]).map_err(local_error)?.node.socket_ifname;
    let choice = address::choose(interface.as_deref(), store_host, &peers).map_err(local_error)?;
    Ok((choice.ip.to_string(), choice.why))
}

/// A listener on `ip` as a rank would open it. The caller owns the descriptor.
#[pyfunction]
fn listen(ip: IpAddr) -> PyResult<RawFd> {
    let ports = Settings::resolve(&[]).map_err(local_error)?.node.port_range;
    let (listener, _) = address::open_listener(ip, ports).map_err(local_error)?;
    Ok(listener.as_fd().try_clone_to_owned()?.into_raw_fd())
}

pub(crate) fn local_error(error: Error) -> PyErr {
    match error {
        Error::Value(message) => PyValueError::new_err(message),
        other => PyOSError::new_err(other.to_string()),
    }
}

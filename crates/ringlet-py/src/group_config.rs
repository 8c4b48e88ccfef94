//! A group's name, members, timeout and settings.

use std::os::fd::RawFd;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringlet_cpu::{NodeSettings, Settings};
use ringlet_net::address;

use crate::facts;
use crate::setting::duration;

/// What a group is made with. Making one reads and checks the settings.
#[pyclass(frozen, module = "ringlet._core")]
pub(crate) struct GroupConfig(pub(crate) ringlet_cpu::GroupConfig);

#[pymethods]
impl GroupConfig {
    #[new]
    fn new(
        name: String,
        global_ranks: Vec<usize>,
        timeout: &Bound<'_, PyAny>,
        options: Vec<(String, String)>,
    ) -> PyResult<Self> {
        let settings = Settings::resolve(&options)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self(ringlet_cpu::GroupConfig {
            name,
            global_ranks,
            timeout: duration(timeout)?,
            settings,
        }))
    }

    /// A listener for peers that are not known yet. The caller owns the descriptor.
    fn listen(&self, py: Python<'_>, store_host: Option<&str>) -> PyResult<RawFd> {
        let NodeSettings { socket_ifname, port_range, .. } = &self.0.settings.node;
        let choice = py.detach(|| address::choose_early(socket_ifname.as_deref(), store_host));
        facts::listener(choice.map_err(facts::local_error)?.ip, port_range.clone())
    }

    /// The key that `RINGLET_SECRET` gives, if it is set.
    fn secret_key(&self, py: Python<'_>) -> Option<[u8; 32]> {
        py.detach(|| Some(self.0.settings.node.secret.as_ref()?.key()))
    }

    /// Each setting's name and the value in force.
    fn settings(&self) -> Vec<(&'static str, String)> {
        Settings::NAMES.into_iter().zip(self.0.settings.values()).collect()
    }
}

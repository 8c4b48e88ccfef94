//! `StoreServer` and `StoreClient`, which need no torch.

mod client;
mod convert;
mod server;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<client::StoreClient>()?;
    module.add_class::<server::StoreServer>()
}

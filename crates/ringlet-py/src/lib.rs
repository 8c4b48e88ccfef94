//! The Python module `ringlet._core`. It converts arguments and errors, and decides nothing.

mod store;

use pyo3::prelude::*;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    store::register(module)?;
    Ok(())
}

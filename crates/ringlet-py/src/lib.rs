//! The Python module `ringlet._core`. It converts arguments and errors, and decides nothing.

mod array;
mod call;
mod collectives;
mod cuda;
mod facts;
mod front;
mod group;
mod logging;
mod rendezvous;
mod store;
mod work;

use pyo3::prelude::*;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    logging::install();
    cuda::register(module)?;
    facts::register(module)?;
    module.add_class::<array::View>()?;
    module.add_class::<call::Call>()?;
    module.add_class::<call::OpSpec>()?;
    module.add_class::<collectives::Collectives>()?;
    module.add_class::<front::Front>()?;
    module.add_class::<group::GroupConfig>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<work::Completions>()?;
    module.add_class::<work::Work>()?;
    store::register(module)?;
    Ok(())
}

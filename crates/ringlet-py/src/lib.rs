//! The Python module `ringlet._core`. It converts arguments and errors, and holds the parts of the
//! two front ends that every call passes.

mod array;
mod array_api;
mod call;
mod communicator;
mod cuda;
mod facts;
mod frontend;
mod logging;
mod rendezvous;
mod setting;
mod store;
mod torch_api;
mod work;

use pyo3::prelude::*;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    logging::install();
    facts::register(module)?;
    module.add_class::<array::View>()?;
    module.add_class::<array_api::ArrayApi>()?;
    module.add_class::<call::OpSpec>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<communicator::GroupConfig>()?;
    module.add_class::<cuda::CudaLibraries>()?;
    module.add_class::<frontend::Frontend>()?;
    module.add_class::<torch_api::Gate>()?;
    module.add_class::<torch_api::Operation>()?;
    module.add_class::<work::Completions>()?;
    module.add_class::<work::Work>()?;
    store::register(module)?;
    Ok(())
}

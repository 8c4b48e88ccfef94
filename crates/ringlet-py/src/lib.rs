//! The Python module `ringlet._core`. It converts arguments and errors, and holds the parts of the
//! two front ends that every call passes.

mod array;
mod array_api;
mod call;
mod collected;
mod communicator;
mod completions;
mod cuda;
mod facts;
mod frontend;
mod group_config;
mod logging;
mod release;
mod rendezvous;
mod setting;
mod shared;
mod stacks;
mod store;
mod torch_api;
mod work;

#[pyo3::pymodule]
mod _core {
    use pyo3::prelude::*;
    use pyo3::types::PyTuple;
    use ringlet_kernels::ReduceOp;

    #[pymodule_export]
    use crate::{
        array::{View, current_work_stream},
        array_api::{ArrayApi, Envelope},
        call::OpSpec,
        communicator::Communicator,
        completions::Completions,
        cuda::{CudaLibraries, fail_if_unseen, leave_nccl},
        facts::{
            choose_address, count_interrupts, instruction_set, listen, name_ranks, usable_cores,
        },
        frontend::Frontend,
        group_config::GroupConfig,
        release::finish_releasing,
        setting::{clock, parse_bool, parse_choice, parse_list, parse_size, seconds},
        shared::SharedBlock,
        store::{StoreClient, StoreServer, StoreTls},
        torch_api::{Gate, Operation},
        work::Work,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::logging::install();
        crate::stacks::install(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("OPS", PyTuple::new(module.py(), ReduceOp::ALL.map(ReduceOp::name))?)?;
        module.add("RENDEZVOUS_KEY", ringlet_cpu::RENDEZVOUS_KEY)?;
        // Nobody imports `*` from here, and the stub would have to repeat the list.
        module.delattr("__all__")
    }
}

//! Element types and reductions over slices. No I/O and no threads.

mod dtype;
mod op;

pub use dtype::DType;
pub use op::Op;

//! Element types and reductions over slices. No I/O and no threads.
//!
//! Slices are plain bytes, of any alignment and length. Ranks may run on different CPUs and cut a
//! tensor at different places, so a result's bits depend on the values and their order alone:
//!
//! - Sources are folded strictly in list order, in [`DType::accumulator`], and rounded once.
//! - Multiplies and adds are never fused.
//! - A reduction that gives NaN gives one NaN: the quiet one with no sign and no payload.
//! - MIN and MAX take -0.0 to be less than +0.0.
//! - Subnormals are kept, even on a thread that is set to flush them (x86-64 and AArch64).

mod convert;
mod copy;
mod dtype;
mod float_mode;
mod fold;
mod format;
mod identity;
mod instruction_set;
mod kernel;
mod minifloat;
mod op;
mod reducer;
mod sign;
mod vector;

pub use convert::{narrow, to_f64, widen};
pub use copy::{Cache, prefetch};
pub use dtype::DType;
pub use identity::identity;
pub use instruction_set::InstructionSet;
pub use op::ReduceOp;
pub use reducer::{Reducer, Source, Unsupported};
pub use sign::{conjugate, negate};

//! The foreign libraries, in three layers: [`raw`] declarations, checked calls whose status is a
//! `Result`, and owned handles. No other module of the engine calls C.

mod checked;
mod comm;
mod gpu;
mod load;
pub mod raw;
mod strided;

pub(crate) use comm::{Comm, Operator, Step, UniqueId};
pub(crate) use gpu::{Event, Memcpy, OwnedStream, Scratch};
pub use gpu::{Gpu, Stream};
pub use load::Libraries;
pub(crate) use strided::StridedCopy;

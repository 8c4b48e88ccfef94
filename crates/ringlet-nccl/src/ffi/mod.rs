//! The foreign libraries, in three layers: [`raw`] declarations, checked calls whose status is a
//! `Result`, and owned handles. No other module of the engine calls C.

mod checked;
mod comm;
mod config;
mod gpu;
mod load;
mod memory;
pub mod raw;
mod strided;

pub(crate) use comm::{Comm, Operator, Patience, Step, UniqueId};
pub use config::Config;
pub(crate) use gpu::{Event, OwnedStream};
pub use gpu::{Gpu, Stream};
pub use load::Libraries;
pub use memory::Allocator;
pub(crate) use memory::{Memcpy, Pinned, Scratch};
pub(crate) use strided::StridedCopy;

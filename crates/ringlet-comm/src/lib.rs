//! The one way from a front end to the engines.
//!
//! A [`Communicator`] sends each checked call to the engine of its device, gathers calls into
//! batches, hands out a [`Work`] for what goes on after it returns, and records what was called.

mod batch;
mod communicator;
mod cuda;
mod extension;
mod peers;
mod record;
mod sendrecv;
mod staging;
mod work;

pub use communicator::{CallOptions, Communicator, Devices};
pub use cuda::{CudaOptions, Streams};
pub use record::{Record, Status};
pub use work::Work;

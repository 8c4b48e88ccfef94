//! The engine for CUDA memory. It drives NCCL and the CUDA driver, which it loads at run time.
//!
//! An [`Engine`] turns calls into a *plan* of copies and NCCL steps and enqueues it on a *lane*,
//! which is a communicator with a stream of its own. What was enqueued is a *flight*, which is in
//! the lane's *airspace* until it ends. A watchdog sweeps the airspaces, has the CPU side
//! ([`Peers`]) compare each flight between the ranks, and aborts the communicators at the first
//! fault.

mod airspace;
mod arithmetic;
mod batch;
mod engine;
mod ffi;
mod flight;
mod lane;
mod loans;
mod meeting;
mod notes;
mod patience;
mod peers;
mod plan;
mod watchdog;

pub use engine::{Engine, Launch, Pending};
pub use ffi::{Gpu, Libraries, Search, Stream, raw};
pub use peers::{Answer, Peers};

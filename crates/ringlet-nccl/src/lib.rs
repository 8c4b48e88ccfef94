//! The engine for CUDA memory. It drives NCCL and the CUDA driver, which it loads at run time.
//!
//! An [`Engine`] turns calls into a *plan* of copies and NCCL steps and enqueues it on a *lane*,
//! which is a communicator with a stream of its own. What was enqueued is a [`Flight`]. A watchdog
//! follows each flight to its end, has the CPU side ([`Peers`]) compare it between the ranks, and
//! aborts the communicators at the first fault.

mod arithmetic;
mod engine;
mod ffi;
mod flight;
mod lane;
mod patience;
mod peers;
mod plan;
mod watchdog;

pub use engine::{Engine, Launch, Pending};
pub use ffi::{Gpu, Libraries, Search, Stream, raw};
pub use peers::{Answer, Peers};

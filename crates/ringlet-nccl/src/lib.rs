//! The engine for CUDA memory. It drives NCCL and the CUDA driver, which it loads at run time.
//!
//! An [`Engine`] turns calls into a plan of copies and NCCL calls, and enqueues it on a
//! communicator, in whose work queue it stays until it ends. A watchdog sweeps those queues, has
//! the CPU side ([`Peers`]) compare each work between the ranks, and aborts the communicators at
//! the first fault.

mod arithmetic;
mod batch;
mod communicator;
mod engine;
mod ffi;
mod init;
mod out_of_band;
mod peers;
mod plan;
mod wait;
mod watchdog;
mod work;
mod work_queue;

pub use engine::{Engine, Launch, Pending};
pub use ffi::{Gpu, Libraries, Stream, raw};
pub use peers::{Completion, Peers};

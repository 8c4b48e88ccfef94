//! The engine for CUDA memory. It drives NCCL and the CUDA driver, which it loads at run time.
//!
//! An [`Engine`] turns calls into a *plan* of copies and NCCL steps and enqueues it on a *communicator*,
//! which is a communicator with a stream of its own. What was enqueued is a *work*, which is in
//! the communicator's *work queue* until it ends. A watchdog sweeps the work queues, has the CPU side
//! ([`Peers`]) compare each work between the ranks, and aborts the communicators at the first
//! fault.

mod arithmetic;
mod batch;
mod comm_stream;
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
pub use ffi::{Gpu, Libraries, Search, Stream, raw};
pub use peers::{Completion, Peers};

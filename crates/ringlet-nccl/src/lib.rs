//! The engine for CUDA memory. It drives NCCL and the CUDA driver, which it loads at run time.
//!
//! An [`Engine`] turns calls into a plan of copies and NCCL calls, and enqueues it on a
//! communicator, in whose work queue it stays until it ends. A watchdog sweeps those queues, has
//! the CPU side ([`Peers`]) compare each work between the ranks, and aborts the communicators at
//! the first fault. Where NCCL cannot serve, a [`Stager`] copies calls to the host and back.

mod arithmetic;
mod batch;
mod communicator;
mod engine;
mod ffi;
mod init;
mod out_of_band;
mod peers;
mod pending;
mod plan;
mod release;
mod replays;
mod staging;
mod unseen;
mod wait;
mod watchdog;
mod work;
mod work_queue;

pub use engine::{Carrier, Engine, Launch, Options, Route};
pub use ffi::{Allocator, Config, Gpu, Libraries, Stream, raw};
pub use peers::{Completion, Peers};
pub use pending::Pending;
pub use release::wait_at_exit;
pub use staging::{Staged, Stager};
pub use unseen::{acknowledge, fail_if_unseen};

//! The engine for tensors in host memory.
//!
//! A [`Group`] runs collectives in order, through shared memory within a host (`shm`) and TCP
//! between hosts, and carries point-to-point messages beside them (`p2p`). All of a rank's groups
//! share one node (`control`), which knows where the peers are and whether they live.

mod allocate;
mod cache;
mod control;
mod group;
mod hierarchical;
mod membership;
mod monitor;
mod p2p;
mod remote;
mod secret;
mod settings;
mod shm;
mod threads;
mod work_state;

#[cfg(feature = "fuzzing")]
pub use control::fuzzing;
pub use control::{
    CallReport, CallSource, Frame, KeyValueStore, RECORDED_CALLS, RENDEZVOUS_KEY, read_stacks_with,
};
pub use group::{Group, GroupConfig, Matched, Pending, Readiness, ShrinkOptions, WaitOptions};
pub use settings::{NodeSettings, Settings};

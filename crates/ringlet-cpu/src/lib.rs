//! The engine for tensors in host memory.
//!
//! A [`Group`] runs collectives in order, through shared memory within a host (`shm`) and TCP
//! between hosts, and carries point-to-point messages beside them (`p2p`). All of a rank's groups
//! share one node (`control`), which knows where the peers are and whether they live.

mod cache;
mod control;
mod group;
mod hierarchical;
mod membership;
mod monitor;
mod p2p;
mod remote;
mod settings;
mod shm;
mod threads;
mod work_state;

#[cfg(fuzzing)]
pub use control::fuzzing;
pub use control::{KeyValueStore, RENDEZVOUS_KEY};
pub use group::{Group, GroupConfig, Pending, WaitOptions};
pub use settings::{NodeSettings, Settings};

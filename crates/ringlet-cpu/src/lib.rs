//! The engine for tensors in host memory.
//!
//! A [`Group`] runs collectives in order, through shared memory within a host (`host`) and TCP
//! between hosts, and carries point-to-point messages beside them (`mail`). All of a rank's groups
//! share one `node`, which knows where the peers are and whether they live.

mod ballot;
mod cluster;
mod group;
mod host;
mod mail;
mod membership;
mod node;
mod region;
mod settings;
mod spin;
mod ticket;
mod watcher;

pub use group::{Charter, Group, Patience, Pending, Record, Status, Wait};
#[cfg(fuzzing)]
pub use node::fuzzing;
pub use node::{BOARD_KEY, Rendezvous, usable_cores};
pub use settings::{NodeSettings, Settings};

//! The control plane, which all of a rank's groups share.
//!
//! Ranks meet once, through a store (`setup`). From then on a state machine that is fed messages
//! and the time (`protocol`) knows who is alive and which groups are broken, and a [`Node`] drives
//! it over sockets or among threads (`node`).

#[cfg(fuzzing)]
pub mod fuzzing;
mod node;
mod protocol;
mod setup;

pub(crate) use self::node::{Connector, Endpoint, Node};
pub(crate) use self::protocol::{
    Channel, Decision, FailureDetector, GroupId, GroupState, Loss, Peer, Probe, Protocol, Stall,
    Stragglers,
};
pub(crate) use self::setup::JoinRequest;
pub use self::setup::{KeyValueStore, RENDEZVOUS_KEY};

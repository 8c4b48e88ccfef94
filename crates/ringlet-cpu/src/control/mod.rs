//! The control plane, which all of a rank's groups share.
//!
//! Ranks meet once, through a store (`setup`). From then on a state machine that is fed messages
//! and the time (`protocol`) knows who is alive and which groups are broken, and a [`Node`] drives
//! it over sockets or among threads (`node`). A node also answers surveys of the job, which
//! `status` reads.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod node;
mod protocol;
mod setup;
mod status;

pub use self::node::{CallSource, read_stacks_with};
pub(crate) use self::node::{Connector, Endpoint, GroupEntry, Node};
pub(crate) use self::protocol::report::Wait;
pub use self::protocol::report::{CallReport, Frame};
pub(crate) use self::protocol::{
    Channel, Decision, FailureDetector, GroupId, GroupState, Loss, Peer, Protocol, Stall,
};
pub(crate) use self::setup::JoinRequest;
pub use self::setup::{KeyValueStore, RENDEZVOUS_KEY};
pub use self::status::RECORDED_CALLS;

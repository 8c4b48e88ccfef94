//! The [`Connection`] between two ranks on different hosts, and collectives between hosts.
//!
//! The algorithms own no socket and no clock. Each is an `async fn`, which makes it a state
//! machine with no runtime behind it: a driver steps a [`Task`], and the task moves bytes through
//! the driver's [`Transport`] until none will move. [`Tcp`] is the driver for real networks, and the
//! tests have one that runs 1,024 hosts on one thread in virtual time.

pub mod address;
mod algorithm;
mod connection;
pub mod frame;
mod route;
mod scratch;
mod stream;
mod task;
mod tcp;
mod tuning;
mod wire;

pub use algorithm::Endpoint;
pub use connection::{Connection, Extras, Permit, Striping, piece};
pub use route::Route;
pub use stream::{Cipher, Stream, StreamHandshake};
pub use task::{Step, Task};
pub use tcp::{Dialer, Tcp};
pub use tuning::Tuning;
pub use wire::Transport;

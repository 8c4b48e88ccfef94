//! A key-value store over TCP that speaks the protocol of torch's `TCPStore`.
//!
//! [`protocol`] is the wire format. [`machine`] is the server's logic, and owns no socket or
//! clock. [`Server`] drives it from one event loop, and [`Client`] talks to either server.

mod client;
mod error;
pub mod machine;
pub mod protocol;
mod server;
mod socket;
mod spin;
mod token;

pub use client::{CallDeadline, Client};
pub use error::{Error, Result};
pub use server::{Listeners, Server, ServerOptions};
pub use token::Token;

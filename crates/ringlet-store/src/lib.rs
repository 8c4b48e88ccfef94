//! A key-value store over TCP that speaks the protocol of torch's `TCPStore`.
//!
//! [`protocol`] is the wire format. [`machine`] is the server's logic, and owns no socket or
//! clock. [`Server`] drives it from one event loop, and [`Client`] talks to either server.

mod client;
mod error;
pub mod machine;
pub mod protocol;
mod server;
mod stream;
mod tls;

pub use client::{Call, CallDeadline, Client, Credentials};
pub use error::{Error, Result};
pub use server::{Listeners, Server, ServerOptions};
pub use tls::{Tls, TlsArguments, TlsFailure};

use ringlet_work::handshake::Secret;
use ringlet_work::setting;

/// The secret that admits a client: `RINGLET_STORE_TOKEN`, unless that is unset or empty.
pub fn token_from_env() -> Option<Secret> {
    let token = std::env::var_os("RINGLET_STORE_TOKEN").filter(|token| !token.is_empty())?;
    // One of nothing but blanks and quotes stays a token, or its server would let anyone in.
    let unquoted = token.to_str().map(setting::unquoted).filter(|text| !text.is_empty());
    Some(token_of(unquoted.map_or(token.as_encoded_bytes(), str::as_bytes)))
}

/// The secret that admits a client who knows `text`.
pub fn token_of(text: &[u8]) -> Secret {
    Secret::new(text, b"store")
}

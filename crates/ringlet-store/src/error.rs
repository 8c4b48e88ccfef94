//! What a caller of the store can be told.

use std::io;
use std::time::Duration;

/// The result of a store call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a store call failed. `address` is always the store's `host:port`.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("cannot serve a store on {address}: {source}; {}", listen_remedy(source))]
    Listen { address: String, source: io::Error },

    #[error(
        "timed out after {timeout:?} connecting to the store at {address} ({attempts} attempts, \
         the last: {last}); check the address, and that the server is running"
    )]
    Unreachable { address: String, timeout: Duration, attempts: u32, last: String },

    #[error(
        "lost the connection to the store at {address}: {source}; its process may have exited{}",
        if *torch { ", or torch's server refused a request, and says why in its own log" } else { "" }
    )]
    Lost { address: String, source: io::Error, torch: bool },

    #[error(
        "the store at {address} was restarted, and what it held is gone; \
         make a new client to use the new one"
    )]
    Restarted { address: String },

    #[error("{address} does not answer as a store does ({what}); check the port")]
    Malformed { address: String, what: &'static str },

    #[error(
        "the store at {address} {}; set RINGLET_STORE_TOKEN to the value that its server has",
        if *offered { "rejected this client's token" } else { "requires a token" }
    )]
    Denied { address: String, offered: bool },

    #[error(
        "timed out after {timeout:?}: the store at {address} does not answer; \
         its process may be stopped or its host down"
    )]
    Silent { address: String, timeout: Duration },

    #[error(
        "timed out after {timeout:?} waiting for {missing} in the store at {address}; \
         check the rank that should write there, or raise the timeout"
    )]
    Missing { address: String, timeout: Duration, missing: String },

    #[error(
        "timed out after {timeout:?} at {place} of the store at {address}: {came} of {expected} \
         ranks came; check that the others are running, or raise the timeout"
    )]
    TooFew { address: String, timeout: Duration, place: String, came: i64, expected: i64 },

    #[error("the store at {address} refused {reason}")]
    Refused { address: String, reason: String },

    #[error("{what} is {size}, over the store's limit of {limit}; {remedy}")]
    TooLarge { what: String, size: usize, limit: usize, remedy: &'static str },

    #[error("multi_set needs a value for each key, but got {keys} keys and {values} values")]
    Unpaired { keys: usize, values: usize },

    #[error("the queue {key} is empty")]
    QueueEmpty { key: String },

    #[error("the call to the store was interrupted")]
    Interrupted,
}

fn listen_remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::AddrInUse => "choose another port, or 0 for any free one",
        io::ErrorKind::PermissionDenied => "choose a port above 1023",
        _ => "give an address of this host, or 0.0.0.0 for all of them",
    }
}

//! What a caller of the store can be told.

use std::io;
use std::time::Duration;

use crate::tls::TlsFailure;

/// The result of a store call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message follows "the store at host:port: ".
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error(
        "timed out after {timeout:?} connecting ({attempts} attempts, the last: {last}); \
         check the address, and that the server is running"
    )]
    Unreachable { timeout: Duration, attempts: u32, last: String },

    #[error("nothing listens there")]
    NoServer,

    #[error("lost the connection: {0}; the server's process may have exited")]
    Lost(#[source] io::Error),

    #[error("{0}, or torch's server refused a request, and says why in its own log")]
    LostByTorch(Box<Self>),

    #[error("it was restarted, and what it held is gone; make a new client to use the new one")]
    Restarted,

    #[error("it does not answer as a store does ({0}); check the port")]
    Malformed(&'static str),

    #[error("it {0}; set RINGLET_STORE_TOKEN to the value that its server has")]
    Denied(&'static str),

    #[error("{0}")]
    Tls(TlsFailure),

    #[error(
        "timed out after {0:?}: it does not answer; its process may be stopped or its host down"
    )]
    Silent(Duration),

    #[error(
        "timed out after {timeout:?} waiting for {missing}; \
         check the rank that should write there, or raise the timeout"
    )]
    Missing { timeout: Duration, missing: String },

    #[error(
        "timed out after {timeout:?} at {place}: {came} of {expected} ranks came; \
         check that the others are running, or raise the timeout"
    )]
    TooFew { timeout: Duration, place: String, came: i64, expected: i64 },

    /// The only failure of an exchange after which the connection is still in step.
    #[error("it refused {0}")]
    Refused(String),

    #[error("{what} is {size}, over the store's limit of {limit}; {remedy}")]
    TooLarge { what: String, size: usize, limit: usize, remedy: &'static str },

    #[error("multi_set needs a value for each key, but got {keys} keys and {values} values")]
    Unpaired { keys: usize, values: usize },

    #[error("the queue {0} is empty")]
    QueueEmpty(String),

    #[error("the call was interrupted")]
    Interrupted,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        TlsFailure::of(error).map_or_else(Self::Lost, Self::Tls)
    }
}

impl From<ringlet_work::Error> for Error {
    fn from(error: ringlet_work::Error) -> Self {
        match error {
            ringlet_work::Error::Interrupted => Self::Interrupted,
            error => io::Error::other(error).into(),
        }
    }
}

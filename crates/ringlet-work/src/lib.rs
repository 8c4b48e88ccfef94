//! What every engine shares: the [`Work`] state machine, waiting, errors, the handshake, and the
//! parsers of settings.

pub mod clock;
mod error;
pub mod handshake;
mod ranks;
pub mod setting;
mod spin;
mod stamp;
mod wait;
mod work;

pub use error::{CallSite, Error, Result};
pub use ranks::{NamedRanks, Namer, Process};
pub use spin::{Spin, Spinner};
pub use stamp::{Calibration, Stamp, unix_nanos};
pub use wait::{Backoff, Deadline, Interrupt, Monitor, TICK, UNINTERRUPTED, Waiter};
pub use work::{State, Work};

/// A position in a group, from 0.
pub type Rank = usize;

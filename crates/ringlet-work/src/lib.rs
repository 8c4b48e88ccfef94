//! What every engine shares: the [`Work`] state machine, deadlines, errors and fork safety.

mod error;
pub mod fork;
pub mod units;
mod wait;
mod work;

pub use error::{CallSite, Error, RankList, Result};
pub use wait::{Deadline, Interrupt, Monitor, TICK, UNINTERRUPTED};
pub use work::{State, Work};

/// A position in a group, from 0.
pub type Rank = usize;

//! What an operation in flight shares with whoever holds its handle.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_work::{Interrupt, Rank, UNINTERRUPTED, Work};

/// What ends a caller's wait, besides a fault.
#[derive(Clone, Copy)]
pub struct WaitOptions<'a> {
    /// In place of the group's timeout.
    pub timeout: Option<Duration>,
    /// See [`Interrupt`].
    pub interrupt: Interrupt<'a>,
}

impl Default for WaitOptions<'_> {
    fn default() -> Self {
        Self { timeout: None, interrupt: UNINTERRUPTED }
    }
}

#[derive(Default)]
pub(crate) struct WorkState {
    pub(crate) work: Work,
    /// The sender of the message that a receive matched.
    pub(crate) source: OnceLock<Rank>,
    /// Every rank's bytes, after an `OpType::AllGatherUnsized`.
    pub(crate) collected: Mutex<Vec<Vec<u8>>>,
}

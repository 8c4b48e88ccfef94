//! What an operation in flight shares with whoever holds its handle.

use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_call::DType;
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

/// The message that a receive or a probe has matched.
#[derive(Clone, Copy, Debug)]
pub struct Matched {
    /// Its sender.
    pub source: Rank,
    /// The type of its elements.
    pub dtype: DType,
    /// Its size.
    pub bytes: usize,
}

#[derive(Default)]
pub(crate) struct WorkState {
    pub(crate) work: Work,
    pub(crate) matched: OnceLock<Matched>,
    /// What a call has received, if the engine allocates its outputs.
    pub(crate) collected: Mutex<Option<Vec<Vec<u8>>>>,
}

//! What an operation in flight shares with whoever holds its handle.

use std::sync::{Arc, OnceLock};

use ringlet_work::{Rank, Work};

#[derive(Default)]
pub(crate) struct WorkState {
    pub(crate) work: Arc<Work>,
    /// The sender of the message that a receive matched.
    pub(crate) source: OnceLock<Rank>,
    /// Every rank's bytes, after a `OpType::AllGatherUnsized`.
    pub(crate) collected: OnceLock<Vec<Vec<u8>>>,
}

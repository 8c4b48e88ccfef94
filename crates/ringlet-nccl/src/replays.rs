//! What can be known of the replays of a communicator's graphs, none of which is a call to ringlet.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use ringlet_work::{Deadline, Result};

use crate::ffi::Event;

#[derive(Default)]
pub(crate) struct Replays {
    /// Once a call has been captured, a graph may replay it at any time.
    are_possible: AtomicBool,
    /// One behind each captured call.
    ends: Mutex<Vec<Event>>,
    /// Runs for as long as some replay is seen to be unfinished.
    deadline: Mutex<Option<Deadline>>,
}

impl Replays {
    pub(crate) fn are_possible(&self) -> bool {
        self.are_possible.load(Ordering::Relaxed)
    }

    pub(crate) fn add(&self, end: Event) {
        self.ends.lock().push(end);
        self.are_possible.store(true, Ordering::Relaxed);
    }

    /// Whether a replay has been unfinished at every look for `timeout`. So it may be while the
    /// host keeps ahead of a GPU that is at work: ask only once no further replay can succeed.
    pub(crate) fn are_stuck(&self, timeout: Duration) -> Result<bool> {
        let (ends, mut deadline) = (self.ends.lock(), self.deadline.lock());
        for end in ends.iter() {
            if !end.has_happened()? {
                return Ok(deadline.get_or_insert_with(|| Deadline::after(timeout)).expired());
            }
        }
        *deadline = None;
        Ok(false)
    }
}

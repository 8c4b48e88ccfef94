//! torch's ephemeral timeouts: time that is added to the calls on a GPU for a while.

use std::sync::Arc;
use std::time::Duration;

use crate::work::Part;

/// Each lasts until the first call that was made after it has ended.
#[derive(Default)]
pub(crate) struct Extensions(Vec<(Duration, Option<Arc<Part>>)>);

impl Extensions {
    pub(crate) fn add(&mut self, time: Duration) {
        self.0.push((time, None));
    }

    /// The sum of those in force, if there are any.
    pub(crate) fn total(&mut self) -> Option<Duration> {
        self.0.retain(|(_, first)| first.as_ref().is_none_or(|part| part.outcome().is_none()));
        self.0.iter().map(|&(time, _)| time).reduce(Duration::saturating_add)
    }

    pub(crate) fn note_call(&mut self, part: &Arc<Part>) {
        for (_, first) in &mut self.0 {
            first.get_or_insert_with(|| part.clone());
        }
    }
}

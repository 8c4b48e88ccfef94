//! When a waiter gives up on a peer that is gone.

use std::collections::BTreeMap;
use std::time::Instant;

use ringlet_work::{Rank, TICK};

use super::{GroupId, Protocol};

/// The ranks that one waiter has found gone, and since when.
///
/// A rank counts as lost only a little later. By then the waiter has looked for its data once
/// more, data in flight has come, and so has word of an earlier cause that made the rank give up.
#[derive(Default)]
pub(crate) struct FailureDetector(BTreeMap<Rank, Instant>);

impl FailureDetector {
    /// Watches `ranks` for collective `seq`. Returns those that are lost, and how the first was.
    pub(crate) fn poll(
        &mut self,
        protocol: &mut Protocol,
        id: GroupId,
        ranks: &[Rank],
        seq: Option<u64>,
    ) -> Option<(Vec<Rank>, String)> {
        protocol.subscribe(id, ranks);
        let (group, links) = (protocol.groups.get(&id)?, &protocol.links);
        let (mut lost, mut how) = (Vec::new(), None);
        for &rank in ranks {
            let Some(loss) = group.loss(rank, seq, links) else { continue };
            let grace = if links.is_local(group.members[rank]) { TICK / 2 } else { 6 * TICK };
            if links.now - *self.0.entry(rank).or_insert(links.now) >= grace {
                lost.push(rank);
                how.get_or_insert(loss.how);
            }
        }
        Some((lost, how?))
    }
}

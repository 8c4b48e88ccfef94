//! Feeds a group's [`Agreement`] the messages, the losses and the time.

use std::time::{Duration, Instant};

use ringlet_work::Rank;

use super::agree::{AgreeMessage, Agreement, Decision};
use super::{Group, GroupId, Links, Message, Peer, Protocol};

/// How much longer than its leader a rank waits, so that it is the leader who names the absent.
const FOLLOWER_GRACE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Shrink {
    /// A rank takes no part until its caller asks, so messages wait here.
    pub(super) unread: Vec<(Peer, AgreeMessage)>,
    /// With when its time began to run. Once it has decided, it answers for this rank.
    agreement: Option<(Agreement, Instant)>,
}

impl Protocol {
    /// Joins the agreement on who is left, or gives the one under way its time anew. The
    /// `excluded` count as out of reach.
    pub(crate) fn start_shrink(&mut self, id: GroupId, excluded: &[Rank]) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        let fresh = || Agreement::new(group.rank, group.members.len());
        let mut agreement = group.shrink.agreement.take().map_or_else(fresh, |(begun, _)| begun);
        excluded.iter().for_each(|&rank| agreement.saw_lost(rank, false));
        group.shrink.agreement = Some((agreement, self.links.now));
        group.advance_shrink(&mut self.links);
    }

    /// The decision. After `timeout` it is to name those who have not joined.
    pub(crate) fn poll_shrink(&mut self, id: GroupId, timeout: Duration) -> Option<Decision> {
        let group = self.groups.get_mut(&id)?;
        let (agreement, since) = group.shrink.agreement.as_mut()?;
        let grace = if agreement.is_leader() { Duration::ZERO } else { FOLLOWER_GRACE };
        if self.links.now - *since >= timeout.saturating_add(grace) {
            agreement.time_is_up();
            group.advance_shrink(&mut self.links);
        }
        group.decision().cloned()
    }
}

impl Group {
    pub(super) fn decision(&self) -> Option<&Decision> {
        self.shrink.agreement.as_ref()?.0.decision()
    }

    /// Acts on all that has happened since the last call.
    pub(super) fn advance_shrink(&mut self, links: &mut Links) {
        let Some((mut agreement, mut since)) = self.shrink.agreement.take() else { return };
        // A rank's messages come before the news of its end.
        for (peer, message) in self.shrink.unread.drain(..) {
            let Some(rank) = self.members.iter().position(|&p| p == peer) else { continue };
            // A leader asks when it begins, and its time runs from then.
            if matches!(message, AgreeMessage::Ask) && !agreement.is_leader() {
                since = links.now;
            }
            agreement.heard(rank, message);
        }
        if agreement.decision().is_none() {
            for rank in self.others() {
                match self.loss(rank, None, links) {
                    Some(loss) => agreement.saw_lost(rank, loss.certain),
                    // Else each of a lost host's ranks would be awaited as the leader in turn.
                    None if links.is_on_silent_host(self.members[rank]) => {
                        agreement.saw_lost(rank, false);
                    }
                    None => {}
                }
            }
        }
        for (rank, message) in agreement.step() {
            self.send(rank, Message::Shrink(message), links);
        }
        if agreement.decision().is_none() {
            self.subscribe(&agreement.awaited(), links);
        }
        self.shrink.agreement = Some((agreement, since));
    }
}

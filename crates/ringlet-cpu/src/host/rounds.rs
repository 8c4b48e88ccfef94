//! The rounds of one collective. The first also compares the ranks' fingerprints.

use ringlet_call::{CollectiveArgs, Fingerprint, Op};
use ringlet_work::{Error, Monitor, Rank};
use smallvec::SmallVec;

use super::outboxes::{Inboxes, Label, Outbox, Outboxes};
use super::plan::Plan;

/// A value for each rank.
pub(super) type PerRank<T> = SmallVec<[T; 16]>;

/// Why a collective ends early.
pub(super) enum Stop {
    /// The fingerprints are not unanimous. Every rank sees that in the same round.
    Disagreed,
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) struct Rounds<'a> {
    outboxes: &'a mut Outboxes,
    watch: &'a mut dyn Monitor,
    label: Label,
    has_factors: bool,
    completed: usize,
    merged: Fingerprint,
}

impl<'a> Rounds<'a> {
    pub(super) fn new(
        outboxes: &'a mut Outboxes,
        collective: &CollectiveArgs<'_>,
        watch: &'a mut dyn Monitor,
    ) -> Self {
        let label =
            Label { fingerprint: collective.fingerprint, factor: collective.factor, more: false };
        let has_factors = collective.reducer.is_some_and(|reducer| reducer.op() == Op::PremulSum);
        Self { outboxes, watch, label, has_factors, completed: 0, merged: collective.fingerprint }
    }

    pub(super) fn rank(&self) -> Rank {
        self.outboxes.lockstep().rank
    }

    pub(super) fn size(&self) -> usize {
        self.outboxes.lockstep().size
    }

    /// Whether ranks take turns on the cores, which makes a round cost a context switch each.
    pub(super) fn is_crowded(&self) -> bool {
        self.outboxes.lockstep().spin.is_crowded()
    }

    /// The other ranks, in order.
    pub(super) fn peers(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        (0..self.rank()).chain(self.rank() + 1..self.size())
    }

    pub(super) fn plan(&self) -> Plan {
        self.outboxes.plan()
    }

    pub(super) fn merged_fingerprint(&self) -> Fingerprint {
        self.merged
    }

    pub(super) fn open(&mut self) -> (Inboxes<'_>, Outbox<'_>) {
        self.outboxes.open()
    }

    pub(super) fn inboxes(&self) -> Inboxes<'_> {
        self.outboxes.inboxes()
    }

    /// Every rank's PREMUL_SUM factor, after a round; none for other ops.
    pub(super) fn factors(&self) -> PerRank<f64> {
        let ranks = if self.has_factors { self.size() } else { 0 };
        (0..ranks).map(|rank| self.inboxes().label(rank).factor).collect()
    }

    /// `more` says that this rank needs another round after this one.
    pub(super) fn publish(&mut self, more: bool) {
        self.label.more = more;
        self.outboxes.publish(self.label);
    }

    /// Completes the round, and tells whether any rank needs another.
    pub(super) fn wait(&mut self) -> Result<bool, Stop> {
        self.outboxes.wait(self.watch)?;
        self.completed += 1;
        let inboxes = self.outboxes.inboxes();
        let mut labels = self.peers().map(|peer| inboxes.label(peer));
        if self.completed == 1 {
            self.merged =
                labels.clone().fold(self.merged, |all, label| all.merge(label.fingerprint));
            if !self.merged.is_agreed() {
                return Err(Stop::Disagreed);
            }
        }
        // A very long message that never blocks must still yield to an abort.
        if self.completed.is_multiple_of(256) {
            self.watch.blocked(&[])?;
            self.watch.resumed();
        }
        Ok(self.label.more || labels.any(|label| label.more))
    }

    pub(super) fn barrier(&mut self) -> Result<(), Stop> {
        self.publish(false);
        self.wait().map(drop)
    }
}

/// A peer's posting, which must have `len` bytes since the fingerprints agree.
#[inline]
pub(super) fn exactly(posting: &[u8], len: usize) -> Result<&[u8], Stop> {
    if posting.len() == len { Ok(posting) } else { Err(wrong_length()) }
}

#[cold]
pub(super) fn wrong_length() -> Stop {
    let complaint = "a rank on this host did not post what its call promised; \
                     check that all run the same version of ringlet";
    Stop::Failed(Error::System(complaint.into()))
}

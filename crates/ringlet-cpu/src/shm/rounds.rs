//! The rounds of one collective. The first also compares the ranks' fingerprints.

use ringlet_call::{CollectiveArgs, Exit, ReduceOp};
use ringlet_work::{Error, Monitor, Rank};
use smallvec::SmallVec;

use super::layout::ShmLayout;
use super::slots::{RecvSlots, RoundHeader, SendSlot, Slots};

/// A value for each rank.
pub(super) type PerRank<T> = SmallVec<[T; 16]>;

pub(super) struct Rounds<'a> {
    slots: &'a mut Slots,
    monitor: &'a mut dyn Monitor,
    round_header: RoundHeader,
    has_factors: bool,
    completed: usize,
}

impl<'a> Rounds<'a> {
    pub(super) fn new(
        slots: &'a mut Slots,
        call: &CollectiveArgs<'_>,
        monitor: &'a mut dyn Monitor,
    ) -> Self {
        let CollectiveArgs { fingerprint, factor, reducer, .. } = *call;
        let round_header = RoundHeader { fingerprint, factor, more: false };
        let has_factors = reducer.is_some_and(|reducer| reducer.op() == ReduceOp::PremulSum);
        Self { slots, monitor, round_header, has_factors, completed: 0 }
    }

    pub(super) fn rank(&self) -> Rank {
        self.slots.lockstep().rank
    }

    pub(super) fn size(&self) -> usize {
        self.slots.lockstep().size
    }

    /// Whether ranks take turns on the cores, which makes a round cost a context switch each.
    pub(super) fn is_oversubscribed(&self) -> bool {
        self.slots.lockstep().spin.is_oversubscribed()
    }

    /// The other ranks, in order.
    pub(super) fn peers(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        (0..self.rank()).chain(self.rank() + 1..self.size())
    }

    pub(super) fn layout(&self) -> ShmLayout {
        self.slots.layout()
    }

    pub(super) fn open(&mut self) -> (RecvSlots<'_>, SendSlot<'_>) {
        self.slots.open()
    }

    pub(super) fn recv_slots(&self) -> RecvSlots<'_> {
        self.slots.recv_slots()
    }

    /// Every rank's PREMUL_SUM factor, after a round; none for other ops.
    pub(super) fn factors(&self) -> PerRank<f64> {
        let ranks = if self.has_factors { self.size() } else { 0 };
        (0..ranks).map(|rank| self.recv_slots().round_header(rank).factor).collect()
    }

    /// `more` says that this rank needs another round after this one.
    pub(super) fn publish(&mut self, more: bool) {
        self.round_header.more = more;
        self.slots.publish(self.round_header);
    }

    /// Completes the round, and tells whether any rank needs another.
    pub(super) fn wait(&mut self) -> Result<bool, Exit> {
        self.slots.wait(self.monitor)?;
        self.completed += 1;
        let recv_slots = self.slots.recv_slots();
        let mut headers = self.peers().map(|peer| recv_slots.round_header(peer));
        if self.completed == 1 {
            let own = self.round_header.fingerprint;
            let merged = headers.clone().fold(own, |all, header| all.merge(header.fingerprint));
            if !merged.is_agreed() {
                return Err(Exit::Mismatch(merged));
            }
        }
        // A very long message that never blocks must still yield to an abort.
        if self.completed.is_multiple_of(256) {
            self.monitor.blocked(&[])?;
            self.monitor.resumed();
        }
        Ok(self.round_header.more || headers.any(|round_header| round_header.more))
    }

    pub(super) fn barrier(&mut self) -> Result<(), Exit> {
        self.publish(false);
        self.wait().map(drop)
    }
}

/// A peer's payload, which must have `len` bytes since the fingerprints agree.
#[inline]
pub(super) fn exactly(common_bytes: &[u8], len: usize) -> Result<&[u8], Exit> {
    if common_bytes.len() == len { Ok(common_bytes) } else { Err(wrong_length()) }
}

#[cold]
pub(super) fn wrong_length() -> Exit {
    let message = "a rank on this host did not post what its call promised; \
                     check that all run the same version of ringlet";
    Exit::Failed(Error::System(message.into()))
}

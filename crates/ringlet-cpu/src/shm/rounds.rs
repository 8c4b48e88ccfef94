//! The rounds of one collective. The first also compares the ranks' fingerprints.

use ringlet_call::{CollectiveArgs, Exit, ReduceOp};
use ringlet_work::{Error, Monitor, Rank};
use smallvec::SmallVec;

use super::layout::ShmLayout;
use super::slots::{RecvSlots, RoundHeader, SendSlot, Slots};

/// A value for each rank.
pub(super) type PerRank<T> = SmallVec<[T; 16]>;

/// Why the rounds of a call end early.
pub(super) enum Stop {
    Exit(Exit),
    /// Some rank has asked that all begin the call again, in another way.
    Restart,
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Exit(error.into())
    }
}

pub(super) struct Rounds<'a> {
    slots: &'a mut Slots,
    pub(super) monitor: &'a mut dyn Monitor,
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
        let round_header = RoundHeader { fingerprint, factor, more: false, restart: false };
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

    /// In place of [`Self::publish`]: this round then ends in [`Stop::Restart`] on every rank.
    pub(super) fn publish_restart(&mut self) {
        self.round_header.restart = true;
        self.publish(false);
    }

    /// Completes the round, and tells whether any rank needs another.
    #[inline]
    pub(super) fn wait(&mut self) -> Result<bool, Stop> {
        self.slots.wait(self.monitor)?;
        self.completed += 1;
        let recv_slots = self.slots.recv_slots();
        let RoundHeader { mut fingerprint, mut more, mut restart, .. } = self.round_header;
        for header in self.peers().map(|peer| recv_slots.round_header(peer)) {
            fingerprint = fingerprint.merge(header.fingerprint);
            (more, restart) = (more | header.more, restart | header.restart);
        }
        if self.completed == 1 && !fingerprint.is_agreed() {
            return Err(Stop::Exit(Exit::Mismatch(fingerprint)));
        }
        if restart {
            return Err(Stop::Restart);
        }
        // A very long message that never blocks must still yield to an abort.
        if self.completed.is_multiple_of(256) {
            self.monitor.blocked(&[])?;
            self.monitor.resumed();
        }
        Ok(more)
    }

    pub(super) fn barrier(&mut self) -> Result<(), Stop> {
        self.publish(false);
        self.wait().map(drop)
    }
}

/// A peer's payload, which must have `len` bytes since the fingerprints agree.
#[inline]
pub(super) fn exactly(common_bytes: &[u8], len: usize) -> Result<&[u8], Stop> {
    if common_bytes.len() == len { Ok(common_bytes) } else { Err(wrong_length()) }
}

#[cold]
pub(super) fn wrong_length() -> Stop {
    let message = "a rank on this host did not post what its call promised; \
                     check that all run the same version of ringlet";
    Error::System(message.into()).into()
}

//! A host's shared memory as slices: what this rank may write for the next round, and read of
//! the last.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use ringlet_call::Stamp;
use ringlet_work::{Error, Rank, Result, Watch};
use rustix::thread::futex;

use super::lockstep::{Lockstep, Word, Words};
use super::plan::{Plan, Round};
use crate::region::Region;
use crate::spin::Spin;

/// A posting of up to this many bytes follows the header in its cache line, so that a tiny call
/// moves one line for each peer.
const INLINE: usize = 32;
/// Set in a header's length while its rank has more to send in this call.
const MORE: u32 = 1 << 31;

#[repr(C)]
struct Header {
    flag: AtomicU32,
    /// Of what is posted on the board.
    len: AtomicU32,
    fingerprint: AtomicU64,
    balance: AtomicU64,
    factor: AtomicU64,
}

/// What a rank says with each round.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) stamp: Stamp,
    pub(super) factor: f64,
    pub(super) more: bool,
}

struct Memory {
    region: Arc<Region>,
    plan: Plan,
}

impl Memory {
    fn header(&self, slot: usize, rank: Rank) -> &Header {
        assert!(rank < self.plan.ranks && slot < 2);
        // SAFETY: `Outboxes::new` checked that the region holds the whole plan, in which headers
        // are aligned. Any bits are a valid `Header`, and all access to it is atomic.
        unsafe { &*self.region.base().add(self.plan.header(slot, rank)).cast() }
    }

    /// Where a posting of `len` bytes lies.
    fn posting(&self, round: Round, writer: Rank, len: usize) -> Range<usize> {
        assert!(writer < self.plan.ranks && len <= self.plan.board);
        let start = match len {
            ..=INLINE => self.plan.header(round.slot(), writer) + size_of::<Header>(),
            _ => self.plan.board(round, writer).start,
        };
        start..start + len
    }

    fn cell(&self, round: Round, writer: Rank, reader: Rank) -> Range<usize> {
        assert!(writer != reader && writer.max(reader) < self.plan.ranks);
        self.plan.cell(round, writer, reader)
    }

    fn word(&self, word: Word) -> &AtomicU32 {
        match word {
            Word::Flag { rank, slot } => &self.header(slot, rank).flag,
            Word::Sleepers { rank } => self.region.word(self.plan.sleepers(rank)),
        }
    }
}

impl Words for Memory {
    fn load(&self, word: Word, order: Ordering) -> u32 {
        self.word(word).load(order)
    }

    fn store(&self, word: Word, value: u32, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn add(&self, word: Word, delta: i32, order: Ordering) {
        self.word(word).fetch_add(delta as u32, order);
    }

    fn fence(&self, order: Ordering) {
        fence(order);
    }

    fn sleep(&self, word: Word, seen: u32, nap: Duration) {
        // However the sleep ends, the caller looks again.
        let nap = nap.try_into().unwrap_or_default();
        let _ = futex::wait(self.word(word), futex::Flags::empty(), seen, Some(&nap));
    }

    fn wake(&self, word: Word) {
        let _ = futex::wake(self.word(word), futex::Flags::empty(), i32::MAX as u32);
    }
}

/// One rank's view of its host's memory.
pub(super) struct Outboxes {
    memory: Memory,
    lockstep: Lockstep,
    /// Whether every peer has published this rank's last round.
    in_step: bool,
    /// The length of what has been posted for the next round.
    posted: usize,
}

/// What the peers published in the round that was just completed.
#[derive(Clone, Copy)]
pub(super) struct Inboxes<'a> {
    memory: &'a Memory,
    round: Round,
    me: Rank,
}

/// What this rank will publish in the next round.
pub(super) struct Outbox<'a> {
    last: Inboxes<'a>,
    posted: &'a mut usize,
}

impl Outboxes {
    pub(super) fn new(region: Arc<Region>, plan: Plan, rank: Rank, spin: Spin) -> Result<Self> {
        if region.len() != plan.bytes() {
            return Err(Error::Value(
                "the ranks of this host disagree on `slot_size`; set it alike on all".into(),
            ));
        }
        let lockstep = Lockstep::new(rank, plan.ranks, spin);
        Ok(Self { memory: Memory { region, plan }, lockstep, in_step: true, posted: 0 })
    }

    pub(super) fn lockstep(&self) -> &Lockstep {
        &self.lockstep
    }

    pub(super) fn plan(&self) -> Plan {
        self.memory.plan
    }

    pub(super) fn inboxes(&self) -> Inboxes<'_> {
        assert!(self.in_step);
        Inboxes { memory: &self.memory, round: self.lockstep.round, me: self.lockstep.rank }
    }

    pub(super) fn open(&mut self) -> (Inboxes<'_>, Outbox<'_>) {
        assert!(self.in_step);
        let last =
            Inboxes { memory: &self.memory, round: self.lockstep.round, me: self.lockstep.rank };
        (last, Outbox { last, posted: &mut self.posted })
    }

    pub(super) fn publish(&mut self, label: Label) {
        assert!(std::mem::take(&mut self.in_step));
        let header = self.memory.header(self.lockstep.round.next().slot(), self.lockstep.rank);
        let len = std::mem::take(&mut self.posted) as u32;
        header.len.store(if label.more { len | MORE } else { len }, Relaxed);
        header.fingerprint.store(label.stamp.fingerprint, Relaxed);
        header.balance.store(label.stamp.balance, Relaxed);
        header.factor.store(label.factor.to_bits(), Relaxed);
        self.lockstep.publish(&self.memory);
    }

    pub(super) fn wait(&mut self, watch: &mut dyn Watch) -> Result<()> {
        self.lockstep.wait(&self.memory, watch)?;
        self.in_step = true;
        Ok(())
    }
}

impl Outbox<'_> {
    /// `len` bytes for all peers to read.
    pub(super) fn post(&mut self, len: usize) -> &mut [u8] {
        *self.posted = len;
        self.own(self.last.memory.posting(self.last.round.next(), self.last.me, len))
    }

    /// The cell that `peer` will read.
    pub(super) fn cell(&mut self, peer: Rank) -> &mut [u8] {
        self.own(self.last.memory.cell(self.last.round.next(), self.last.me, peer))
    }

    fn own(&mut self, place: Range<usize>) -> &mut [u8] {
        // SAFETY: the plan keeps `place` within the region, which outlives the borrow, and gives
        // it to this rank alone for the next round. All peers have published the last round, so
        // they have done reading this slot (see `lockstep`), and they read it again only after
        // `publish`, which ends the borrow.
        unsafe {
            slice::from_raw_parts_mut(self.last.memory.region.base().add(place.start), place.len())
        }
    }
}

impl<'a> Inboxes<'a> {
    pub(super) fn label(&self, rank: Rank) -> Label {
        let header = self.memory.header(self.round.slot(), rank);
        let (fingerprint, balance) =
            (header.fingerprint.load(Relaxed), header.balance.load(Relaxed));
        Label {
            stamp: Stamp { fingerprint, balance },
            factor: f64::from_bits(header.factor.load(Relaxed)),
            more: header.len.load(Relaxed) & MORE != 0,
        }
    }

    /// What `peer` posted for all.
    pub(super) fn posting(&self, peer: Rank) -> &'a [u8] {
        // Written by a peer: load once, then bound. Callers check for the length that they need.
        let len = self.memory.header(self.round.slot(), peer).len.load(Relaxed) & !MORE;
        self.published(self.memory.posting(
            self.round,
            peer,
            (len as usize).min(self.memory.plan.board),
        ))
    }

    /// The cell that `peer` filled for this rank.
    pub(super) fn cell(&self, peer: Rank) -> &'a [u8] {
        self.published(self.memory.cell(self.round, peer, self.me))
    }

    fn published(&self, place: Range<usize>) -> &'a [u8] {
        // SAFETY: the plan keeps `place` within the region, which outlives 'a. `wait` saw its
        // writer's flag with Acquire, so it is complete. Nobody writes this slot until this rank
        // publishes again, which ends the borrow.
        unsafe { slice::from_raw_parts(self.memory.region.base().add(place.start), place.len()) }
    }
}

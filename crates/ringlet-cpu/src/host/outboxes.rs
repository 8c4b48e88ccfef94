//! The outboxes as they lie in shared memory.
//!
//! An outbox is a line that counts sleepers, then two slots. A slot is a 32-byte header and a
//! payload. A payload of up to 32 bytes shares the header's cache line, so that a tiny call moves
//! one line for each peer; a longer one begins on a line of its own.
#![allow(unsafe_code)]

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use ringlet_call::Stamp;
use ringlet_work::{Error, Rank, Result, Watch};
use rustix::thread::futex;

use super::Plan;
use super::lockstep::{Board, Lockstep, Word};
use crate::region::Region;
use crate::spin::Spin;

/// Two lines, since processors fetch lines in pairs.
const PADDING: usize = 128;
const PAGE: usize = 4096;
const INLINE: usize = 32;
/// Set in a header's length while its rank has more to send in this call.
const MORE: u32 = 1 << 31;

#[repr(C)]
struct Header {
    flag: AtomicU32,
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
    slot_stride: usize,
    outbox_stride: usize,
}

impl Memory {
    fn strides(plan: Plan) -> (usize, usize) {
        let slot = PADDING + plan.slot.next_multiple_of(PADDING);
        (slot, (PADDING + 2 * slot).next_multiple_of(PAGE))
    }

    fn slot_offset(&self, rank: Rank, slot: usize) -> usize {
        assert!(rank < self.plan.ranks && slot < 2);
        rank * self.outbox_stride + PADDING + slot * self.slot_stride
    }

    fn header(&self, rank: Rank, slot: usize) -> &Header {
        // SAFETY: `Outboxes::new` checked that the region holds every slot, whose offsets are
        // multiples of 128. Any bits are a valid `Header`, and all access to it is atomic.
        unsafe { &*self.region.base().add(self.slot_offset(rank, slot)).cast() }
    }

    /// Where a payload of `len` bytes lies.
    fn payload(&self, rank: Rank, slot: usize, len: usize) -> *mut u8 {
        assert!(len <= self.plan.slot);
        let skip = if len <= INLINE { size_of::<Header>() } else { PADDING };
        self.region.base().wrapping_add(self.slot_offset(rank, slot) + skip)
    }

    fn word(&self, word: Word) -> &AtomicU32 {
        match word {
            Word::Flag { rank, slot } => &self.header(rank, slot).flag,
            Word::Sleepers { rank } => self.region.word(rank * self.outbox_stride),
        }
    }
}

impl Board for Memory {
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

/// One rank's view of every outbox on its host.
pub(super) struct Outboxes {
    memory: Memory,
    lockstep: Lockstep,
    /// Whether every peer has published this rank's last round.
    in_step: bool,
    /// The length of the payload in the slot being filled.
    filled: usize,
}

/// The slots of the round that was just completed.
#[derive(Clone, Copy)]
pub(super) struct Inboxes<'a> {
    memory: &'a Memory,
    slot: usize,
}

impl Outboxes {
    pub(super) fn bytes(plan: Plan) -> usize {
        plan.ranks * Memory::strides(plan).1
    }

    pub(super) fn new(region: Arc<Region>, plan: Plan, rank: Rank, spin: Spin) -> Result<Self> {
        if region.len() != Self::bytes(plan) {
            return Err(Error::Value(
                "the ranks of this host disagree on `slot_size`; set it alike on all".into(),
            ));
        }
        let (slot_stride, outbox_stride) = Memory::strides(plan);
        let memory = Memory { region, plan, slot_stride, outbox_stride };
        Ok(Self {
            memory,
            lockstep: Lockstep::new(rank, plan.ranks, spin),
            in_step: true,
            filled: 0,
        })
    }

    pub(super) fn lockstep(&self) -> &Lockstep {
        &self.lockstep
    }

    pub(super) fn capacity(&self) -> usize {
        self.memory.plan.slot
    }

    pub(super) fn inboxes(&self) -> Inboxes<'_> {
        assert!(self.in_step);
        Inboxes { memory: &self.memory, slot: self.lockstep.slot() }
    }

    /// The last round's slots, and a payload of `len` bytes to fill for the next.
    pub(super) fn open(&mut self, len: usize) -> (Inboxes<'_>, &mut [u8]) {
        self.filled = len;
        let inboxes = self.inboxes();
        let payload = self.memory.payload(self.lockstep.rank, 1 - inboxes.slot, len);
        // SAFETY: `len` fits the slot, and the region outlives the borrow of `self`. All peers
        // have published the last round, so they have done reading this slot (see `lockstep`),
        // and they read it again only after `publish`, which ends the borrow.
        (inboxes, unsafe { slice::from_raw_parts_mut(payload, len) })
    }

    /// Publishes what was last opened, or an empty payload.
    pub(super) fn publish(&mut self, label: Label) {
        assert!(std::mem::take(&mut self.in_step));
        let header = self.memory.header(self.lockstep.rank, 1 - self.lockstep.slot());
        let len = std::mem::take(&mut self.filled) as u32;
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

impl<'a> Inboxes<'a> {
    pub(super) fn label(&self, rank: Rank) -> Label {
        let header = self.memory.header(rank, self.slot);
        let (fingerprint, balance) =
            (header.fingerprint.load(Relaxed), header.balance.load(Relaxed));
        Label {
            stamp: Stamp { fingerprint, balance },
            factor: f64::from_bits(header.factor.load(Relaxed)),
            more: header.len.load(Relaxed) & MORE != 0,
        }
    }

    /// What `rank` published.
    pub(super) fn payload(&self, rank: Rank) -> &'a [u8] {
        // Written by a peer: load once, then bound. Callers check for the length that they need.
        let len = self.memory.header(rank, self.slot).len.load(Relaxed) & !MORE;
        let len = (len as usize).min(self.memory.plan.slot);
        // SAFETY: `len` fits the slot, and the region outlives 'a. `wait` saw the slot's flag
        // with Acquire, so the payload is complete. Its owner leaves it alone until this rank
        // publishes again, which ends the borrow.
        unsafe { slice::from_raw_parts(self.memory.payload(rank, self.slot, len), len) }
    }
}

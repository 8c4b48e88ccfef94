//! A host's shared memory as slices: what this rank may write for the next round, and read of
//! the last.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use ringlet_call::Fingerprint;
use ringlet_work::{Error, Monitor, Rank, Result};
use rustix::thread::futex;

use super::lockstep::{Lockstep, Word, Words};
use super::plan::{Plan, Round};
use crate::region::Region;
use crate::spin::Spin;

/// Up to this many bytes, of a posting or of all peers' pieces, follow the header in its cache
/// line, so that a tiny call moves one line for each peer.
const INLINE: usize = 32;
/// Flags in a header's length: its rank has more to send in this call; it used its board; it used
/// its cells.
const MORE: u32 = 1 << 31;
const BOARD: u32 = 1 << 30;
const CELLS: u32 = 1 << 29;
const LENGTH: u32 = CELLS - 1;

#[repr(C)]
struct Header {
    flag: AtomicU32,
    /// Of what is posted on the board.
    len: AtomicU32,
    hash: AtomicU64,
    balance: AtomicU64,
    factor: AtomicU64,
}

/// What a rank says with each round.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub(super) fingerprint: Fingerprint,
    pub(super) factor: f64,
    pub(super) more: bool,
}

/// Which headers, boards and cells a round has.
#[derive(Clone, Copy, Default)]
struct Turn {
    headers: Round,
    boards: Round,
    cells: Round,
}

struct Memory {
    region: Arc<Region>,
    plan: Plan,
    /// The bytes in a corner.
    corner: usize,
}

impl Memory {
    fn header(&self, slot: usize, rank: Rank) -> &Header {
        assert!(rank < self.plan.ranks && slot < 2);
        // SAFETY: `Outboxes::new` checked that the region holds the whole plan, in which headers
        // are aligned. Any bits are a valid `Header`, and all access to it is atomic.
        unsafe { &*self.region.base().add(self.plan.header(slot, rank)).cast() }
    }

    fn inline(&self, turn: Turn, writer: Rank) -> usize {
        self.plan.header(turn.headers.slot(), writer) + size_of::<Header>()
    }

    /// Where a posting of `len` bytes lies.
    fn posting(&self, turn: Turn, writer: Rank, len: usize) -> Range<usize> {
        assert!(writer < self.plan.ranks && len <= self.plan.board);
        let start = match len {
            ..=INLINE => self.inline(turn, writer),
            _ => self.plan.board(turn.boards, writer).start,
        };
        start..start + len
    }

    fn cell(&self, turn: Turn, writer: Rank, reader: Rank) -> Range<usize> {
        assert!(writer != reader && writer.max(reader) < self.plan.ranks);
        self.plan.cell(turn.cells, writer, reader)
    }

    /// The reader's share of the room behind the writer's header, which stands in for its cell.
    fn corner(&self, turn: Turn, writer: Rank, reader: Rank) -> Range<usize> {
        assert!(writer != reader && writer.max(reader) < self.plan.ranks);
        let start =
            self.inline(turn, writer) + (reader - usize::from(reader > writer)) * self.corner;
        start..start + self.corner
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

    fn sleep(&self, word: Word, seen: u32, max_sleep: Duration) {
        // However the sleep ends, the caller looks again.
        let max_sleep = max_sleep.try_into().unwrap_or_default();
        let _ = futex::wait(self.word(word), futex::Flags::empty(), seen, Some(&max_sleep));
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
    last: Turn,
    next: Turn,
    /// The next header's length, with its flags.
    filled: u32,
}

/// What the peers published in the round that was just completed.
#[derive(Clone, Copy)]
pub(super) struct Inboxes<'a> {
    memory: &'a Memory,
    turn: Turn,
    me: Rank,
}

/// What this rank will publish in the next round.
pub(super) struct Outbox<'a> {
    memory: &'a Memory,
    turn: Turn,
    me: Rank,
    filled: &'a mut u32,
}

impl Outboxes {
    pub(super) fn new(region: Arc<Region>, plan: Plan, rank: Rank, spin: Spin) -> Result<Self> {
        if region.len() != plan.bytes() {
            return Err(Error::Value(
                "the ranks of this host disagree on `slot_size`; set it alike on all".into(),
            ));
        }
        let lockstep = Lockstep::new(rank, plan.ranks, spin);
        let last = Turn::default();
        let next = Turn { headers: last.headers.next(), ..last };
        let memory = Memory { region, plan, corner: INLINE / (plan.ranks - 1) };
        Ok(Self { memory, lockstep, in_step: true, last, next, filled: 0 })
    }

    pub(super) fn lockstep(&self) -> &Lockstep {
        &self.lockstep
    }

    pub(super) fn plan(&self) -> Plan {
        self.memory.plan
    }

    pub(super) fn inboxes(&self) -> Inboxes<'_> {
        assert!(self.in_step);
        Inboxes { memory: &self.memory, turn: self.last, me: self.lockstep.rank }
    }

    pub(super) fn open(&mut self) -> (Inboxes<'_>, Outbox<'_>) {
        assert!(self.in_step);
        let (memory, me) = (&self.memory, self.lockstep.rank);
        let outbox = Outbox { memory, turn: self.next, me, filled: &mut self.filled };
        (Inboxes { memory, turn: self.last, me }, outbox)
    }

    pub(super) fn publish(&mut self, label: Label) {
        assert!(std::mem::take(&mut self.in_step));
        let header = self.memory.header(self.next.headers.slot(), self.lockstep.rank);
        let len = self.filled;
        header.len.store(if label.more { len | MORE } else { len }, Relaxed);
        header.hash.store(label.fingerprint.hash, Relaxed);
        header.balance.store(label.fingerprint.balance, Relaxed);
        header.factor.store(label.factor.to_bits(), Relaxed);
        self.lockstep.publish(&self.memory);
    }

    pub(super) fn wait(&mut self, watch: &mut dyn Monitor) -> Result<()> {
        self.lockstep.wait(&self.memory, watch)?;
        // Every rank sees the same flags, and so keeps the same counts.
        let flags = |rank| self.memory.header(self.next.headers.slot(), rank).len.load(Relaxed);
        let peers = (0..self.lockstep.size).filter(|&rank| rank != self.lockstep.rank);
        let used = peers.fold(self.filled, |used, peer| used | flags(peer));
        let count = |round: Round, flag| if used & flag != 0 { round.next() } else { round };
        let Turn { headers, boards, cells } = self.next;
        let next = Turn {
            headers: headers.next(),
            boards: count(boards, BOARD),
            cells: count(cells, CELLS),
        };
        (self.last, self.next, self.filled, self.in_step) = (self.next, next, 0, true);
        Ok(())
    }
}

impl Outbox<'_> {
    /// `len` bytes for all peers to read.
    pub(super) fn post(&mut self, len: usize) -> &mut [u8] {
        *self.filled = *self.filled & !LENGTH | len as u32 | if len > INLINE { BOARD } else { 0 };
        self.own(self.memory.posting(self.turn, self.me, len))
    }

    /// The cell that `peer` will read.
    pub(super) fn cell(&mut self, peer: Rank) -> &mut [u8] {
        *self.filled |= CELLS;
        self.own(self.memory.cell(self.turn, self.me, peer))
    }

    /// In place of [`Outbox::cell`], in a round with no posting, and with no piece for any peer
    /// that is longer than `longest`.
    pub(super) fn room_for(&mut self, peer: Rank, longest: usize) -> &mut [u8] {
        if longest > self.memory.corner {
            return self.cell(peer);
        }
        self.own(self.memory.corner(self.turn, self.me, peer))
    }

    fn own(&mut self, place: Range<usize>) -> &mut [u8] {
        // SAFETY: the plan keeps `place` within the region, which outlives the borrow, and gives
        // it to this rank alone for the next round. This slot was last used before the last round,
        // which all peers have published, so they have done reading it (see `lockstep`), and they
        // read it again only after `publish`, which ends the borrow.
        unsafe {
            slice::from_raw_parts_mut(self.memory.region.base().add(place.start), place.len())
        }
    }
}

impl<'a> Inboxes<'a> {
    pub(super) fn label(&self, rank: Rank) -> Label {
        let header = self.memory.header(self.turn.headers.slot(), rank);
        let (hash, balance) = (header.hash.load(Relaxed), header.balance.load(Relaxed));
        Label {
            fingerprint: Fingerprint { hash, balance },
            factor: f64::from_bits(header.factor.load(Relaxed)),
            more: header.len.load(Relaxed) & MORE != 0,
        }
    }

    /// What `peer` posted for all.
    pub(super) fn posting(&self, peer: Rank) -> &'a [u8] {
        // Written by a peer: load once, then bound. Callers check for the length that they need.
        let len = self.memory.header(self.turn.headers.slot(), peer).len.load(Relaxed) & LENGTH;
        self.published(self.memory.posting(
            self.turn,
            peer,
            (len as usize).min(self.memory.plan.board),
        ))
    }

    /// The cell, or the corner, that `peer` filled for this rank.
    pub(super) fn cell(&self, peer: Rank) -> &'a [u8] {
        let flags = self.memory.header(self.turn.headers.slot(), peer).len.load(Relaxed);
        self.published(match flags & CELLS {
            0 => self.memory.corner(self.turn, peer, self.me),
            _ => self.memory.cell(self.turn, peer, self.me),
        })
    }

    fn published(&self, place: Range<usize>) -> &'a [u8] {
        // SAFETY: the plan keeps `place` within the region, which outlives 'a. `wait` saw its
        // writer's flag with Acquire, so it is complete. Nobody writes this slot until this rank
        // publishes again, which ends the borrow.
        unsafe { slice::from_raw_parts(self.memory.region.base().add(place.start), place.len()) }
    }
}

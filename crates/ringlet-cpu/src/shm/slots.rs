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
use ringlet_kernels::prefetch;
use ringlet_sys::event::{futex_wait, futex_wake};
use ringlet_sys::host;
use ringlet_sys::memory::Region;
use ringlet_work::{Error, Monitor, Rank, Result, Spin};

use super::layout::{Round, ShmLayout};
use super::lockstep::{Lockstep, Word, Words};
use crate::remote::Owner;

/// Up to this many bytes, of a payload or of all peers' pieces, follow the header in its cache
/// line, so that a tiny call moves one line for each peer.
const INLINE: usize = 32;
/// Flags in a header's length: its rank has more to send in this call; it used its common buffer;
/// it used its cells; it wants the call begun again.
const MORE: u32 = 1 << 31;
const COMMON: u32 = 1 << 30;
const CELLS: u32 = 1 << 29;
const RESTART: u32 = 1 << 28;
const LENGTH: u32 = RESTART - 1;

#[repr(C)]
struct Header {
    flag: AtomicU32,
    /// Of what is posted in the common buffer.
    len: AtomicU32,
    hash: AtomicU64,
    balance: AtomicU64,
    factor: AtomicU64,
}

/// What a rank says with each round.
#[derive(Clone, Copy)]
pub(super) struct RoundHeader {
    pub(super) fingerprint: Fingerprint,
    pub(super) factor: f64,
    pub(super) more: bool,
    pub(super) restart: bool,
}

/// Which headers, common buffers and cells a round has.
#[derive(Clone, Copy, Default)]
struct SlotIndex {
    headers: Round,
    commons: Round,
    cells: Round,
}

struct Memory {
    region: Arc<Region>,
    layout: ShmLayout,
    /// The bytes in an inline cell.
    inline_cell: usize,
}

impl Memory {
    fn header(&self, slot: usize, rank: Rank) -> &Header {
        assert!(rank < self.layout.ranks && slot < 2);
        // SAFETY: `Slots::new` checked that the region holds the whole layout, in which headers
        // are aligned. Any bits are a valid `Header`, and all access to it is atomic.
        unsafe { &*self.region.base().add(self.layout.header(slot, rank)).cast() }
    }

    fn inline(&self, index: SlotIndex, writer: Rank) -> usize {
        self.layout.header(index.headers.slot(), writer) + size_of::<Header>()
    }

    /// Where a payload of `len` bytes lies.
    fn common_bytes(&self, index: SlotIndex, writer: Rank, len: usize) -> Range<usize> {
        assert!(writer < self.layout.ranks && len <= self.layout.common);
        let start = match len {
            ..=INLINE => self.inline(index, writer),
            _ => self.layout.common(index.commons, writer).start,
        };
        start..start + len
    }

    fn cell(&self, index: SlotIndex, writer: Rank, reader: Rank) -> Range<usize> {
        assert!(writer != reader && writer.max(reader) < self.layout.ranks);
        self.layout.cell(index.cells, writer, reader)
    }

    /// The reader's share of the room behind the writer's header, which stands in for its cell.
    fn inline_cell(&self, index: SlotIndex, writer: Rank, reader: Rank) -> Range<usize> {
        assert!(writer != reader && writer.max(reader) < self.layout.ranks);
        let start =
            self.inline(index, writer) + (reader - usize::from(reader > writer)) * self.inline_cell;
        start..start + self.inline_cell
    }

    fn word(&self, word: Word) -> &AtomicU32 {
        match word {
            Word::Flag { rank, slot } => &self.header(slot, rank).flag,
            Word::Sleepers { rank } => self.region.word(self.layout.sleepers(rank)),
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
        futex_wait(self.word(word), seen, max_sleep);
    }

    fn wake(&self, word: Word) {
        futex_wake(self.word(word));
    }
}

/// One rank's view of its host's memory.
pub(super) struct Slots {
    memory: Memory,
    lockstep: Lockstep,
    /// Whether every peer has published this rank's last round.
    in_step: bool,
    last: SlotIndex,
    next: SlotIndex,
    /// The next header's length, with its flags.
    filled: u32,
}

/// What the peers published in the round that was just completed.
#[derive(Clone, Copy)]
pub(super) struct RecvSlots<'a> {
    memory: &'a Memory,
    index: SlotIndex,
    me: Rank,
}

/// What this rank will publish in the next round.
pub(super) struct SendSlot<'a> {
    memory: &'a Memory,
    index: SlotIndex,
    me: Rank,
    filled: &'a mut u32,
}

impl Slots {
    pub(super) fn new(
        region: Arc<Region>,
        layout: ShmLayout,
        rank: Rank,
        spin: Spin,
    ) -> Result<Self> {
        if region.len() != layout.bytes() {
            return Err(Error::Value(
                "the ranks of this host disagree on `slot_size`; set it alike on all".into(),
            ));
        }
        if host::has_numa_nodes() {
            layout.home(rank).into_iter().for_each(|bytes| _ = region.prefer_local_node(bytes));
        }
        let lockstep = Lockstep::new(rank, layout.ranks, spin);
        let last = SlotIndex::default();
        let next = SlotIndex { headers: last.headers.next(), ..last };
        let memory = Memory { region, layout, inline_cell: INLINE / (layout.ranks - 1) };
        Ok(Self { memory, lockstep, in_step: true, last, next, filled: 0 })
    }

    pub(super) fn lockstep(&self) -> &Lockstep {
        &self.lockstep
    }

    pub(super) fn layout(&self) -> ShmLayout {
        self.memory.layout
    }

    pub(super) fn owner(&self, rank: Rank) -> Owner {
        Owner { region: self.memory.region.clone(), offset: self.memory.layout.owner(rank) }
    }

    pub(super) fn recv_slots(&self) -> RecvSlots<'_> {
        assert!(self.in_step);
        RecvSlots { memory: &self.memory, index: self.last, me: self.lockstep.rank }
    }

    pub(super) fn open(&mut self) -> (RecvSlots<'_>, SendSlot<'_>) {
        assert!(self.in_step);
        let (memory, me) = (&self.memory, self.lockstep.rank);
        let send_slot = SendSlot { memory, index: self.next, me, filled: &mut self.filled };
        (RecvSlots { memory, index: self.last, me }, send_slot)
    }

    pub(super) fn publish(&mut self, round_header: RoundHeader) {
        assert!(std::mem::take(&mut self.in_step));
        let header = self.memory.header(self.next.headers.slot(), self.lockstep.rank);
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(round_header.more, MORE) | flag(round_header.restart, RESTART);
        header.len.store(self.filled | flags, Relaxed);
        header.hash.store(round_header.fingerprint.hash, Relaxed);
        header.balance.store(round_header.fingerprint.balance, Relaxed);
        header.factor.store(round_header.factor.to_bits(), Relaxed);
        // The first flag that `wait` looks at then travels while this one does, not after it.
        let next =
            if self.lockstep.rank + 1 < self.lockstep.size { self.lockstep.rank + 1 } else { 0 };
        prefetch(std::ptr::from_ref(self.memory.header(self.next.headers.slot(), next)).cast());
        self.lockstep.publish(&self.memory);
    }

    /// Whether every peer has published this rank's last round by now.
    pub(super) fn have_all_published(&self) -> bool {
        (0..self.lockstep.size).all(|rank| self.lockstep.has_published(&self.memory, rank))
    }

    pub(super) fn wait(&mut self, monitor: &mut dyn Monitor) -> Result<()> {
        self.lockstep.wait(&self.memory, monitor)?;
        // Every rank sees the same flags, and so keeps the same counts.
        let flags = |rank| self.memory.header(self.next.headers.slot(), rank).len.load(Relaxed);
        let peers = (0..self.lockstep.size).filter(|&rank| rank != self.lockstep.rank);
        let used = peers.fold(self.filled, |used, peer| used | flags(peer));
        let count = |round: Round, flag| if used & flag != 0 { round.next() } else { round };
        let SlotIndex { headers, commons, cells } = self.next;
        let next = SlotIndex {
            headers: headers.next(),
            commons: count(commons, COMMON),
            cells: count(cells, CELLS),
        };
        (self.last, self.next, self.filled, self.in_step) = (self.next, next, 0, true);
        Ok(())
    }
}

impl SendSlot<'_> {
    /// `len` bytes for all peers to read.
    pub(super) fn write_common(&mut self, len: usize) -> &mut [u8] {
        *self.filled = *self.filled & !LENGTH | len as u32 | if len > INLINE { COMMON } else { 0 };
        self.own(self.memory.common_bytes(self.index, self.me, len))
    }

    /// The cell that `peer` will read.
    pub(super) fn cell(&mut self, peer: Rank) -> &mut [u8] {
        *self.filled |= CELLS;
        self.own(self.memory.cell(self.index, self.me, peer))
    }

    /// In place of [`SendSlot::cell`], in a round with no payload, and with no piece for any peer
    /// that is longer than `longest`.
    pub(super) fn cell_for(&mut self, peer: Rank, longest: usize) -> &mut [u8] {
        if longest > self.memory.inline_cell {
            return self.cell(peer);
        }
        self.own(self.memory.inline_cell(self.index, self.me, peer))
    }

    fn own(&mut self, place: Range<usize>) -> &mut [u8] {
        // SAFETY: the layout keeps `place` within the region, which outlives the borrow, and gives
        // it to this rank alone for the next round. This slot was last used before the last round,
        // which all peers have published, so they have done reading it (see `lockstep`), and they
        // read it again only after `publish`, which ends the borrow.
        unsafe {
            slice::from_raw_parts_mut(self.memory.region.base().add(place.start), place.len())
        }
    }
}

impl<'a> RecvSlots<'a> {
    pub(super) fn round_header(&self, rank: Rank) -> RoundHeader {
        let header = self.memory.header(self.index.headers.slot(), rank);
        let (hash, balance) = (header.hash.load(Relaxed), header.balance.load(Relaxed));
        let flags = header.len.load(Relaxed);
        RoundHeader {
            fingerprint: Fingerprint { hash, balance },
            factor: f64::from_bits(header.factor.load(Relaxed)),
            more: flags & MORE != 0,
            restart: flags & RESTART != 0,
        }
    }

    /// What `peer` posted for all.
    pub(super) fn common_bytes(&self, peer: Rank) -> &'a [u8] {
        // Written by a peer: load once, then bound. Callers check for the length that they need.
        let len = self.memory.header(self.index.headers.slot(), peer).len.load(Relaxed) & LENGTH;
        self.published(self.memory.common_bytes(
            self.index,
            peer,
            (len as usize).min(self.memory.layout.common),
        ))
    }

    /// The cell, or the inline cell, that `peer` filled for this rank.
    pub(super) fn cell(&self, peer: Rank) -> &'a [u8] {
        let flags = self.memory.header(self.index.headers.slot(), peer).len.load(Relaxed);
        self.published(match flags & CELLS {
            0 => self.memory.inline_cell(self.index, peer, self.me),
            _ => self.memory.cell(self.index, peer, self.me),
        })
    }

    fn published(&self, place: Range<usize>) -> &'a [u8] {
        // SAFETY: the layout keeps `place` within the region, which outlives 'a. `wait` saw its
        // writer's flag with Acquire, so it is complete. Nobody writes this slot until this rank
        // publishes again, which ends the borrow.
        unsafe { slice::from_raw_parts(self.memory.region.base().add(place.start), place.len()) }
    }
}

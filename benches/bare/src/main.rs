//! `bare BYTES` prints the seconds that an in-place sum of float32 takes between two processes that
//! check nothing, never sleep and call no Python. It is the best of these, at several slot sizes:
//!
//! - whole: each publishes a piece, and adds the other's to its own.
//! - halves: each publishes the half of a piece that the other sums, then the half that it summed.
//!
//! A rank writes the slot that it last read, which is already in its cache.
//!
//! Safe: two pairs of slots alternate, and a rank publishes step k+2 only after it has seen the
//! peer's step k+1, which the peer published after it had read step k.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;
use std::{env, hint, ptr, slice, thread};

const LARGEST_SLOT: usize = 128 << 10;
const SLOTS: [usize; 3] = [8 << 10, 32 << 10, LARGEST_SLOT];
const BATCH_SECONDS: f64 = 0.005;

/// The step shares a cache line with the first values.
#[repr(C, align(128))]
struct Slot {
    step: AtomicU64,
    values: [f32; LARGEST_SLOT + 14],
}

struct Rank {
    rank: usize,
    step: u64,
    slots: *mut Slot,
}

/// Zeroed memory that is never unmapped, on huge pages where NumPy's arrays would be.
fn map<T>(count: usize, sharing: i32) -> *mut T {
    let (bytes, access) = (count * size_of::<T>(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: a new anonymous mapping overlaps nothing, and the advice changes no contents.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), bytes, access, sharing | libc::MAP_ANON, -1, 0);
        assert_ne!(start, libc::MAP_FAILED, "cannot map {bytes} bytes");
        if bytes >= 4 << 20 {
            libc::madvise(start, bytes, libc::MADV_HUGEPAGE);
        }
        start.cast()
    }
}

impl Rank {
    /// Publishes `ours`, and returns the `count` values that the peer published in the same step.
    fn swap(&mut self, ours: &[f32], count: usize) -> &[f32] {
        assert!(ours.len().max(count) <= LARGEST_SLOT);
        self.step += 1;
        // Long messages start on a cache line of their own.
        let skip = |len: usize| if len > 14 { 14 } else { 0 };
        // SAFETY: there are four slots, and both lengths fit. The module's comment says why nobody
        // reads ours now, or writes theirs before our next step; Release and Acquire order both.
        unsafe {
            let (parity, swapped) = (self.step as usize % 2, self.step as usize / 2 % 2);
            let slot = |rank: usize| self.slots.add(2 * (rank ^ swapped) + parity);
            let values =
                |slot: *mut Slot, len| (&raw mut (*slot).values).cast::<f32>().add(skip(len));
            let (own, peer) = (slot(self.rank), slot(1 - self.rank));
            ptr::copy_nonoverlapping(ours.as_ptr(), values(own, ours.len()), ours.len());
            (*own).step.store(self.step, Ordering::Release);
            let mut spins = 0u64;
            while (*peer).step.load(Ordering::Acquire) != self.step {
                spins += 1;
                // The two may have started on one core.
                if spins > 10_000 { thread::yield_now() } else { hint::spin_loop() }
            }
            slice::from_raw_parts(values(peer, count), count)
        }
    }

    fn all_reduce(&mut self, data: &mut [f32], (in_halves, slot): (bool, usize)) {
        let add = |sums: &mut [f32], terms: &[f32]| {
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        };
        for piece in data.chunks_mut(slot << usize::from(in_halves)) {
            if in_halves {
                let (low, high) = piece.split_at_mut(piece.len() / 2);
                let (own, other) = if self.rank == 0 { (low, high) } else { (high, low) };
                add(own, self.swap(other, own.len()));
                other.copy_from_slice(self.swap(own, other.len()));
            } else {
                let theirs = self.swap(piece, piece.len());
                add(piece, theirs);
            }
        }
    }

    /// The slower rank's seconds for `calls` calls.
    fn batch(&mut self, data: &mut [f32], method: (bool, usize), calls: usize) -> f64 {
        self.swap(&[], 0);
        let start = Instant::now();
        (0..calls).for_each(|_| self.all_reduce(data, method));
        let seconds = start.elapsed().as_secs_f32();
        self.swap(&[seconds], 1)[0].max(seconds).into()
    }

    /// The median batch's seconds for a call. The data stays zero, however often it is summed.
    fn time(&mut self, data: &mut [f32], method: (bool, usize)) -> f64 {
        let (mut calls, mut samples) = (1, Vec::new());
        while samples.len() < 3 {
            match self.batch(data, method, calls) {
                seconds if seconds >= BATCH_SECONDS => samples.push(seconds / calls as f64),
                _ => (calls, samples) = (calls * 4, Vec::new()),
            }
        }
        samples.sort_by(f64::total_cmp);
        samples[1]
    }

    fn is_right(&mut self, data: &mut [f32], method: (bool, usize)) -> bool {
        let term = |index: usize| (index % 4099) as f32;
        let weight = (1 + self.rank) as f32;
        data.iter_mut().enumerate().for_each(|(index, value)| *value = weight * term(index));
        self.all_reduce(data, method);
        let is_right = data.iter().enumerate().all(|(index, sum)| *sum == 3.0 * term(index));
        self.swap(&[f32::from(is_right)], 1)[0] == 1.0 && is_right
    }
}

fn main() {
    let bytes: usize = env::args().nth(1).and_then(|text| text.parse().ok()).expect("bare BYTES");
    let count = (bytes / size_of::<f32>()).max(1);
    let slots = map(4, libc::MAP_SHARED);
    // SAFETY: there is only one thread. A child that outlived its parent would spin for ever.
    let child = unsafe {
        let child = libc::fork();
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        child
    };
    assert!(child >= 0, "cannot fork");
    let mut rank = Rank { rank: usize::from(child == 0), step: 0, slots };
    // SAFETY: the mapping has `count` zeroed values, and nothing else refers to it.
    let data = unsafe { slice::from_raw_parts_mut(map::<f32>(count, libc::MAP_PRIVATE), count) };
    data.fill(0.0);
    let methods = SLOTS.into_iter().flat_map(|slot| [(false, slot), (true, slot)]);
    let timed = methods.map(|method| (rank.time(data, method), method));
    let (seconds, method) = timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are methods");
    assert!(rank.is_right(data, method), "wrong answer");
    if child != 0 {
        println!("{seconds}");
    }
}

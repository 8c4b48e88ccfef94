//! The slot protocol under loom. A race on a slot fails in its `UnsafeCell`; sleeps never time
//! out, so a lost wake-up fails as a deadlock.
#![allow(unsafe_code)]

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU32, fence};
use loom::sync::{Arc, Condvar, Mutex};

use super::*;

#[derive(Default)]
struct SendSlot {
    flags: [AtomicU32; 2],
    sleepers: AtomicU32,
    slots: [UnsafeCell<u32>; 2],
    futex: (Mutex<()>, Condvar),
}

struct Model(Vec<SendSlot>);

impl Model {
    fn find(&self, word: Word) -> (&SendSlot, &AtomicU32) {
        match word {
            Word::Flag { rank, slot } => (&self.0[rank], &self.0[rank].flags[slot]),
            Word::Sleepers { rank } => (&self.0[rank], &self.0[rank].sleepers),
        }
    }
}

impl Words for Model {
    fn load(&self, word: Word, order: Ordering) -> u32 {
        self.find(word).1.load(order)
    }

    fn store(&self, word: Word, value: u32, order: Ordering) {
        self.find(word).1.store(value, order);
    }

    fn add(&self, word: Word, delta: i32, order: Ordering) {
        self.find(word).1.fetch_add(delta as u32, order);
    }

    fn fence(&self, order: Ordering) {
        fence(order);
    }

    fn sleep(&self, word: Word, seen: u32, _: Duration) {
        let (SendSlot { futex: (lock, queue), .. }, word) = self.find(word);
        let guard = lock.lock().unwrap();
        if word.load(Relaxed) == seen {
            drop(queue.wait(guard));
        }
    }

    fn wake(&self, word: Word) {
        let (lock, queue) = &self.find(word).0.futex;
        let _guard = lock.lock().unwrap();
        queue.notify_all();
    }
}

struct NeverEnds;

impl Monitor for NeverEnds {
    fn blocked(&mut self, _: &[Rank]) -> Result<Duration> {
        Ok(Duration::MAX)
    }

    fn resumed(&mut self) {}
}

fn run_rank(words: &Model, rank: Rank, rounds: u32) {
    let mut lockstep = Lockstep::new(rank, words.0.len(), Spin::Never);
    for round in 1..=rounds {
        // SAFETY: loom checks every access to the cell, which is the point of the model.
        words.0[rank].slots[lockstep.round.next().slot()].with_mut(|slot| unsafe { *slot = round });
        lockstep.publish(words);
        lockstep.wait(words, &mut NeverEnds).unwrap();
        for send_slot in &words.0 {
            // SAFETY: as above.
            assert_eq!(send_slot.slots[lockstep.round.slot()].with(|slot| unsafe { *slot }), round);
        }
    }
}

fn check(ranks: usize, rounds: u32, preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let words = Arc::new(Model((0..ranks).map(|_| SendSlot::default()).collect()));
        let spawn = |rank| {
            let words = words.clone();
            loom::thread::spawn(move || run_rank(&words, rank, rounds))
        };
        let peers: Vec<_> = (1..ranks).map(spawn).collect();
        run_rank(&words, 0, rounds);
        peers.into_iter().for_each(|peer| peer.join().unwrap());
    });
}

#[test]
fn two_ranks_reuse_a_slot_without_a_race_or_a_lost_wake_up() {
    check(2, 3, 2);
}

#[test]
fn three_ranks_wake_every_sleeper() {
    check(3, 1, 2);
}

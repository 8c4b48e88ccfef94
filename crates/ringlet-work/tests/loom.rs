//! Every interleaving of a Work's engine, an abort and a waiter. Run with `--cfg loom`.
#![cfg(loom)]

use std::time::Duration;

use loom::sync::Arc;
use loom::sync::atomic::{AtomicUsize, Ordering};
use loom::thread;
use ringlet_work::{Error, State, Work};

fn aborted() -> Error {
    Error::Aborted { group: "0".into(), rank: Default::default(), why: "a test".into() }
}

#[test]
fn one_final_state_is_entered_and_every_callback_runs_once() {
    loom::model(|| {
        let work = Arc::new(Work::default());
        let calls = Arc::new(AtomicUsize::new(0));
        let (for_engine, for_abort, counter) = (work.clone(), work.clone(), calls.clone());
        let engine = thread::spawn(move || for_engine.start() && for_engine.finish(Ok(())));
        let abort = thread::spawn(move || for_abort.finish(Err(aborted())));
        work.on_finish(move || {
            counter.fetch_add(1, Ordering::Relaxed);
        });

        let (succeeded, was_aborted) = (engine.join().unwrap(), abort.join().unwrap());
        assert_ne!(succeeded, was_aborted);
        let expected = if succeeded { State::Succeeded } else { State::Aborted(aborted()) };
        assert_eq!(work.state(), expected);
        assert_eq!(calls.load(Ordering::Relaxed), 1);
    });
}

/// loom's timed waits never time out, so a lost wake-up shows as a deadlock.
#[test]
fn no_waiter_misses_the_end() {
    loom::model(|| {
        let work = Arc::new(Work::default());
        let waiters = [work.clone(), work.clone()]
            .map(|work| thread::spawn(move || work.wait_for(Duration::from_secs(1))));
        work.finish(Ok(()));
        for waiter in waiters {
            assert_eq!(waiter.join().unwrap(), Some(Ok(())));
        }
    });
}

#[test]
fn only_one_thread_gets_to_run_it() {
    loom::model(|| {
        let work = Arc::new(Work::default());
        let rival = work.clone();
        let rival = thread::spawn(move || rival.start());
        assert_ne!(work.start(), rival.join().unwrap());
    });
}

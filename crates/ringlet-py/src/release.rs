//! Frees the arrays of a large call that nobody waits for.
//!
//! An engine lets go of its arrays without the GIL, and PyO3 puts that off until a thread next
//! enters this module. So when a Work is dropped early, a thread does that once the call has ended.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use pyo3::prelude::*;
use ringlet_sys::fork;
use ringlet_work::{Backoff, Deadline, TICK, UNINTERRUPTED, Waiter};

/// The bytes from which a call is worth that.
pub(crate) const LARGE: usize = 64 << 10;

/// A thread, which runs for as long as it has calls to see to.
struct Releaser {
    generation: u64,
    ended: Sender<()>,
    calls: usize,
}

/// Locked only under the GIL, so never across a fork.
fn releaser(_: Python<'_>) -> MutexGuard<'static, Option<Releaser>> {
    static RELEASER: Mutex<Option<Releaser>> = Mutex::new(None);
    let mut releaser = RELEASER.lock();
    // A parent's channel may be locked by a thread that this process does not have.
    std::mem::forget(releaser.take_if(|it| it.generation != fork::generation()));
    releaser
}

/// With no thread, the arrays are held until the next call.
fn start() -> Option<Releaser> {
    let (ended, receiver) = mpsc::channel();
    thread::Builder::new().name("ringlet-release".into()).spawn(move || run(&receiver)).ok()?;
    Some(Releaser { generation: fork::generation(), ended, calls: 0 })
}

fn run(ended: &Receiver<()>) {
    while ended.recv().is_ok() {
        // Takes the GIL once a tick at most, however many calls end.
        thread::sleep(TICK);
        let count = 1 + ended.try_iter().count();
        Python::try_attach(|py| {
            releaser(py).take_if(|it| {
                it.calls -= count;
                it.calls == 0
            })
        });
    }
}

pub(crate) fn when_ended(work: &ringlet_comm::Work) {
    // Asking for its error could make this thread, which has the GIL, abort a GPU's calls.
    let has_succeeded = work.has_succeeded();
    // Attaching frees what has been let go of so far.
    let ended = Python::try_attach(|py| {
        let mut releaser = (!has_succeeded).then(|| releaser(py))?;
        *releaser = releaser.take().or_else(start);
        let Releaser { ended, calls, .. } = releaser.as_mut()?;
        *calls += 1;
        Some(ended.clone())
    });
    if let Some(ended) = ended.flatten() {
        work.on_finish(move || _ = ended.send(()));
    }
}

/// For the exit, once every call has ended: a thread that is freeing a tensor while the
/// interpreter ends would abort the process.
#[pyfunction]
pub(crate) fn finish_releasing(py: Python<'_>) {
    let is_over = || Python::attach(|py| releaser(py).is_none()).then_some(Ok(()));
    let limit = Deadline::after(Duration::from_secs(5));
    py.detach(|| Waiter::new(UNINTERRUPTED).poll(limit, Backoff::PROMPT, is_over));
}

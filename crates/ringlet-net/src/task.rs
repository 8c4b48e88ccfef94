//! Runs an algorithm a step at a time, and the parts of one algorithm side by side.
//!
//! There is no reactor. A part that cannot move bytes is pending, and its driver knows from its
//! [`crate::Transport`] what it tried. The waker has one meaning: step again without waiting.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use ringlet_call::Exit;
use smallvec::SmallVec;

/// One host's side of a collective, under way.
pub struct Task<'a> {
    future: Pin<Box<dyn Future<Output = Result<(), Exit>> + 'a>>,
    woken: Arc<Woken>,
    waker: Waker,
}

/// How far a step got.
pub enum Step {
    /// The task is over, and must not be stepped again.
    Done(Result<(), Exit>),
    /// It paused after a bounded amount of work, and has more to do at once.
    Again,
    /// It needs one of the sends or receives that moved nothing during this step.
    Stuck,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl<'a> Task<'a> {
    pub(crate) fn new(future: impl Future<Output = Result<(), Exit>> + 'a) -> Self {
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        Self { future: Box::pin(future), waker: woken.clone().into(), woken }
    }

    /// Does what can be done without waiting.
    pub fn step(&mut self) -> Step {
        self.woken.0.store(false, Ordering::Relaxed);
        match self.future.as_mut().poll(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(result) => Step::Done(result),
            Poll::Pending if self.woken.0.load(Ordering::Relaxed) => Step::Again,
            Poll::Pending => Step::Stuck,
        }
    }
}

/// Gives the other parts a turn, and the driver a chance to end the call.
pub(crate) async fn pause() {
    let mut paused = false;
    poll_fn(|context| {
        if std::mem::replace(&mut paused, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Runs two parts side by side, until both are done.
pub(crate) async fn both(first: impl Future<Output = ()>, second: impl Future<Output = ()>) {
    let parts: [Pin<&mut dyn Future<Output = ()>>; 2] = [pin!(first), pin!(second)];
    side_by_side(parts.into_iter().collect()).await;
}

/// Runs any number of parts side by side, until all are done.
pub(crate) async fn all(parts: impl Iterator<Item: Future<Output = ()>>) {
    side_by_side(parts.map(Box::pin).collect()).await;
}

/// Runs `part` until it is done, or leaves it unfinished once `give_up` holds.
pub(crate) async fn until(give_up: impl Fn() -> bool, part: impl Future<Output = ()>) {
    let mut part = pin!(part);
    let mut is_over =
        |context: &mut Context<'_>| part.as_mut().poll(context).is_ready() || give_up();
    poll_fn(|context| if is_over(context) { Poll::Ready(()) } else { Poll::Pending }).await;
}

async fn side_by_side<F: Future<Output = ()> + Unpin>(mut parts: SmallVec<[F; 4]>) {
    poll_fn(|context| {
        parts.retain(|part| Pin::new(part).poll(context).is_pending());
        if parts.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// How many items one part has finished, for another to wait on.
#[derive(Default)]
pub(crate) struct Counter(Cell<usize>);

impl Counter {
    pub(crate) async fn add_one(&self) {
        self.0.set(self.0.get() + 1);
        pause().await;
    }

    pub(crate) async fn reach(&self, count: usize) {
        poll_fn(|_| if self.0.get() >= count { Poll::Ready(()) } else { Poll::Pending }).await;
    }
}

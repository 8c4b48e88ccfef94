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

use ringlet_work::Result;
use smallvec::SmallVec;

/// One host's side of a collective, under way.
pub struct Task<'a, T> {
    future: Pin<Box<dyn Future<Output = Result<T>> + 'a>>,
    woken: Arc<Woken>,
    waker: Waker,
}

/// How far a step got.
pub enum Step<T> {
    /// The task is over, and must not be stepped again.
    Done(T),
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

impl<'a, T> Task<'a, T> {
    pub(crate) fn new(future: impl Future<Output = Result<T>> + 'a) -> Self {
        let woken = Arc::new(Woken(AtomicBool::new(false)));
        Self { future: Box::pin(future), waker: woken.clone().into(), woken }
    }

    /// Does what can be done without waiting.
    pub fn step(&mut self) -> Result<Step<T>> {
        self.woken.0.store(false, Ordering::Relaxed);
        match self.future.as_mut().poll(&mut Context::from_waker(&self.waker)) {
            Poll::Ready(result) => result.map(Step::Done),
            Poll::Pending if self.woken.0.load(Ordering::Relaxed) => Ok(Step::Again),
            Poll::Pending => Ok(Step::Stuck),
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

/// Runs two parts side by side, until both are done or one fails.
pub(crate) async fn both(
    first: impl Future<Output = Result<()>>,
    second: impl Future<Output = Result<()>>,
) -> Result<()> {
    let parts: [Pin<&mut dyn Future<Output = _>>; 2] = [pin!(first), pin!(second)];
    side_by_side(parts.into_iter().collect()).await
}

/// Runs any number of parts side by side, until all are done or one fails.
pub(crate) async fn all(parts: impl Iterator<Item: Future<Output = Result<()>>>) -> Result<()> {
    side_by_side(parts.map(Box::pin).collect()).await
}

async fn side_by_side<F>(mut parts: SmallVec<[F; 4]>) -> Result<()>
where
    F: Future<Output = Result<()>> + Unpin,
{
    poll_fn(|context| {
        let mut index = 0;
        while let Some(part) = parts.get_mut(index) {
            match Pin::new(part).poll(context)? {
                Poll::Ready(()) => drop(parts.remove(index)),
                Poll::Pending => index += 1,
            }
        }
        if parts.is_empty() { Poll::Ready(Ok(())) } else { Poll::Pending }
    })
    .await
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

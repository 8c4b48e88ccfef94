//! The one handle on calls that go on after they were made.

use std::sync::{Arc, OnceLock};

use ringlet_cpu::{Matched, WaitOptions};
use ringlet_nccl::{Staged, Stream};
use ringlet_work::{Error, Rank, Result, Stamp};
use smallvec::SmallVec;

/// What one engine was asked to do at once.
pub(crate) enum Part {
    Cpu(ringlet_cpu::Pending),
    Cuda {
        pending: ringlet_nccl::Pending,
        blocks_host: bool,
        source: Option<Rank>,
    },
    /// A call on CUDA memory that the CPU engine runs.
    Staged {
        pending: ringlet_cpu::Pending,
        copies: Arc<Staged>,
    },
}

pub(crate) type Parts = SmallVec<[Arc<Part>; 1]>;

impl Part {
    fn work(&self) -> &ringlet_work::Work {
        match self {
            Self::Cpu(pending) | Self::Staged { pending, .. } => pending.work(),
            Self::Cuda { pending, .. } => pending.work(),
        }
    }

    fn on_host(&self) -> Option<&ringlet_cpu::Pending> {
        match self {
            Self::Cpu(pending) | Self::Staged { pending, .. } => Some(pending),
            Self::Cuda { .. } => None,
        }
    }

    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        self.work().outcome()
    }

    /// See [`ringlet_work::Work::history`].
    pub(crate) fn history(&self) -> (Option<Stamp>, Option<(Stamp, bool)>) {
        self.work().history()
    }

    /// The number of its first collective.
    pub(crate) fn seq(&self) -> Option<u64> {
        match self {
            Self::Cpu(pending) | Self::Staged { pending, .. } => pending.seq(),
            Self::Cuda { pending, .. } => pending.seq(),
        }
    }

    /// The message that a receive or a probe on the CPU has matched.
    pub(crate) fn matched(&self) -> Option<Matched> {
        if let Self::Cpu(pending) = self { pending.matched() } else { None }
    }

    /// The rank whose message a receive has matched.
    pub(crate) fn source(&self) -> Option<Rank> {
        match self {
            Self::Cpu(pending) | Self::Staged { pending, .. } => Some(pending.matched()?.source),
            Self::Cuda { source, .. } => *source,
        }
    }
}

/// Ends when all its calls have; with none, it has ended. Dropping it does not stop them.
#[derive(Default)]
pub struct Work {
    parts: Parts,
    /// In place of `parts`, for a call in a batch on the GPU: set when the batch ends.
    deferred: Option<Arc<OnceLock<Parts>>>,
}

impl FromIterator<Arc<Part>> for Work {
    fn from_iter<I: IntoIterator<Item = Arc<Part>>>(parts: I) -> Self {
        Self { parts: parts.into_iter().collect(), deferred: None }
    }
}

impl Work {
    pub(crate) fn deferred(launched: Arc<OnceLock<Parts>>) -> Self {
        Self { parts: SmallVec::new(), deferred: Some(launched) }
    }

    fn parts(&self) -> impl DoubleEndedIterator<Item = &Part> {
        let launched = self.deferred.as_deref().and_then(OnceLock::get);
        self.parts.iter().chain(launched.into_iter().flatten()).map(Arc::as_ref)
    }

    /// Whether its batch is still open, so that there is nothing to wait for yet.
    pub fn is_deferred(&self) -> bool {
        self.deferred.as_ref().is_some_and(|launched| launched.get().is_none())
    }

    /// The GPU whose streams must wait for it, if any must.
    pub fn gpu(&self) -> Option<i32> {
        match self.parts().next()? {
            Part::Cuda { pending, blocks_host: false, .. } => Some(pending.device()),
            Part::Staged { copies, .. } => Some(copies.device()),
            _ => None,
        }
    }

    /// If the host need not wait for it, see [`ringlet_nccl::Pending::stream_to_await`].
    pub fn stream_to_await(&self) -> Option<Stream> {
        match self.parts().next()? {
            Part::Cuda { pending, blocks_host: false, .. } => Some(pending.stream_to_await()),
            _ => None,
        }
    }

    /// Waits for the end, and gives the error if it failed. For a call on a GPU it is `streams`
    /// that wait, and the host only if there is a timeout. An expired one ends only this wait.
    pub fn wait(&self, options: WaitOptions<'_>, streams: &[Stream]) -> Result<()> {
        self.parts().try_for_each(|part| match part {
            Part::Cpu(pending) => pending.wait(options),
            Part::Cuda { pending, blocks_host, .. } => {
                if *blocks_host || options.timeout.is_some() {
                    pending.wait(options.timeout, options.interrupt)?;
                }
                streams.iter().try_for_each(|&stream| pending.order_before(stream))
            }
            Part::Staged { pending, copies } => {
                pending.wait(options)?;
                copies.finish(Ok(()))?;
                streams.iter().try_for_each(|&stream| copies.order_before(stream))
            }
        })
    }

    /// Whether it has ended, well or not. On a GPU, the ranks may yet turn out to disagree.
    pub fn is_done(&self) -> bool {
        self.parts().all(|part| match part {
            Part::Cpu(pending) => pending.poll().is_some(),
            Part::Cuda { pending, .. } => pending.is_done(),
            Part::Staged { pending, copies } => {
                pending.poll().is_some_and(|outcome| outcome.is_err() || copies.is_done())
            }
        })
    }

    /// Whether it is known to have succeeded.
    pub fn has_succeeded(&self) -> bool {
        self.parts().all(|part| part.outcome() == Some(Ok(())))
    }

    /// What it failed with, if it has.
    pub fn error(&self) -> Option<Error> {
        self.parts().find_map(|part| match part {
            Part::Cpu(pending) => pending.poll()?.err(),
            Part::Cuda { pending, .. } => pending.error(),
            Part::Staged { pending, copies } => copies.finish(pending.poll()?).err(),
        })
    }

    /// Runs `callback` on the thread that ends the last of its calls. It must only hand the news on.
    pub fn on_finish(&self, callback: impl FnOnce() + Send + Sync + 'static) {
        let callback = Arc::new(OnDrop(Some(callback)));
        for part in self.parts() {
            let callback = callback.clone();
            part.work().on_finish(move || drop(callback));
            part.on_host().map(ringlet_cpu::Pending::poll);
        }
    }

    /// The rank whose message a receive has matched.
    pub fn source(&self) -> Option<Rank> {
        self.parts().next()?.source()
    }

    /// The message that a receive or a probe on the CPU has matched.
    pub fn matched(&self) -> Option<Matched> {
        self.parts().next()?.matched()
    }

    /// See [`ringlet_cpu::Pending::take_collected`].
    pub fn take_collected(&self) -> Option<Vec<Vec<u8>>> {
        match self.parts().next() {
            Some(Part::Cpu(pending)) => pending.take_collected(),
            _ => None,
        }
    }

    /// Breaks the group as an interrupted wait would, if a call on the CPU has not ended.
    pub fn interrupt(&self) {
        self.parts().filter_map(Part::on_host).for_each(ringlet_cpu::Pending::interrupt);
    }
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(callback) = self.0.take() {
            callback();
        }
    }
}

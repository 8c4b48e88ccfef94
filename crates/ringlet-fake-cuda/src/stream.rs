//! Contexts, streams, events and graph capture.
//!
//! No stream waits for another unless an event says so, the default stream included.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringlet_nccl::raw::{self, CUresult, CUstream};

use crate::Handles;
use crate::control::violation;

pub(crate) const INVALID_CONTEXT: CUresult = 201;
pub(crate) const INVALID_HANDLE: CUresult = 400;
const CAPTURE_UNSUPPORTED: CUresult = 900;
const CAPTURE_UNJOINED: CUresult = 904;
const CAPTURE_ISOLATION: CUresult = 905;
const CAPTURED_EVENT: CUresult = 907;

/// How long an idle stream leaves new work lying.
const LATENESS: Duration = Duration::from_micros(300);

pub(crate) static STREAMS: Handles<Arc<Stream>> = Handles::new();
static DEFAULT: LazyLock<Arc<Stream>> = LazyLock::new(Arc::default);
/// The streams of the capture under way, its origin first. There is one capture at a time.
static CAPTURE: Mutex<Vec<Arc<Stream>>> = Mutex::new(Vec::new());
/// The work captured so far, in an order that respects its dependencies.
static GRAPH: Mutex<Vec<Task>> = Mutex::new(Vec::new());

thread_local! {
    /// The devices of the contexts that this thread has pushed.
    pub(crate) static CONTEXTS: RefCell<Vec<i32>> = const { RefCell::new(Vec::new()) };
    pub(crate) static CAPTURE_MODE: Cell<raw::CUstreamCaptureMode> = const { Cell::new(0) };
    static PER_THREAD: Arc<Stream> = Arc::default();
}

/// The device of this thread's context.
pub(crate) fn current_device() -> Result<i32, CUresult> {
    let device = CONTEXTS.with_borrow(|contexts| contexts.last().copied());
    device.ok_or_else(|| violation(INVALID_CONTEXT, "a call was made with no context current"))
}

pub(crate) fn find(handle: CUstream) -> Result<Arc<Stream>, CUresult> {
    current_device()?;
    match handle.addr() {
        0 | raw::CU_STREAM_LEGACY => Ok(DEFAULT.clone()),
        raw::CU_STREAM_PER_THREAD => Ok(PER_THREAD.with(Arc::clone)),
        _ => STREAMS.get(handle).ok_or_else(|| violation(INVALID_HANDLE, "a stream is not live")),
    }
}

/// Fails as calls that may wait for the GPU do while any thread captures in global mode.
pub(crate) fn forbid_during_capture(function: &str) -> Result<(), CUresult> {
    if CAPTURE_MODE.get() == raw::CU_STREAM_CAPTURE_MODE_RELAXED || CAPTURE.lock().is_empty() {
        return Ok(());
    }
    Err(violation(CAPTURE_UNSUPPORTED, format!("{function} broke a graph capture")))
}

/// Something that happens once.
#[derive(Default)]
pub(crate) struct Signal {
    fired: Mutex<bool>,
    changed: Condvar,
}

impl Signal {
    pub(crate) fn fire(&self) {
        *self.fired.lock() = true;
        self.changed.notify_all();
    }

    pub(crate) fn wait(&self) {
        self.changed.wait_while(&mut self.fired.lock(), |fired| !*fired);
    }
}

/// Work for a stream. A graph runs it many times.
pub(crate) type Task = Arc<dyn Fn() + Send + Sync>;

/// A point in a stream, as an event records it.
#[derive(Clone)]
pub(crate) enum Mark {
    Live(Arc<Signal>),
    /// In a capture: which of the graph's tasks come before it.
    Captured(Vec<usize>),
}

impl Mark {
    pub(crate) fn has_passed(&self) -> Result<bool, CUresult> {
        match self {
            Self::Live(signal) => Ok(*signal.fired.lock()),
            Self::Captured(_) => Err(violation(CAPTURED_EVENT, "a captured event was queried")),
        }
    }
}

#[derive(Default)]
pub(crate) struct Stream {
    /// The front task is the one that runs. A thread serves the queue while it is not empty.
    queue: Mutex<VecDeque<Task>>,
    /// In a capture: which of the graph's tasks its next one comes after.
    behind: Mutex<Option<Vec<usize>>>,
}

impl Stream {
    pub(crate) fn is_capturing(&self) -> bool {
        self.behind.lock().is_some()
    }

    pub(crate) fn enqueue(self: &Arc<Self>, task: impl Fn() + Send + Sync + 'static) {
        if let Some(behind) = &mut *self.behind.lock() {
            let mut graph = GRAPH.lock();
            behind.push(graph.len());
            return graph.push(Arc::new(task));
        }
        let mut queue = self.queue.lock();
        queue.push_back(Arc::new(task));
        if queue.len() == 1 {
            let stream = self.clone();
            thread::spawn(move || stream.serve());
        }
    }

    fn serve(&self) {
        thread::sleep(LATENESS);
        let mut next = self.queue.lock().front().cloned();
        while let Some(task) = next {
            task();
            let mut queue = self.queue.lock();
            queue.pop_front();
            next = queue.front().cloned();
        }
    }

    pub(crate) fn mark(self: &Arc<Self>) -> Mark {
        if let Some(behind) = self.behind.lock().clone() {
            return Mark::Captured(behind);
        }
        let signal = Arc::new(Signal::default());
        let fired = signal.clone();
        self.enqueue(move || fired.fire());
        Mark::Live(signal)
    }

    pub(crate) fn wait_for(self: &Arc<Self>, mark: Mark) -> Result<(), CUresult> {
        match mark {
            Mark::Live(_) if self.is_capturing() => {
                Err(violation(CAPTURE_ISOLATION, "a capture waited for work outside it"))
            }
            Mark::Live(signal) => {
                self.enqueue(move || signal.wait());
                Ok(())
            }
            Mark::Captured(tasks) => {
                let mut capture = CAPTURE.lock();
                if capture.is_empty() {
                    return Err(violation(CAPTURED_EVENT, "an event outlived its capture"));
                }
                capture.push(self.clone());
                self.behind.lock().get_or_insert_default().extend(tasks);
                Ok(())
            }
        }
    }

    pub(crate) fn synchronize(self: &Arc<Self>) {
        if let Mark::Live(signal) = self.mark() {
            signal.wait();
        }
    }

    pub(crate) fn begin_capture(self: &Arc<Self>) {
        *self.behind.lock() = Some(Vec::new());
        CAPTURE.lock().push(self.clone());
    }

    pub(crate) fn end_capture(&self) -> Result<Vec<Task>, CUresult> {
        let joined = self.behind.lock().take().unwrap_or_default();
        CAPTURE.lock().drain(..).for_each(|stream| *stream.behind.lock() = None);
        let graph = std::mem::take(&mut *GRAPH.lock());
        if (0..graph.len()).all(|task| joined.contains(&task)) {
            return Ok(graph);
        }
        Err(violation(CAPTURE_UNJOINED, "a capture ended with work on another stream unjoined"))
    }
}

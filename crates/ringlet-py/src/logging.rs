//! Passes the engines' log lines to Python's `logging`.
//!
//! An engine's thread never takes the GIL, so lines are queued, and go out on the next Python
//! thread that waits for an engine.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use pyo3::prelude::*;

const MOST_LINES: usize = 1000;

struct Queue {
    lines: Mutex<Vec<(Level, String)>>,
    has_lines: AtomicBool,
}

static QUEUE: Queue = Queue { lines: Mutex::new(Vec::new()), has_lines: AtomicBool::new(false) };

impl Log for Queue {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        ["ringlet", env!("CARGO_CRATE_NAME")].iter().any(|ours| metadata.target().starts_with(ours))
    }

    fn log(&self, record: &Record<'_>) {
        let line =
            self.enabled(record.metadata()).then(|| (record.level(), record.args().to_string()));
        let mut lines = self.lines.lock();
        if lines.len() < MOST_LINES {
            lines.extend(line);
            self.has_lines.store(true, Relaxed);
        }
    }

    fn flush(&self) {}
}

pub(crate) fn install() {
    if log::set_logger(&QUEUE).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

#[inline]
pub(crate) fn flush(py: Python<'_>) {
    if !QUEUE.has_lines.load(Relaxed) {
        return;
    }
    // Never wait: in a forked child the lock may be held for ever.
    let Some(mut queued) = QUEUE.lines.try_lock() else { return };
    QUEUE.has_lines.store(false, Relaxed);
    let lines = std::mem::take(&mut *queued);
    drop(queued);
    for (level, line) in lines {
        let method = match level {
            Level::Error => "error",
            Level::Warn => "warning",
            Level::Info => "info",
            Level::Debug | Level::Trace => "debug",
        };
        let logger = py
            .import("logging")
            .and_then(|logging| logging.call_method1("getLogger", ("ringlet",)));
        if let Err(error) = logger.and_then(|logger| logger.call_method1(method, (line,))) {
            error.write_unraisable(py, None);
        }
    }
}

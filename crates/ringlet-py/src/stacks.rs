//! Reads a rank's Python stack for the control plane. It runs no Python code and imports nothing,
//! so it cannot wait for a lock that the stuck thread holds.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;
use ringlet_cpu::Frame;

const MOST_FRAMES: usize = 64;
const LIBRARIES: [&str; 5] =
    ["/site-packages/", "/dist-packages/", "/lib/python3", "/ringlet/_", "<frozen "];

static MODULES: PyOnceLock<[Py<PyModule>; 2]> = PyOnceLock::new();

pub(crate) fn install(py: Python<'_>) -> PyResult<()> {
    MODULES.get_or_try_init(py, || {
        PyResult::Ok([py.import("sys")?.unbind(), py.import("gc")?.unbind()])
    })?;
    ringlet_cpu::read_stacks_with(|thread| {
        Python::try_attach(|py| stack_of(py, thread).ok()).flatten().unwrap_or_default()
    });
    Ok(())
}

pub(crate) fn thread_id(py: Python<'_>) -> PyResult<u64> {
    py.import("_thread")?.call_method0("get_ident")?.extract()
}

/// A collection would run finalizers, and inside `_current_frames` that deadlocks Python 3.11.
fn stack_of(py: Python<'_>, thread: u64) -> PyResult<Vec<Frame>> {
    let Some([sys, gc]) = MODULES.get(py) else { return Ok(Vec::new()) };
    let was_collecting = gc.bind(py).call_method0("isenabled")?.is_truthy()?;
    gc.call_method0(py, "disable")?;
    let frames = frames_of(sys.bind(py), thread);
    if was_collecting {
        gc.call_method0(py, "enable")?;
    }
    frames
}

/// Innermost first. If `thread` has ended, the oldest that has not stands for it.
fn frames_of(sys: &Bound<'_, PyModule>, thread: u64) -> PyResult<Vec<Frame>> {
    let all = sys.call_method0("_current_frames")?;
    let all = all.cast::<PyDict>()?;
    let mut next = all.get_item(thread)?.or_else(|| all.values().iter().next_back());
    let mut frames = Vec::new();
    while let Some(frame) = next.filter(|it| !it.is_none() && frames.len() < MOST_FRAMES) {
        let code = frame.getattr("f_code")?;
        let text = |name| PyResult::Ok(code.getattr(name)?.str()?.to_string_lossy().into_owned());
        let (file, function) = (text("co_filename")?, text("co_name")?);
        let line = frame.getattr("f_lineno")?.extract().unwrap_or(0);
        let is_library = LIBRARIES.iter().any(|part| file.contains(part));
        frames.push(Frame { file, line, function, is_library });
        next = Some(frame.getattr("f_back")?);
    }
    Ok(frames)
}

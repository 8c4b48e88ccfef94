//! What a test can do to the library, and learn from it, beyond the real interface.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use ringlet_nccl::raw::{CUDA_SUCCESS, CUresult, CUstream};

use crate::stream::{self, Signal};
use crate::{Handles, comm, memory};

static VIOLATIONS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static INJECTED: Mutex<BTreeMap<String, c_int>> = Mutex::new(BTreeMap::new());
static CALLS: Mutex<BTreeMap<&str, usize>> = Mutex::new(BTreeMap::new());
static GATES: Handles<Arc<Signal>> = Handles::new();

/// Notes a breach of the real library's rules, and returns `status`.
pub(crate) fn violation(status: c_int, what: impl Into<String>) -> c_int {
    VIOLATIONS.lock().push(what.into());
    status
}

/// The body of the exported `function`, which counts its calls and obeys [`fakeInject`].
pub(crate) fn exported(function: &'static str, body: impl FnOnce() -> Result<(), c_int>) -> c_int {
    *CALLS.lock().entry(function).or_default() += 1;
    let injected = INJECTED.lock().remove(function);
    injected.unwrap_or_else(|| body().err().unwrap_or(CUDA_SUCCESS))
}

/// Has [`fakeCount`] give `value` for `name`.
pub(crate) fn note(name: &'static str, value: c_int) {
    CALLS.lock().insert(name, value as usize);
}

/// A setting that a test may have changed with [`fakeInject`].
pub(crate) fn setting(name: &str) -> Option<c_int> {
    INJECTED.lock().get(name).copied()
}

/// Makes the next call of `function` return `status`. The names
/// `version`, `capability` and `async_error` set what the library reports as these. While
/// `launch_stalls` is 1 a launch stays at work on the host. With `init_stalls` no communicator
/// gets made, and with `split_stalls` a split never begins. Processes that set one `board` have
/// the same GPUs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fakeInject(function: *const c_char, status: c_int) {
    // SAFETY: the caller passes a C string.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy().into_owned();
    INJECTED.lock().insert(function, status);
}

/// How often a function was called; how many `allocations`, `streams` or `communicators` live;
/// whether any of NCCL's `launches` has begun; the `priority` of the last new stream, negated; or
/// the `maxCTAs` of the last communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fakeCount(what: *const c_char) -> usize {
    // SAFETY: the caller passes a C string.
    match &*unsafe { CStr::from_ptr(what) }.to_string_lossy() {
        "allocations" => memory::live(),
        "streams" => stream::STREAMS.all().len(),
        "communicators" => comm::COMMS.all().len(),
        function => CALLS.lock().get(function).copied().unwrap_or(0),
    }
}

/// Takes the violations so far, one a line. The string is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn fakeTakeViolations() -> *const c_char {
    let lines = std::mem::take(&mut *VIOLATIONS.lock()).join("\n");
    CString::new(lines).unwrap_or_default().into_raw()
}

/// Holds `stream` up at this point until [`fakeOpenGate`], as a long kernel would.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fakeCloseGate(gate: *mut *mut c_void, stream: CUstream) -> CUresult {
    exported("fakeCloseGate", || {
        let signal = Arc::new(Signal::default());
        // SAFETY: the caller passes a handle to write.
        unsafe { gate.write(GATES.add(signal.clone())) };
        stream::find(stream)?.enqueue(move || signal.wait());
        Ok(())
    })
}

/// Lets the stream behind `gate` go on.
#[unsafe(no_mangle)]
pub extern "C" fn fakeOpenGate(gate: *mut c_void) {
    GATES.remove(gate).inspect(|signal| signal.fire());
}

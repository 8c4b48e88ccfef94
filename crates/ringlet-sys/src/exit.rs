//! The end of the process.
#![allow(unsafe_code)]

/// Runs `hook` when the process exits, which is after its interpreter has ended.
pub fn at_exit(hook: extern "C" fn()) {
    // SAFETY: Python never unloads a module, so the function stays.
    unsafe { libc::atexit(hook) };
}

/// Ends the process with no hook or destructor, any of which could wait for a GPU.
pub fn now(status: i32) -> ! {
    // SAFETY: it takes no pointer, and does not return.
    unsafe { libc::_exit(status) }
}

//! Notices Ctrl-C while the main thread is stuck in native code, where Python cannot act on it.
//!
//! Our handler only counts, and then calls Python's. Python replaces it whenever a program sets
//! one of its own, so it is put back each time it is asked.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::{mem, ptr};

static COUNT: AtomicU64 = AtomicU64::new(0);
/// The handler that was found first, and the only one that is ever wrapped.
static PYTHONS: AtomicUsize = AtomicUsize::new(0);
/// Keeps a library that chains to us, as we do to it, from recursing.
static HANDLING: AtomicBool = AtomicBool::new(false);

extern "C" fn count(signal: c_int) {
    COUNT.fetch_add(1, SeqCst);
    if !HANDLING.swap(true, SeqCst) {
        // SAFETY: this handler is installed only after `PYTHONS` holds the address of one that
        // was installed without SA_SIGINFO, and so has this type.
        unsafe { mem::transmute::<usize, extern "C" fn(c_int)>(PYTHONS.load(SeqCst))(signal) };
        HANDLING.store(false, SeqCst);
    }
}

/// How many SIGINTs have been noticed. Call it only while Python has a handler for them; the GIL
/// then keeps that from changing meanwhile.
pub fn count_interrupts() -> u64 {
    // SAFETY: zeroes are a valid `sigaction`, and each call gets valid pointers or null. `count`
    // touches only atomics before it calls the handler that was there.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        let is_plain = libc::sigaction(libc::SIGINT, ptr::null(), &mut action) == 0
            && action.sa_flags & libc::SA_SIGINFO == 0
            && ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
        if is_plain {
            let _ = PYTHONS.compare_exchange(0, action.sa_sigaction, SeqCst, SeqCst);
            if PYTHONS.load(SeqCst) == action.sa_sigaction {
                action.sa_sigaction = count as extern "C" fn(c_int) as usize;
                libc::sigaction(libc::SIGINT, &action, ptr::null_mut());
            }
        }
    }
    COUNT.load(SeqCst)
}

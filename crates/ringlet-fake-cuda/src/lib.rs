//! For tests only: a library with the C interface of the CUDA driver and of NCCL, and no GPU.
//!
//! It is built to catch what a real GPU would let pass most of the time:
//! - Device addresses cannot be dereferenced on the host, and every access is bounds-checked.
//! - Streams are threads that run late, and a test can hold one up for as long as it likes.
//! - Collectives move real data between processes. Ranks that disagree hang, as with NCCL.
//! - What the real libraries forbid is refused, and noted as a *violation* for tests to check.
//!   Beside each check is the page of NCCL's guide, or the file of its source, that has the rule.
//! - A test can make any function fail ([`control`]).
#![allow(non_snake_case, clippy::missing_safety_doc, reason = "the names and contracts are C's")]

mod comm;
mod control;
mod driver;
mod link;
mod memory;
mod nccl;
mod operation;
mod stream;

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

/// The objects behind one type of handle. No handle is given out twice, so a stale one is caught.
struct Handles<T>(Mutex<BTreeMap<usize, T>>);

impl<T: Clone> Handles<T> {
    const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    fn add(&self, object: T) -> *mut c_void {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(0x10, Ordering::Relaxed);
        self.0.lock().insert(handle, object);
        std::ptr::without_provenance_mut(handle)
    }

    fn get(&self, handle: *mut c_void) -> Option<T> {
        self.0.lock().get(&handle.addr()).cloned()
    }

    fn remove(&self, handle: *mut c_void) -> Option<T> {
        self.0.lock().remove(&handle.addr())
    }

    fn all(&self) -> Vec<T> {
        self.0.lock().values().cloned().collect()
    }
}

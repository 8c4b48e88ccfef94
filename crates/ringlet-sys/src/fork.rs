//! Keeps a forked child, such as a DataLoader worker, from holding its parent's sockets open.
//!
//! Peers learn that a rank died from its sockets closing, so a child's copies would hide the
//! death. In the child every [`Guarded`] descriptor is replaced with an inert one of the same
//! number, which its owner can still drop.
//!
//! It also tells which [`children`] live, since they keep their parent's shared memory mapped.
#![allow(unsafe_code)]

pub(crate) mod children;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

use self::children::Children;

struct Registry {
    guarded: BTreeSet<RawFd>,
    children: Children,
}

/// Descriptors belong to the process, so this is the one thing that threads as ranks share.
static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { guarded: BTreeSet::new(), children: Children::NONE });
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Made before a fork, and then dropped in the parent or called in the child, where guarded
/// descriptors are still open.
pub(crate) type InChild = Box<dyn FnOnce()>;

/// The heap's part in a fork.
pub(crate) static PREPARE: OnceLock<fn() -> Option<InChild>> = OnceLock::new();

type Held = (Option<InChild>, MutexGuard<'static, Registry>);

thread_local! {
    static HELD_ACROSS_FORK: RefCell<Option<Held>> = const { RefCell::new(None) };
}

/// Changes in a forked child, where nothing made before the fork may be used: its threads are
/// gone, and its locks may be held for ever.
pub fn generation() -> u64 {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handlers are plain functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
    GENERATION.load(Ordering::Relaxed)
}

/// Whether this process was forked, even before ringlet was loaded, and has run no program since.
pub fn is_forked() -> bool {
    const PF_FORKNOEXEC: u32 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let flags = stat.rsplit(')').next().and_then(|fields| fields.split_whitespace().nth(6));
    flags.and_then(|flags| flags.parse::<u32>().ok()).is_none_or(|flags| flags & PF_FORKNOEXEC != 0)
}

fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    // In the order in which the heap takes these locks.
    let (heap, mut registry) = (PREPARE.get().and_then(|prepare| prepare()), registry());
    registry.children.before_fork();
    let _ = HELD_ACROSS_FORK.try_with(|held| held.replace(Some((heap, registry))));
}

extern "C" fn in_parent() {
    if let Ok(Some((_heap, mut registry))) = HELD_ACROSS_FORK.try_with(RefCell::take) {
        registry.children.in_parent();
    }
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    let Ok(Some((heap, mut registry))) = HELD_ACROSS_FORK.try_with(RefCell::take) else {
        return;
    };
    heap.into_iter().for_each(|in_child| in_child());
    registry.children.in_child();
    let guarded = &registry.guarded;
    let Some(&first) = guarded.first() else { return };
    // SAFETY: these calls are async-signal-safe and take plain integers. Each number in the set
    // is open and owned by a `Guarded`, and is open again, as an inert descriptor, afterwards.
    unsafe {
        // Closing one first leaves room for the stand-in even at the descriptor limit.
        libc::close(first);
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &fd in guarded.iter().filter(|&&fd| fd != inert) {
            libc::dup3(inert, fd, libc::O_CLOEXEC);
        }
        if !guarded.contains(&inert) {
            libc::close(inert);
        }
    }
}

/// Owns a descriptor that forked children do not get to keep.
#[derive(Debug)]
pub struct Guarded<T: AsFd>(std::mem::ManuallyDrop<T>);

impl<T: AsFd> Guarded<T> {
    /// Opens a descriptor with no fork in between. `open` must not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        generation();
        let mut registry = registry();
        let inner = open()?;
        registry.guarded.insert(inner.as_fd().as_raw_fd());
        Ok(Self(std::mem::ManuallyDrop::new(inner)))
    }
}

impl<T: AsFd> Drop for Guarded<T> {
    fn drop(&mut self) {
        let mut registry = registry();
        registry.guarded.remove(&self.0.as_fd().as_raw_fd());
        // SAFETY: the value is not used again. It is closed under the lock, so that no child
        // inherits it between leaving the set and closing.
        unsafe { std::mem::ManuallyDrop::drop(&mut self.0) };
    }
}

impl<T: AsFd> AsFd for Guarded<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Deref for Guarded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

//! Reading another process's private memory in one copy, by the kernel.
//!
//! A pid alone may name a stranger: in another namespace, or after its owner has ended. So each
//! read also fetches a random word that only the right process has.
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What a peer needs in order to read this process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Identity {
    pid: u64,
    pid_namespace: u64,
    cookie_address: u64,
    cookie: u64,
}

impl Identity {
    /// This process's. If it cannot be had, nobody can read it.
    pub fn own() -> Self {
        static COOKIE: AtomicU64 = AtomicU64::new(0);
        let (Ok(random), Ok(namespace)) = (crate::random(), std::fs::metadata("/proc/self/ns/pid"))
        else {
            return Self::default();
        };
        let _ = COOKIE.compare_exchange(0, u64::from_ne_bytes(random) | 1, Relaxed, Relaxed);
        Self {
            pid: std::process::id().into(),
            pid_namespace: namespace.ino(),
            cookie_address: COOKIE.as_ptr().expose_provenance() as u64,
            cookie: COOKIE.load(Relaxed),
        }
    }

    /// For sending it.
    pub fn to_words(self) -> [u64; 4] {
        [self.pid, self.pid_namespace, self.cookie_address, self.cookie]
    }

    /// The inverse of [`Self::to_words`].
    pub fn from_words([pid, pid_namespace, cookie_address, cookie]: [u64; 4]) -> Self {
        Self { pid, pid_namespace, cookie_address, cookie }
    }

    /// Whether the pid of `other` means the same here.
    pub fn can_name(&self, other: &Self) -> bool {
        self.cookie != 0 && self.pid_namespace == other.pid_namespace
    }

    /// Fills `into` from that process's `address`, and tells whether it could. The kernel allows
    /// it only where it would allow a debugger. If not, `into` may hold anything.
    #[must_use]
    pub fn read(&self, address: usize, into: &mut [u8]) -> bool {
        let (mut cookie, len) = (0u64, into.len());
        let vector =
            |iov_base: *mut u8, iov_len| libc::iovec { iov_base: iov_base.cast(), iov_len };
        let there = |address, len| vector(ptr::without_provenance_mut(address), len);
        let local = [vector((&raw mut cookie).cast(), 8), vector(into.as_mut_ptr(), len)];
        let remote = [there(self.cookie_address as usize, 8), there(address, len)];
        // SAFETY: the kernel writes only to `cookie` and `into`, and checks the other addresses.
        let read = unsafe {
            libc::process_vm_readv(
                self.pid as libc::pid_t,
                local.as_ptr(),
                2,
                remote.as_ptr(),
                2,
                0,
            )
        };
        usize::try_from(read) == Ok(8 + len) && cookie == self.cookie
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_fails_unless_it_is_whole_and_of_the_right_process() {
        let (own, source, mut copy) = (Identity::own(), [7u8; 100], [0; 100]);
        let address = source.as_ptr().expose_provenance();
        // A container may forbid it.
        assert_eq!(own.read(address, &mut copy), copy == source);
        assert!(!Identity { cookie: own.cookie + 2, ..own }.read(address, &mut copy));
        assert!(!own.read(8, &mut copy));
        assert!(own.can_name(&own) && !own.can_name(&Identity::default()));
    }
}

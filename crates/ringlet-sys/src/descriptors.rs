//! The limit on open descriptors.
//!
//! The usual soft limit of 1,024 is there for `select`, and a job with many groups needs more. So
//! it is doubled, up to the hard limit, whenever it is nearly reached, and no sooner.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::event::EventFd;

/// The kind of error that says that no more descriptors can be had. Its text has the remedy.
pub const EXHAUSTED: ErrorKind = ErrorKind::QuotaExceeded;

/// Opens a descriptor, and leaves an eighth of the limit free for the rest of the program.
pub(crate) fn open<T: AsFd>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        let limit = getrlimit(Resource::Nofile);
        let soft = limit.current.unwrap_or(u64::MAX);
        let error = match open() {
            Ok(opened) => {
                // The kernel gives the lowest number that is free.
                if opened.as_fd().as_raw_fd() as u64 >= soft - soft / 8 {
                    raise(limit);
                }
                return Ok(opened);
            }
            Err(error) => error,
        };
        let remedy = match error.raw_os_error() {
            Some(libc::EMFILE) if raise(limit) => continue,
            Some(libc::EMFILE) => format!("raise `ulimit -n`, whose hard limit is {soft}"),
            Some(libc::ENFILE) => "raise the host's `fs.file-max`".into(),
            _ => return Err(error),
        };
        return Err(io::Error::new(EXHAUSTED, format!("{error}; {remedy}")));
    }
}

fn raise(limit: Rlimit) -> bool {
    let hard = limit.maximum.unwrap_or(u64::MAX);
    let current = limit.current.map(|soft| soft.saturating_mul(2).max(64).min(hard));
    current != limit.current && setrlimit(Resource::Nofile, Rlimit { current, ..limit }).is_ok()
}

/// The most descriptors that this process could have open.
pub fn hard_limit() -> usize {
    getrlimit(Resource::Nofile).maximum.map_or(usize::MAX, |limit| limit as usize)
}

/// Makes sure that `count` more descriptors can be opened, or received.
pub fn make_room(count: usize) -> io::Result<()> {
    Reserve::new(count).map(drop)
}

/// Descriptors that are only held, to be closed when there is no other room for one that matters.
pub struct Reserve {
    held: Vec<EventFd>,
    size: usize,
}

impl Reserve {
    /// A full one.
    pub fn new(size: usize) -> io::Result<Self> {
        let mut reserve = Self { held: Vec::new(), size };
        reserve.refill().map(|()| reserve)
    }

    /// Makes room for one descriptor, unless it is empty.
    pub fn spend(&mut self) -> bool {
        self.held.pop().is_some()
    }

    /// Takes back as many as there is room for, and fails unless it is full.
    pub fn refill(&mut self) -> io::Result<()> {
        (self.held.len()..self.size).try_for_each(|_| EventFd::new().map(|it| self.held.push(it)))
    }
}

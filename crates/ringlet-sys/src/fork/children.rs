//! Which forked children may still use the memory that they inherited.
//!
//! Each gets the writing end of a pipe, which its own children inherit, and which closes when the
//! last of them ends or runs a new program.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::time::Duration;

use super::registry;
use crate::event::{Interest, poll};

/// A moment, as the number of forks before it.
pub(crate) type Epoch = u64;

pub(super) struct Children {
    /// Absent until someone has asked for an epoch.
    epoch: Option<Epoch>,
    /// Each fork's epoch and pipe. A child for which there was no pipe counts as living for ever.
    living: Vec<(Epoch, Option<PipeReader>)>,
    for_child: Option<PipeWriter>,
}

impl Children {
    pub(super) const NONE: Self = Self { epoch: None, living: Vec::new(), for_child: None };

    pub(super) fn before_fork(&mut self) {
        let Some(epoch) = self.epoch else { return };
        self.forget_ended();
        let (reader, writer) = io::pipe().ok().unzip();
        self.living.push((epoch, reader));
        (self.epoch, self.for_child) = (Some(epoch + 1), writer);
    }

    pub(super) fn in_parent(&mut self) {
        self.for_child = None;
    }

    pub(super) fn in_child(&mut self) {
        std::mem::forget(self.for_child.take());
        self.living.clear();
        self.epoch = None;
    }

    fn forget_ended(&mut self) {
        let is_closed = |pipe: &PipeReader| {
            poll([(pipe.as_fd(), Interest::Read)], Duration::ZERO).is_ok_and(|ready| ready)
        };
        self.living.retain(|(_, pipe)| !pipe.as_ref().is_some_and(is_closed));
    }
}

/// Now. Children are tracked from the first call on.
pub(crate) fn epoch() -> Epoch {
    super::generation();
    *registry().children.epoch.get_or_insert(0)
}

/// The epochs in which the children that live were forked.
pub(crate) fn living() -> Vec<Epoch> {
    let children = &mut registry().children;
    children.forget_ended();
    children.living.iter().map(|&(epoch, _)| epoch).collect()
}

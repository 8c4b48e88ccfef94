//! The handle on an operation that was started.

use std::sync::Arc;
use std::time::Duration;

use ringlet_call::OpType;
use ringlet_work::{Deadline, Error, Rank, Result, Work};

use super::Patience;
use super::queue::Queue;
use crate::mail::Mail;
use crate::membership::Membership;
use crate::ticket::Ticket;
use crate::watcher::Watcher;

enum Origin {
    Collective { queue: Arc<Queue>, seq: u64 },
    Message { mail: Arc<Mail>, peer: Option<Rank> },
}

/// An operation in flight, or its outcome. Dropping this does not stop it.
pub struct Pending {
    origin: Origin,
    op_type: OpType,
    ticket: Arc<Ticket>,
}

impl Pending {
    pub(super) fn of_collective(
        queue: Arc<Queue>,
        ticket: Arc<Ticket>,
        op_type: Option<OpType>,
        seq: u64,
    ) -> Self {
        Self {
            origin: Origin::Collective { queue, seq },
            op_type: op_type.unwrap_or(OpType::Barrier),
            ticket,
        }
    }

    pub(crate) fn of_message(
        mail: Arc<Mail>,
        ticket: Arc<Ticket>,
        op_type: OpType,
        peer: Option<Rank>,
    ) -> Self {
        Self { origin: Origin::Message { mail, peer }, op_type, ticket }
    }

    fn group(&self) -> &Membership {
        match &self.origin {
            Origin::Collective { queue, .. } => &queue.group,
            Origin::Message { mail, .. } => &mail.group,
        }
    }

    /// The operation's state.
    pub fn work(&self) -> &Arc<Work> {
        &self.ticket.work
    }

    /// The rank whose message a receive has matched.
    pub fn source(&self) -> Option<Rank> {
        self.ticket.source.get().copied()
    }

    /// Every rank's bytes, once a [`OpType::AllGatherUnsized`] has succeeded.
    pub fn collected(&self) -> Option<&[Vec<u8>]> {
        self.ticket.collected.get().map(Vec::as_slice)
    }

    /// Breaks the group as an interrupted wait would, unless the operation has ended.
    pub fn interrupt(&self) {
        if !self.group().is_inherited() && self.work().outcome().is_none() {
            self.group().fail(Error::Interrupted);
        }
    }

    /// Waits for the end. If `patience` has a timeout and it expires, only this wait fails: the
    /// operation goes on, and can be awaited again.
    pub fn wait(&self, patience: Patience<'_>) -> Result<()> {
        self.group().check_process()?;
        if let Some(outcome) = self.work().outcome() {
            return outcome;
        }
        match &self.origin {
            Origin::Collective { queue, seq } => self.await_collective(queue, *seq, patience),
            Origin::Message { mail, peer } => mail.wait(self.work(), self.op_type, *peer, patience),
        }
    }

    fn await_collective(&self, queue: &Queue, seq: u64, patience: Patience<'_>) -> Result<()> {
        let Patience { timeout, interrupt } = patience;
        if timeout.is_none() {
            queue.help_until(&self.ticket, interrupt)?;
        }
        // With no timeout here, that of the running call bounds this wait.
        let limit = timeout.unwrap_or(Duration::MAX);
        match self.work().wait(Deadline::after(limit), interrupt) {
            Some(Err(Error::Interrupted)) => Err(queue.group.fail(Error::Interrupted)),
            Some(outcome) => outcome,
            None => {
                let watcher =
                    Watcher::new(&queue.group, self.op_type.name(), Some(seq), None, interrupt);
                let error = watcher.timed_out(&queue.group.others().collect::<Vec<_>>(), limit);
                self.work().outcome().unwrap_or(Err(error))
            }
        }
    }
}

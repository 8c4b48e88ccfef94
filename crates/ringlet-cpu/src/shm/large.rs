//! Runs a call by a [`Plan`]: what this rank proposes, and what it does with the decision.

use std::time::Duration;

use ringlet_call::{CollectiveArgs, Exit, Span};
use ringlet_sys::process::Identity;
use ringlet_work::{Error, Monitor, Rank, Result};

use super::direct::{self, Sources, sent_to};
use super::opener::Opener;
use super::plan::{self, Access, Plan, Proposal};
use super::rounds::{PerRank, Stop, wrong_length};
use super::{Lane, lanes};
use crate::control::Channel;
use crate::membership::Membership;
use crate::remote::{CopyBy, Exposed, Exposure, Heaps, Owner, Remote, Tuner};
use crate::threads::{Team, Threads};

pub(super) struct Large {
    opener: Opener,
    /// All but the first.
    lanes: Vec<Lane>,
    threads: Threads,
    heaps: Heaps,
    /// Absent if the kernel may not copy, or has refused to.
    tuner: Option<Tuner>,
    /// What it has chosen for this call, if this rank chooses.
    copy_by: Option<CopyBy>,
    /// Each rank's, from the first plan on.
    owners: Vec<Owner>,
    identity: Identity,
}

impl Large {
    pub(super) fn new(group: &Membership, opener: Opener) -> Self {
        Self {
            opener,
            lanes: Vec::new(),
            threads: Threads::new(group.settings.threads, group.node.directory.cores.max(1)),
            heaps: Heaps::new(group.connector(Channel::Heap)),
            tuner: group.settings.kernel_copy.then(Tuner::default),
            copy_by: None,
            owners: Vec::new(),
            identity: Identity::default(),
        }
    }

    /// After a call has failed.
    pub(super) fn close(&mut self) {
        self.heaps.close();
    }

    /// Called once for each call. Sizes go by a common buffer's, which dwarfs the cost of a round.
    #[inline]
    pub(super) fn wants_plan(&mut self, call: &CollectiveArgs<'_>, bytes: usize) -> bool {
        self.copy_by = None;
        bytes > self.opener.layout.common / 8 && self.may_gain(call, bytes)
    }

    fn may_gain(&mut self, call: &CollectiveArgs<'_>, bytes: usize) -> bool {
        let (common, mut expects_kernel) = (self.opener.layout.common, false);
        if let Some(tuner) =
            self.tuner.as_mut().filter(|_| bytes >= common && call.reducer.is_none())
        {
            // A call with no root has 0 there.
            if self.opener.me == call.root {
                self.copy_by = tuner.next(call.op_type, bytes);
            } else {
                expects_kernel = *tuner.follows_kernel(call.op_type, bytes);
            }
        }
        let is_shared = |span| matches!(Exposed::of(span), Some(Exposed::Heap { .. }));
        expects_kernel
            || self.copy_by.is_some()
            || call.inputs.iter().any(|&span| is_shared(span))
            || call.outputs.iter().any(|span| is_shared(span.read_only()))
            || (bytes >= 4 * common && self.threads.team().size > 1)
    }

    #[inline(never)]
    pub(super) fn run(
        &mut self,
        first: &mut Lane,
        call: &CollectiveArgs<'_>,
        bytes: usize,
        monitor: &mut dyn Monitor,
    ) -> Result<(), Exit> {
        let (me, size) = (self.opener.me, self.opener.ranks.len());
        if self.owners.is_empty() {
            self.owners.extend((0..size).map(|rank| first.slots.owner(rank)));
            self.identity = Identity::own();
            self.owners[me].introduce(self.identity);
        }
        let mut exposure = Exposure::new(self.owners[me].clone());
        let outcome = loop {
            match self.attempt(first, call, bytes, &mut exposure, monitor) {
                // The kernel has refused some rank. The inputs are as they were.
                Err(Stop::Restart) if self.tuner.take().is_some() => {}
                Err(Stop::Restart) => return Err(Error::bug().into()),
                Err(Stop::Exit(failed @ Exit::Failed(_))) => return Err(failed),
                Err(Stop::Exit(mismatch)) => break Err(mismatch),
                Ok(()) => break Ok(()),
            }
        };
        exposure.end();
        outcome
    }

    fn attempt<'a>(
        &mut self,
        first: &mut Lane,
        call: &CollectiveArgs<'a>,
        bytes: usize,
        exposure: &mut Exposure<'a>,
        monitor: &mut dyn Monitor,
    ) -> Result<(), Stop> {
        let (me, team) = (self.opener.me, self.threads.team());
        let exposed = |peer| Exposed::of(sent_to(call, me, peer));
        let proposal = self.propose(call, bytes, team);
        if proposal.access == Access::Heap && direct::is_written(call, me) {
            exposure.lent = call.output();
        }
        let plan = plan::agree(&mut first.slots, call, proposal, exposed, monitor);
        let peers_may_write = match &plan {
            Ok(plan) => plan.access == Access::Heap,
            // If some rank has yet to come, all will see this before they write.
            Err(Stop::Exit(Exit::Failed(_))) => {
                self.owners[me].withdraw();
                first.slots.have_all_published()
            }
            Err(_) => false,
        };
        if !peers_may_write {
            exposure.lent = Span::default();
        }
        let plan = plan?;
        while 1 + self.lanes.len() < plan.lanes {
            self.lanes.push(self.opener.open(0, monitor)?);
        }
        if plan.access != Access::Slots {
            self.exchange_heaps(call, &plan, monitor)?;
        }
        let Self { lanes, heaps, owners, opener, identity, .. } = self;
        let remote = |(rank, source): (Rank, &Option<Exposed>)| {
            let len = direct::due_from(call, me, rank);
            match *source {
                _ if rank == me || len == 0 => Some(None),
                Some(Exposed::Heap { offset }) => {
                    heaps.find(opener.ranks[rank], offset, len).map(Some)
                }
                Some(Exposed::Private { address }) => {
                    Some(Some(Remote::private(identity, &owners[rank], address, len)))
                }
                None => None,
            }
        };
        let remotes: PerRank<_> = match plan.access {
            Access::Slots => PerRank::new(),
            _ => plan
                .sources
                .iter()
                .enumerate()
                .map(remote)
                .collect::<Option<_>>()
                .ok_or_else(wrong_length)?,
        };
        let others = &mut lanes[..plan.lanes - 1];
        lanes::run(team, first, others, call, monitor, &|lane, call, share, monitor| {
            if remotes.is_empty() {
                return lane.through_slots(call, monitor);
            }
            let part = |remote: Remote<'_>| share.of(remote.len());
            let remotes =
                remotes.iter().map(|it| it.map(|it| it.window(part(it).start, part(it).len())));
            direct::run(lane, call, &Sources { remotes: remotes.collect(), owners }, monitor)
        })?;
        match (&mut self.tuner, plan.copy_by) {
            (Some(tuner), Some(way)) if me == call.root => {
                tuner.record(call.op_type, bytes, way, plan::now().saturating_sub(plan.start));
            }
            (Some(tuner), _) => {
                *tuner.follows_kernel(call.op_type, bytes) = plan.access == Access::Kernel;
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn propose(&self, call: &CollectiveArgs<'_>, bytes: usize, team: Team) -> Proposal {
        let (me, size) = (self.opener.me, self.opener.ranks.len());
        let access_to = |peer| match sent_to(call, me, peer) {
            sent if peer == me || sent.is_empty() => Access::Heap,
            sent => match Exposed::of(sent) {
                Some(Exposed::Heap { .. }) => Access::Heap,
                Some(Exposed::Private { .. }) if call.reducer.is_none() => Access::Kernel,
                _ => Access::Slots,
            },
        };
        // Peers store the results where they took the terms.
        let can_take_results =
            !direct::is_written(call, me) || call.output().is_same(&call.input());
        let access =
            (0..size).map(access_to).max().filter(|_| can_take_results).unwrap_or(Access::Slots);
        let is_contiguous = call.outputs.iter().all(|output| output.address().is_some());
        let takes_kernel = is_contiguous && self.tuner.is_some();
        let lanes = bytes / (2 * self.opener.layout.common * team.start_cost());
        Proposal {
            threads: team.size,
            lanes,
            access,
            takes_kernel,
            copy_by: self.copy_by,
            arrival: plan::now(),
        }
    }

    /// Sends this rank's heap to those who will read it, and waits for those that it will read.
    fn exchange_heaps(
        &mut self,
        call: &CollectiveArgs<'_>,
        plan: &Plan,
        monitor: &mut dyn Monitor,
    ) -> Result<()> {
        let Self { heaps, opener: Opener { ranks, me, .. }, .. } = self;
        let peers = (0..ranks.len()).filter(|peer| peer != me);
        for peer in peers.clone() {
            let sent = sent_to(call, *me, peer);
            if let Some(Exposed::Heap { offset }) = Exposed::of(sent) {
                heaps.share(ranks[peer], offset + sent.len())?;
            }
        }
        for peer in peers {
            let len = direct::due_from(call, *me, peer);
            let (Some(Exposed::Heap { offset }), 1..) = (plan.sources[peer], len) else { continue };
            heaps.receive(Duration::ZERO);
            while heaps.find(ranks[peer], offset, len).is_none() {
                heaps.receive(monitor.blocked(&[peer])?);
            }
            monitor.resumed();
        }
        Ok(())
    }
}

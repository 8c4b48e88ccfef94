//! How a host's ranks agree on the way to run a large call.
//!
//! Steps: a rank that wants a plan posts a proposal in the call's first round, in place of data,
//!   and asks for a restart. If some posted data instead, all post proposals in a second round.
//! Cost: one round, or two where the ranks differ.
//! Safe: every rank decides from the same proposals. No output was written before the restart, but
//!   for a rank's copy of its own part.

use std::time::{Duration, UNIX_EPOCH};

use ringlet_call::CollectiveArgs;
use ringlet_work::{Monitor, Rank};
use serde::{Deserialize, Serialize};

use super::LINE;
use super::rounds::{PerRank, Rounds, Stop, wrong_length};
use super::slots::Slots;
use crate::remote::{CopyBy, Exposed};

/// What peers would need in order to read all that a rank sends, from the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Access {
    Heap,
    Kernel,
    Slots,
}

/// What a rank tells all its peers alike.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Proposal {
    /// The lanes that it has threads for, and those that its bytes would keep busy.
    pub(super) threads: usize,
    pub(super) lanes: usize,
    pub(super) access: Access,
    /// Whether the kernel can fill its outputs.
    pub(super) takes_kernel: bool,
    /// From the one rank that chooses.
    pub(super) copy_by: Option<CopyBy>,
    /// When it came to the call, by a clock that all processes share.
    pub(super) arrival: Duration,
}

pub(super) struct Plan {
    /// When the last rank came. One that shares its core may learn of that much later.
    pub(super) start: Duration,
    pub(super) lanes: usize,
    pub(super) access: Access,
    /// Present if it was a matter of choice.
    pub(super) copy_by: Option<CopyBy>,
    /// Where each rank has what it sends to this one.
    pub(super) sources: PerRank<Option<Exposed>>,
}

/// The clock of [`Plan::start`]. A jump in it spoils one trial, and nothing else.
pub(super) fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// `sent_to` tells where this rank has what it sends to a peer.
pub(super) fn agree(
    slots: &mut Slots,
    call: &CollectiveArgs<'_>,
    own: Proposal,
    sent_to: impl Fn(Rank) -> Option<Exposed>,
    monitor: &mut dyn Monitor,
) -> Result<Plan, Stop> {
    let rounds = &mut Rounds::new(slots, call, monitor);
    loop {
        let (peers, (_, mut send_slot)) = (rounds.peers(), rounds.open());
        for peer in peers {
            let cell = &mut send_slot.cell(peer)[..LINE];
            postcard::to_slice(&(own, sent_to(peer)), cell).map_err(|_| wrong_length())?;
        }
        rounds.publish_restart();
        if let Err(exit @ Stop::Exit(_)) = rounds.wait() {
            return Err(exit);
        }
        if rounds.peers().all(|peer| rounds.recv_slots().round_header(peer).restart) {
            break;
        }
    }
    let of = |rank| match rank == rounds.rank() {
        true => Ok((own, None)),
        false => postcard::from_bytes(rounds.recv_slots().cell(rank)).map_err(|_| wrong_length()),
    };
    let all: PerRank<(Proposal, Option<Exposed>)> =
        (0..rounds.size()).map(of).collect::<Result<_, _>>()?;
    let proposals = all.iter().map(|(proposal, _)| proposal);

    let start = proposals.clone().map(|it| it.arrival).max().unwrap_or_default();
    let threads = proposals.clone().map(|it| it.threads).min().unwrap_or(1);
    let lanes = proposals.clone().map(|it| it.lanes).max().unwrap_or(1).min(threads).max(1);
    let access = proposals.clone().map(|it| it.access).max().unwrap_or(Access::Slots);
    let has_choice = access == Access::Kernel && proposals.clone().all(|it| it.takes_kernel);
    let copy_by = proposals.clone().find_map(|it| it.copy_by).filter(|_| has_choice);
    let access = match access {
        Access::Kernel if copy_by != Some(CopyBy::Kernel) => Access::Slots,
        access => access,
    };
    Ok(Plan {
        start,
        lanes,
        access,
        copy_by,
        sources: all.iter().map(|&(_, source)| source).collect(),
    })
}

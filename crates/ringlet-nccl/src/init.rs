//! How ranks make a communicator. They meet on the CPU side first, where one that is missing can
//! be named, and only then enter NCCL's init, which would wait for it for ever.

use std::time::Duration;

use ringlet_call::{OpType, RankInfo};
use ringlet_work::{CallSite, Deadline, Interrupt, Rank, Result};

use crate::ffi::{Comm, UniqueId};
use crate::out_of_band::{OobBuffer, Topic};
use crate::peers::at_site;
use crate::wait::{poll, run_on_thread};
use crate::watchdog::Watchdog;

const NO_PARTNER: &str = "it has not made its side of this first message between the two. On CUDA \
                          a lone send matches only a lone receive, and a batched one a batched one";
const STUCK_IN_INIT: &str = "every rank came, but NCCL could not connect them; NCCL_DEBUG=INFO \
                             shows how far it got";

/// Makes the communicator of the whole group, or of this rank and `partner`.
pub(crate) fn join(
    watchdog: &Watchdog,
    partner: Option<Rank>,
    site: &CallSite,
    interrupt: Interrupt<'_>,
) -> Result<Comm> {
    let (gpu, RankInfo { rank, size }) = (watchdog.gpu, watchdog.peers.rank_info());
    let rank_info = partner.map_or(RankInfo { rank, size }, |partner| RankInfo {
        rank: usize::from(rank > partner),
        size: 2,
    });
    let others = watchdog.peers.others(partner);
    let id = agree_on_id(watchdog, partner, rank_info.rank == 0, site, interrupt)?;
    let deadline = Deadline::after(watchdog.peers.timeout());
    let check_abort = || {
        watchdog.check_abort(interrupt)?;
        match watchdog.peers.lost_among(&others) {
            Some(lost) => Err(at_site(site.clone(), lost)),
            None if deadline.expired() => {
                Err(watchdog.peers.timed_out(site.clone(), &others, deadline, STUCK_IN_INIT))
            }
            None => Ok(()),
        }
    };
    run_on_thread(move || Comm::join(gpu, id, rank_info), check_abort)
}

fn agree_on_id(
    watchdog: &Watchdog,
    partner: Option<Rank>,
    leads: bool,
    site: &CallSite,
    interrupt: Interrupt<'_>,
) -> Result<UniqueId> {
    let peers = &*watchdog.peers;
    let ours =
        OobBuffer::new(if leads { UniqueId::new(watchdog.gpu.libraries)?.0 } else { [0; _] });
    let theirs = OobBuffer::new(ours.bytes());
    let (completions, deadline) = match partner {
        None => (
            vec![theirs.pass(peers, OpType::Broadcast, 0, Topic::Id)?],
            Deadline::after(Duration::MAX),
        ),
        Some(partner) => {
            let sent = ours.pass(peers, OpType::Send, partner, Topic::Id)?;
            let received = theirs.pass(peers, OpType::Recv, partner, Topic::Id)?;
            (vec![sent, received], Deadline::after(peers.timeout()))
        }
    };
    for completion in completions {
        // The group's fault may be seen just before the answer that caused it.
        let ended = || completion().or_else(|| watchdog.fault().map(Err));
        let placed = || Some(ended()?.map_err(|error| at_site(site.clone(), error)));
        // The broadcast times out by itself, and knows whom to name.
        let late = || Err(peers.timed_out(site.clone(), partner.as_slice(), deadline, NO_PARTNER));
        poll(deadline, interrupt, placed).unwrap_or_else(late)?;
    }
    Ok(UniqueId(if leads { ours } else { theirs }.bytes()))
}

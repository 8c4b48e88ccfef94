//! How ranks make a communicator. They meet on the CPU side first, where one that is missing can
//! be named, and only then enter NCCL's init, which would wait for it for ever.

use std::time::Duration;

use ringlet_call::{Kind, Seat};
use ringlet_work::{Deadline, Interrupt, Rank, Result, Site};

use crate::ffi::{Comm, UniqueId};
use crate::notes::{Note, Topic};
use crate::patience::{errand, poll};
use crate::peers::placed_at;
use crate::watchdog::Watchdog;

const NO_PARTNER: &str = "it has not made its side of this first message between the two. On CUDA \
                          a lone send matches only a lone receive, and a batched one a batched one";
const STUCK_IN_INIT: &str = "every rank came, but NCCL could not connect them; NCCL_DEBUG=INFO \
                             shows how far it got";

/// Makes the communicator of the whole group, or of this rank and `partner`.
pub(crate) fn join(
    dog: &Watchdog,
    partner: Option<Rank>,
    site: &Site,
    interrupt: Interrupt<'_>,
) -> Result<Comm> {
    let (gpu, Seat { rank, size }) = (dog.gpu, dog.peers.seat());
    let seat = partner
        .map_or(Seat { rank, size }, |partner| Seat { rank: usize::from(rank > partner), size: 2 });
    let others = dog.peers.others(partner);
    let id = agree_on_id(dog, partner, seat.rank == 0, site, interrupt)?;
    let deadline = Deadline::after(dog.peers.timeout());
    let go_on = || {
        dog.go_on(interrupt)?;
        match dog.peers.lost_among(&others) {
            Some(lost) => Err(placed_at(site.clone(), lost)),
            None if deadline.expired() => {
                Err(dog.peers.timed_out(site.clone(), &others, deadline, STUCK_IN_INIT))
            }
            None => Ok(()),
        }
    };
    errand(move || Comm::join(gpu, id, seat), go_on)
}

fn agree_on_id(
    dog: &Watchdog,
    partner: Option<Rank>,
    leads: bool,
    site: &Site,
    interrupt: Interrupt<'_>,
) -> Result<UniqueId> {
    let peers = &*dog.peers;
    let ours = Note::new(if leads { UniqueId::new(dog.gpu.libraries)?.0 } else { [0; _] });
    let theirs = Note::new(ours.bytes());
    let (answers, deadline) = match partner {
        None => (
            vec![theirs.pass(peers, Kind::Broadcast, 0, Topic::Id)?],
            Deadline::after(Duration::MAX),
        ),
        Some(partner) => {
            let sent = ours.pass(peers, Kind::Send, partner, Topic::Id)?;
            let received = theirs.pass(peers, Kind::Recv, partner, Topic::Id)?;
            (vec![sent, received], Deadline::after(peers.timeout()))
        }
    };
    for answer in answers {
        // The group's fault may be seen just before the answer that caused it.
        let ended = || answer().or_else(|| dog.fault().map(Err));
        let placed = || Some(ended()?.map_err(|error| placed_at(site.clone(), error)));
        // The broadcast times out by itself, and knows whom to name.
        let late = || Err(peers.timed_out(site.clone(), partner.as_slice(), deadline, NO_PARTNER));
        poll(deadline, interrupt, placed).unwrap_or_else(late)?;
    }
    Ok(UniqueId(if leads { ours } else { theirs }.bytes()))
}

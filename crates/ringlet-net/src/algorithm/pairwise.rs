//! Pairwise exchange: all_to_all, gather, scatter, and all_gather among few hosts.
//!
//! Steps: for each distance d in 1..P, host h sends its part for h+d and receives its part from
//!   h-d. A few distances run side by side, so that one slow link does not idle the others.
//! Cost: each part crosses the network once. No send waits for a receive, so while socket buffers
//!   have room it is one round. An empty part needs no connection.
//! Safe: both ends of a pair reach it at the same place in the same channel, and a channel sends and
//!   receives side by side, so it cannot deadlock. Each host has few senders at a time.

use ringlet_call::{Span, SpanMut};

use crate::task::{all, both};
use crate::wire::Wire;

/// Sends `sends[peer]` to each peer and fills `receives[peer]` from it, this host included.
pub(super) async fn swap(wire: &Wire<'_>, sends: &[Span<'_>], receives: &[SpanMut<'_>]) {
    let own = wire.copy(sends[wire.me], receives[wire.me]);
    let channels = wire.hosts.min(wire.tuning.radix) - 1;
    let channel = async |first: usize| {
        let distances = || (first..wire.hosts).step_by(channels);
        let sending = async {
            for peer in distances().map(|distance| wire.ahead(distance)) {
                wire.send(peer, sends[peer]).await;
            }
        };
        let receiving = async {
            for peer in distances().map(|distance| wire.behind(distance)) {
                wire.receive(peer, receives[peer]).await;
            }
        };
        both(sending, receiving).await
    };
    both(all((1..=channels).map(&channel)), own).await
}

//! Collectives that only move data, in a group of H hosts with several ranks on some.
//!
//! Steps: a broadcast runs on the root's host, then among the leaders, then on the other hosts.
//!   An all_gather gathers within each host, then among the leaders, and broadcasts what is new. The
//!   parts of gather, scatter and all_to_all have one receiver each, so nothing is saved by
//!   passing through a leader: they go straight from rank to rank, after the agreement.
//! Cost: each host receives from the network each byte that it lacks once. No buffer is needed.
//! Safe: a leader sends from its own outputs, and only what an earlier step has filled.

use ringlet_call::{CollectiveArgs, Concat, Exit, Fingerprint, OpType, Spans};

use super::steps::{self, Steps};

pub(super) fn broadcast(steps: &mut Steps<'_>, call: &CollectiveArgs<'_>) -> Result<(), Exit> {
    let placement = steps.placement;
    let is_root = placement.rank_info.rank == call.root;
    let data = [if is_root { call.input() } else { call.output().read_only() }];
    let from = |root| steps::broadcast(&data, call.outputs, root);
    let (source, local_rank) = placement.locate(call.root);
    if placement.host == source && local_rank != 0 {
        steps.within(from(local_rank))?;
        return steps.across(from(source));
    }
    steps.across(from(source))?;
    steps.within(from(0))
}

pub(super) fn all_gather(steps: &mut Steps<'_>, call: &CollectiveArgs<'_>) -> Result<(), Exit> {
    let placement = steps.placement;
    let parts_of = |host: usize| placement.hosts[host].iter().map(|&rank| call.outputs[rank]);
    let near: Spans<'_, true> = parts_of(placement.host).collect();
    steps.within(CollectiveArgs::internal(OpType::AllGather, &[call.input()], &near))?;

    let hosts = 0..placement.hosts.len();
    let joined: Vec<_> = hosts.clone().map(|host| Concat::new(parts_of(host))).collect();
    let by_host: Spans<'_, true> = joined.iter().map(Concat::span).collect();
    let own = [by_host[placement.host].read_only()];
    steps.across(CollectiveArgs::internal(OpType::AllGather, &own, &by_host))?;

    let remote = Concat::new(hosts.filter(|&host| host != placement.host).flat_map(parts_of));
    steps.share(remote.span())
}

pub(super) fn pairwise(steps: &mut Steps<'_>, call: &CollectiveArgs<'_>) -> Result<(), Exit> {
    fn take<'a, const MUT: bool>(parts: &mut Spans<'a, MUT>, ranks: &[usize]) -> Spans<'a, MUT> {
        ranks.iter().map(|&rank| std::mem::take(&mut parts[rank])).collect()
    }
    let local_ranks = steps.placement.local_ranks();
    let (mut sends, mut receives) = call.by_peer(steps.placement.rank_info);
    let (to_local, from_local) = (take(&mut sends, local_ranks), take(&mut receives, local_ranks));
    steps.across(CollectiveArgs::barrier(Fingerprint::INTERNAL))?;
    steps.within(CollectiveArgs::internal(OpType::AllToAll, &to_local, &from_local))?;
    // All have agreed by now, so any rank may use the network.
    steps.tcp.swap(&sends, &receives, steps.monitor)
}

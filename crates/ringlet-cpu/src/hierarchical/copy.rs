//! Collectives that only move data, in a group of H hosts with several ranks on some.
//!
//! Steps: a broadcast runs on the root's host, then along the rails, then on the other hosts.
//!   An all_gather gathers within each host, then along the rails, and shares what is new. The
//!   parts of gather, scatter and all_to_all have one receiver each, so nothing is saved by
//!   passing through a leader: they go straight from rank to rank, after the agreement.
//! Cost: each host receives from the network each byte that it lacks once. No buffer is needed.
//! Safe: a rank sends from its own outputs, and only what an earlier step has filled.

use ringlet_call::{CollectiveArgs, Concat, Exit, Fingerprint, OpType, Spans, total_len};

use super::steps::{self, Steps};

pub(super) fn broadcast(steps: &mut Steps<'_>, call: &CollectiveArgs<'_>) -> Result<(), Exit> {
    let placement = steps.placement;
    let is_root = placement.rank_info.rank == call.root;
    let data = if is_root { call.input() } else { call.output().read_only() };
    let (rails, (source, local_root)) = (steps.rails_for(data.len()), placement.locate(call.root));
    // The root's host can wait for its copy only if the root sends all by itself.
    let is_copied_first = placement.host == source && (local_root != 0 || rails > 1);
    if is_copied_first {
        steps.within(steps::broadcast(&[data], call.outputs, local_root))?;
    }
    let (inputs, outputs) = (steps.cut(data, rails), steps.cut(call.output(), rails));
    let own = placement.local_rank..placement.local_rank + 1;
    steps.across_rails(rails, steps::broadcast(&inputs[own.clone()], &outputs[own], source))?;
    match rails {
        _ if is_copied_first => Ok(()),
        1 => steps.within(steps::broadcast(&[data], call.outputs, 0)),
        _ => steps.share(rails, &outputs),
    }
}

pub(super) fn all_gather(steps: &mut Steps<'_>, call: &CollectiveArgs<'_>) -> Result<(), Exit> {
    let (placement, rails) = (steps.placement, steps.rails_for(total_len(call.outputs)));
    let parts_of = |host: usize| placement.hosts[host].iter().map(|&rank| call.outputs[rank]);
    let near: Spans<'_, true> = parts_of(placement.host).collect();
    steps.within(CollectiveArgs::internal(OpType::AllGather, &[call.input()], &near))?;

    let hosts = 0..placement.hosts.len();
    let joined = Vec::from_iter(hosts.clone().map(|host| Concat::new(parts_of(host))));
    let by_rail = Vec::from_iter(joined.iter().map(|host| steps.cut(host.span(), rails)));
    let by_host: Spans<'_, true> = by_rail.iter().map(|host| host[placement.local_rank]).collect();
    let own = [by_host[placement.host].read_only()];
    steps.across_rails(rails, CollectiveArgs::internal(OpType::AllGather, &own, &by_host))?;

    let others = || hosts.clone().filter(|&host| host != placement.host);
    let fetched_by = |rank: usize| Concat::new(others().map(|host| by_rail[host][rank]));
    let fetched = Vec::from_iter((0..near.len()).map(fetched_by));
    steps.share(rails, &fetched.iter().map(Concat::span).collect::<Spans<'_, true>>())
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

"""How much of a link ringlet and Gloo fill, where each TCP flow is capped as in a cloud.

The hosts are network namespaces, so this takes root, iproute2 and nftables. Each round is a new
job, whose flows draw their caps afresh. It times a first call and then a few more, and checks every
answer. A share is the bytes that the busiest host must send, over what its link could carry.
Packet headers take about 4% of that.
"""

import argparse
import os
import sys
import time
import uuid
from datetime import timedelta
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from hosts import links, namespaces
from hosts.job import Failure, Task
from reference import all_gather_single, reduce_scatter_single
from ringlet import _core

FLOW_MBIT = links.LINK_MBIT // 8
# Each link's caps, and the least share of it that an all_reduce should fill.
LINKS = {
    "free": ({}, 0.85),
    "capped": ({"flow_mbit": FLOW_MBIT}, 0.70),
    "uneven": ({"flow_mbit": FLOW_MBIT, "slow_mbit": FLOW_MBIT // 8}, 0.50),
}
CALLS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast", "send")
LIBRARIES = ("ringlet", "gloo")
# A job makes no further call once it has taken this long, as Gloo may on a slow flow.
ENOUGH_SECONDS = 2


def prepare(name, count):
    """The call, the tensor that it leaves its answer in, and that answer."""
    rank, size = dist.get_rank(), dist.get_world_size()
    count -= count % size
    base = torch.arange(count, dtype=torch.float32) % 1021
    own, total, whole = base + rank, base * size + sum(range(size)), torch.zeros(count)
    part, by_rank = torch.zeros(count // size), torch.arange(size).repeat_interleave(count // size)
    if name == "all_reduce":
        return lambda: dist.all_reduce(own), own, total
    if name == "reduce_scatter":
        return lambda: reduce_scatter_single(part, own), part, total.chunk(size)[rank]
    if name == "all_gather":
        return lambda: all_gather_single(whole, own.chunk(size)[rank]), whole, base + by_rank
    if name == "all_to_all":
        answer = base.chunk(size)[rank].repeat(size) + by_rank
        return lambda: dist.all_to_all_single(whole, own), whole, answer
    if name == "broadcast":
        return lambda: dist.broadcast(own, 0), own, base
    calls = {0: lambda: dist.send(own, 1), 1: lambda: dist.recv(own, 0)}
    return calls.get(rank, lambda: None), own, base if rank == 1 else base + rank


def share_sent(name, hosts, ranks_per_host):
    """What the busiest host must send, as a share of the whole tensor."""
    away = (hosts - 1) / hosts
    shares = {"all_reduce": 2 * away, "all_to_all": ranks_per_host * away}
    return shares.get(name, 1 if name in ("broadcast", "send") else away)


def be_rank(library, store, rank, size, name, arguments):
    # Gloo would use the address that the host's name resolves to, which is loopback.
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group(library, store, timedelta(seconds=80), world_size=size, rank=rank)
    times = []
    while len(times) <= arguments.calls and sum(times[1:]) < ENOUGH_SECONDS:
        call, result, answer = prepare(name, arguments.size // 4)
        dist.barrier()
        start = time.perf_counter()
        call()
        seconds = torch.tensor(time.perf_counter() - start)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        assert torch.equal(result, answer), f"{library} gave a wrong {name}"
        times.append(seconds.item())
    dist.destroy_process_group()
    return times


def run_job(network, library, name, arguments):
    """The seconds of the first call, and the mean of the others."""
    placement = network.hosts * arguments.ranks_per_host
    store, size = f"file://{network.directory}/{uuid.uuid4()}", len(placement)
    ranks = [
        Task(network, host, lambda r=rank: be_rank(library, store, r, size, name, arguments))
        for rank, host in enumerate(placement)
    ]
    outcomes = [rank.outcome() for rank in ranks]
    for failure in (outcome for outcome in outcomes if isinstance(outcome, Failure)):
        sys.exit(failure.trace)
    for rank in ranks:
        rank.process.join()
    first, *rest = outcomes[0]
    return first, sum(rest) / len(rest)


def measure(link, arguments):
    caps, least = LINKS[link]
    with namespaces.Network(arguments.hosts) as network:
        for host in network.hosts:
            links.limit(host, **caps)
        for name in arguments.work:
            sent = share_sent(name, arguments.hosts, arguments.ranks_per_host) * arguments.size
            ideal = sent * 8 / (links.LINK_MBIT * 1e6)
            rounds = [
                [run_job(network, library, name, arguments) for library in arguments.libraries]
                for _ in range(arguments.rounds)
            ]
            for library, jobs in zip(arguments.libraries, zip(*rounds, strict=True), strict=True):
                first, later = ([ideal / it for it in times] for times in zip(*jobs, strict=True))
                verdict = "met" if median(later) >= least else "MISSED"
                target = f">= {least:.0%}, {verdict}" * ((library, name) == ("ringlet", CALLS[0]))
                figures = f"{median(later):.0%} | {min(later):.0%} to {max(later):.0%}"
                print(
                    f"| {link} | {name} | {library} | {figures} | {median(first):.0%} | {target} |"
                )
                sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--links", nargs="+", choices=LINKS, default=list(LINKS))
    add("--work", nargs="+", choices=CALLS, default=CALLS[:1])
    add("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    add("--size", type=lambda text: _core.parse_size("--size", text), default=32 << 20)
    add("--hosts", type=int, default=2)
    add("--ranks-per-host", type=int, default=1)
    add("--rounds", type=int, default=5)
    add("--calls", type=int, default=5, help="after the first")
    arguments = parser.parse_args()
    if reason := namespaces.unavailable():
        return print(f"The links are left out: {reason}", file=sys.stderr)
    torch.set_num_threads(1)
    print("| link | call | library | share | over rounds | first call | target |")
    print("|---|---|---|--:|--:|--:|---|")
    for link in arguments.links:
        measure(link, arguments)


if __name__ == "__main__":
    main()

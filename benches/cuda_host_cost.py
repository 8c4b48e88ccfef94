"""The host's cost of a collective on a CUDA tensor: ringlet beside torch's NCCL backend.

    python benches/cuda_host_cost.py [--ranks 2]

Both backends run in the same processes and take turns. A round times a burst of calls on the host
alone, then lets the GPU catch up and checks the answer, so no call waits for a full queue. Ranks
share a GPU if there are too few, which slows the GPU's side and not the host's.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import ringlet  # noqa: F401  (torch 2.11 has no entry point to find it by)

BURST = 40
COUNT = 256
AVERAGES = {"median": statistics.median, "mean": statistics.fmean}

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

Case = Callable[[torch.Tensor, torch.Tensor, dist.ProcessGroup], object]
MAX = dist.ReduceOp.MAX

# Each starts from tensors that are 1 on the last rank and 0 elsewhere, and leaves a 1 at the end of
# one of them on every rank.
CASES: dict[str, Case] = {
    "all_reduce": lambda part, whole, group: dist.all_reduce(part, MAX, group),
    "all_reduce, async, wait()": lambda part, whole, group: dist.all_reduce(
        part, MAX, group, async_op=True
    ).wait(),
    "all_reduce, async, get_future()": lambda part, whole, group: (
        dist.all_reduce(part, MAX, group, async_op=True).get_future().wait()
    ),
    "all_gather_single": lambda part, whole, group: all_gather_single(whole, part, group),
    "reduce_scatter_single": lambda part, whole, group: reduce_scatter_single(
        part, whole, MAX, group
    ),
    "broadcast": lambda part, whole, group: dist.broadcast(part, group.size() - 1, group),
}


def burst(case: Case, group: dist.ProcessGroup) -> list[float]:
    """The microseconds that each call took."""
    start = float(group.rank() == group.size() - 1)
    part, whole = (torch.full((COUNT * n,), start, device="cuda") for n in (1, group.size()))
    torch.cuda.synchronize()
    clock = [time.perf_counter()]
    for _ in range(BURST):
        case(part, whole, group)
        clock.append(time.perf_counter())
    torch.cuda.synchronize()
    assert part.min().item() == 1 or whole[-COUNT:].min().item() == 1
    return [(end - start) * 1e6 for start, end in itertools.pairwise(clock)]


def run_rank(rank: int, size: int, rounds: int, store_file: str) -> None:
    gpus = torch.cuda.device_count()
    if gpus < size:
        # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("ringlet", f"file://{store_file}", rank=rank, world_size=size)
    groups = [dist.new_group(backend="nccl"), dist.new_group(backend="ringlet")]
    if rank == 0:
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        print(f"{size} ranks on {min(gpus, size)} x {torch.cuda.get_device_name()}", end=", ")
        print(f"torch {torch.__version__}, NCCL {nccl}; us a call on rank 0")
        print(
            f"{'':32}", *(f"{f'{kind}: nccl':>14}{'ringlet':>9}{'ratio':>7}" for kind in AVERAGES)
        )
    for name, case in CASES.items():
        times = [[burst(case, group) for group in groups] for _ in range(1 + rounds)]
        theirs, ours = ([*itertools.chain(*bursts)] for bursts in zip(*times[1:], strict=True))
        pairs = [(average(theirs), average(ours)) for average in AVERAGES.values()]
        if rank == 0:
            print(f"{name:32}", *(f"{a:14.1f}{b:9.1f}{b / a:7.2f}" for a, b in pairs), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if torch.cuda.device_count() == 0:
        sys.exit("this benchmark needs a GPU")
    with tempfile.TemporaryDirectory() as folder:
        shared = options.ranks, options.rounds, f"{folder}/store_file"
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run_rank, args=(r, *shared)) for r in range(options.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()

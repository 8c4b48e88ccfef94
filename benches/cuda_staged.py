"""An all_reduce of CUDA tensors among ranks that share a GPU: ringlet beside Gloo.

    torchrun --standalone --nproc-per-node 2 benches/cuda_staged.py

Both backends run in the same processes and take turns. A round starts one call or several, waits
for the GPU, and checks the answers. Several at once are what DDP's buckets are.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist


def milliseconds(tensors: list[torch.Tensor], group: dist.ProcessGroup) -> float:
    for tensor in tensors:
        tensor.fill_(1)[-1].item()
    dist.barrier(group)
    start = time.perf_counter()
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]:
        work.wait()
    tensors[-1][-1].item()
    took = time.perf_counter() - start
    assert all(bool((tensor == group.size()).all()) for tensor in tensors)
    return took * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    dist.init_process_group("ringlet")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    if dist.get_rank() == 0:
        print(f"{'KiB':>8}{'calls':>7}{'Gloo, ms':>11}{'ringlet':>9}{'ratio':>7}")
    for kib, calls in [(1, 1), (1024, 1), (65_536, 1), (25_600, 8)]:
        tensors = [torch.empty(kib * 256, device=options.device) for _ in range(calls)]
        rounds = [[milliseconds(tensors, it) for it in groups] for _ in range(1 + options.rounds)]
        theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
        if dist.get_rank() == 0:
            print(f"{kib:8}{calls:7}{theirs:11.2f}{ours:9.2f}{ours / theirs:7.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Train on four ranks, lose one, and finish on the other three.

    python examples/survive.py

It starts its own ranks, because torchrun stops all workers when one dies.
"""

import multiprocessing
import os
import signal
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringlet

RANKS, STEPS = 4, 60
VICTIM, FATAL_STEP = 2, 20


def train(model: torch.nn.Module, group: dist.ProcessGroup, progress: torch.Tensor) -> float:
    # Survivors may have failed a step apart. All take the step and, through DDP, the weights of
    # the group's first rank. A failed call leaves gradients undefined, but no weight changed.
    dist.broadcast(progress, group=group, group_src=0)
    replica = DistributedDataParallel(model, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        if (dist.get_rank(), progress) == (VICTIM, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(32, 8)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(replica(inputs), inputs.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        progress += 1
        if progress >= STEPS:
            return loss.item()


def main(rank: int, address: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("ringlet", init_method=address, rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    model, group, progress = torch.nn.Linear(8, 1), dist.group.WORLD, torch.tensor(0)
    while True:
        try:
            loss = train(model, group, progress)
            break
        except RuntimeError:
            # DDP's backward pass drops the error's type, and the group's status keeps it.
            error = ringlet.status(group).error
            if not isinstance(error, ringlet.PeerLostError):
                raise
        group = ringlet.shrink(group)
        if group.rank() == 0:
            print(f"step {progress}: lost rank {error.ranks[0]}; going on with {group.size()}")
    if group.rank() == 0:
        print(f"step {progress}: ranks {dist.get_process_group_ranks(group)}, loss {loss:.1e}")
    assert loss < 1e-3
    dist.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=main, args=(r, f"file://{folder}/store")) for r in range(RANKS)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    raise SystemExit(any(p.exitcode for rank, p in enumerate(ranks) if rank != VICTIM))

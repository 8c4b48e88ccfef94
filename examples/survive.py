"""Train on four ranks. One is killed on the way, and its replacement joins.

ringlet run -n 4 examples/survive.py
"""

import os
import signal
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringlet

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train(run):  # called again whenever the members change
    rank, size = dist.get_rank(), dist.get_world_size()
    replica = DistributedDataParallel(model)
    for step in run.steps(300):
        batch = torch.randn(48, 8, generator=torch.Generator().manual_seed(step))[rank::size]
        loss = torch.nn.functional.mse_loss(replica(batch), batch.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.03)  # as a larger model would take
        if rank == 0 and step % 50 == 0:
            print(f"step {step}: {size} ranks, loss {loss.item():.1e}", flush=True)
        if (step, rank, size) == (20, 2, 4):
            os.kill(os.getpid(), signal.SIGKILL)


ringlet.run_elastic(train, state={"model": model, "optimizer": optimizer}, min_size=2, timeout=60)

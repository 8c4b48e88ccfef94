"""Trains under torchrun, and checks the losses against one process with the whole batch."""

import copy

import torch
import torch.distributed as dist
from torch import nn


def train(model, inputs, targets):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


if __name__ == "__main__":
    dist.init_process_group("ringlet")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 1024), nn.Tanh(), nn.Linear(1024, 4))
    inputs, targets = torch.randn(8 * size, 512), torch.randn(8 * size, 4)
    expected = train(copy.deepcopy(model), inputs, targets)
    shared = nn.parallel.DistributedDataParallel(model)
    losses = train(shared, inputs[rank::size], targets[rank::size])
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    print(f"rank {rank} of {size} matches", flush=True)
    dist.destroy_process_group()

"""Train a small convolutional network with DistributedDataParallel on ringlet.

    torchrun --nproc-per-node 2 examples/train_ddp.py

The only word that is about ringlet is the backend's name. Rank 0 also trains a copy of the model
on the whole of each batch, and checks that the losses match.
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 40
IMAGES_PER_RANK = 32


def make_batch(step: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy stripes, labelled with which of four directions they run in."""
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(4, (size,), generator=generator)
    angles = (labels * torch.pi / 4).view(-1, 1, 1, 1)
    y, x = torch.meshgrid(torch.arange(16.0), torch.arange(16.0), indexing="ij")
    phases = 2 * torch.pi * torch.rand(size, 1, 1, 1, generator=generator)
    stripes = torch.sin(x * angles.cos() + y * angles.sin() + phases)
    return stripes + torch.randn(stripes.shape, generator=generator), labels


def make_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.GroupNorm(4, 16), nn.GELU()),
        *(nn.Conv2d(16, 32, 3, stride=2), nn.GroupNorm(4, 32), nn.GELU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)),
    )


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


def main() -> None:
    dist.init_process_group("ringlet")
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)  # DDP gives every rank the weights of rank 0
    model = DistributedDataParallel(make_model())
    alone = copy.deepcopy(model.module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer_alone = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)

    for step in range(1, STEPS + 1):
        images, labels = make_batch(step, IMAGES_PER_RANK * world_size)
        loss = train_step(model, optimizer, images[rank::world_size], labels[rank::world_size])
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        if rank == 0:
            expected = train_step(alone, optimizer_alone, images, labels)
            torch.testing.assert_close(loss, expected, rtol=1e-3, atol=1e-4)
            if step == 1 or step % 5 == 0:
                print(f"step {step:2}  loss {loss:.5f}  one process {expected:.5f}")

    if rank == 0:
        print(f"The losses of {world_size} ranks match one process on the whole batch.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

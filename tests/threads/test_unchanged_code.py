"""Code that was written for processes gives the same bits on threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo  # DDP and optimizers load it, which should not happen again in each fork.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch

import ringlet
from harness import World, run_processes
from reference import same_bits
from versions import needs_torch


def random(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def network():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 7))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = random(*parameter.shape, seed=seed)
    return model


def train(model, seed):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for step in range(4):
        optimizer.zero_grad()
        model(random(5, 8, seed=10 * seed + step)).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def ddp(rank):
    return train(DistributedDataParallel(network()), rank)


def ddp_with_power_sgd(rank):
    """Its callbacks start collectives on the default group, from other threads."""
    model = DistributedDataParallel(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, rank)


def fsdp(rank):
    model, mesh = network(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model, rank)


def tensor_parallel(rank):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return train(parallelize_module(network(), init_device_mesh("cpu", (4,)), plan), 0)


def uneven_dtensors(rank):
    """The plan of such a move differs from rank to rank, and torch caches it by mesh."""
    mesh, whole = init_device_mesh("cpu", (2, 2)), random(7, 5, seed=0)
    tensor, results = distribute_tensor(whole, mesh, [Shard(0), Shard(0)]), []
    for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(1)], [Shard(1), Shard(1)]):
        tensor = tensor.redistribute(mesh, placements)
        assert torch.equal(tensor.full_tensor(), whole)
        results.append(tensor.to_local())
    partial = DTensor.from_local(random(6, seed=rank), mesh, [Partial(), Partial()])
    return [*results, partial.redistribute(mesh, [Shard(0), Shard(0)]).to_local()]


def functional_collectives(rank):
    tensor, world = random(4, seed=rank), dist.group.WORLD
    halves, _ = dist.new_subgroups(2)
    results = [
        functional.all_reduce(tensor, "sum", halves),
        functional.all_to_all_single(tensor, None, None, world),
        functional.broadcast(tensor, 3, world),
    ]
    return [result + 0 for result in results]


def on_other_threads(rank):
    def reduced(_=None):
        return functional.all_reduce(torch.tensor([dist.get_rank()]), "sum", "0") + dist.get_rank()

    with ThreadPoolExecutor(1) as pool:
        from_pool = pool.submit(reduced).result()
    return [from_pool, dist.barrier(async_op=True).get_future().then(reduced).wait()]


PROGRAMS = [ddp, fsdp, tensor_parallel, uneven_dtensors, functional_collectives, on_other_threads]


@pytest.mark.parametrize("program", PROGRAMS)
def test_threads_and_processes_agree(program):
    def main(rank):
        return [tensor.detach().clone() for tensor in program(rank)]

    for ours, theirs in zip(World("threads").run(4, main), World().run(4, main), strict=True):
        assert all(same_bits(a, b) for a, b in zip(ours, theirs, strict=True))


def test_callbacks_that_start_collectives_keep_the_ranks_equal():
    # PowerSGD seeds the shared generator, so its numbers need not be those of processes.
    first, *others = World("threads").run(3, ddp_with_power_sgd)
    assert not same_bits(first[0], network()[0].weight)
    assert all(same_bits(a, b) for other in others for a, b in zip(first, other, strict=True))


@needs_torch("2.14", "with no GPU, FakeTensorMode crashes once its first thread has ended")
def test_a_later_world_meets_nothing_of_an_earlier_one():
    def main(_):
        for _ in range(2):
            ringlet.run_threads(4, uneven_dtensors)
            ringlet.run_threads(4, tensor_parallel)
            assert not _python_dispatch.is_in_torch_dispatch_mode()

    run_processes(1, main)

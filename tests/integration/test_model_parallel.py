"""DeviceMesh, DTensor, tensor parallelism and pipelines give the numbers of one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ringlet
from training import ROWS, assert_same_weights, batch, make_model, train


def test_each_dimension_of_a_mesh_is_a_group(world):
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        members = {"outer": [rank % 2, rank % 2 + 2], "inner": [rank & 2, rank | 1]}
        for name, ranks in members.items():
            tensor = torch.tensor([10**rank])
            dist.all_reduce(tensor, group=mesh.get_group(name))
            assert tensor.item() == sum(10**peer for peer in ranks)
            assert set(ringlet.status(mesh.get_group(name)).peers) == set(ranks) - {rank}

    world.run(4, main)


def test_dtensor_moves_between_all_placements(world):
    def main(rank):
        mesh = init_device_mesh("cpu", (3,))
        values = torch.arange(7 * 5.0).view(7, 5)
        placements = (Shard(0), Shard(1), Replicate())
        for source, target in itertools.product(placements, repeat=2):
            spread = distribute_tensor(values + 100 * rank, mesh, [source])
            assert torch.equal(spread.redistribute(mesh, [target]).full_tensor(), values)
        for (op, factor), target in itertools.product({"sum": 6, "avg": 2}.items(), placements):
            partial = DTensor.from_local(values * (rank + 1), mesh, [Partial(op)])
            assert torch.equal(partial.redistribute(mesh, [target]).full_tensor(), factor * values)
        left = distribute_tensor(values, mesh, [Shard(1)])
        assert torch.equal((left @ left.t()).full_tensor(), values @ values.t())

    world.run(3, main)


def split_layers(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_tensor_parallelism(world):
    def main(rank):
        model = split_layers(make_model(), init_device_mesh("cpu", (3,)))
        assert_same_weights(train(model), train(make_model()))

    world.run(3, main)


def test_tensor_parallelism_inside_fsdp2(world):
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        model = fully_shard(split_layers(make_model(), mesh["tensor"]), mesh=mesh["data"])
        assert_same_weights(train(model, rank // 2, 2), train(make_model()))

    world.run(4, main)


@pytest.mark.parametrize(
    ("name", "stages_per_rank"),
    [("GPipe", 1), ("1F1B", 1), ("Interleaved1F1B", 2), ("InterleavedZeroBubble", 2)],
)
def test_pipeline_schedule(world, name, stages_per_rank):
    count, microbatches = 2 * stages_per_rank, 4

    def make_layers():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(count)))

    def main(rank):
        layers, alone, mine = make_layers(), make_layers(), range(rank, count, 2)
        stages = [pipelining.PipelineStage(layers[i], i, count, torch.device("cpu")) for i in mine]
        schedule = getattr(pipelining, f"Schedule{name}")(
            stages if stages_per_rank > 1 else stages[0], microbatches, nn.functional.mse_loss
        )
        inputs, targets = batch(0)[0].contiguous(), torch.ones(ROWS, 8)
        schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
        nn.functional.mse_loss(alone(inputs), targets).backward()
        for i in mine:
            torch.testing.assert_close(layers[i][0].weight.grad, alone[i][0].weight.grad)

    world.run(2, main)

"""ringlet beside torch's own NCCL backend, in the same processes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from reference import all_gather_single, premul_sum, reduce_scatter_single


def on_both(run):
    """What `run(group)` gives on ringlet and on NCCL, from the same random numbers."""
    results = []
    for group in [dist.group.WORLD, on_both.nccl]:
        torch.manual_seed(dist.get_rank())
        results.append(run(group))
        torch.cuda.synchronize()
    return results


@pytest.fixture
def beside_nccl(on_gpus):
    def launch(size):
        def decorate(body):
            @on_gpus(size)
            def _(rig):
                on_both.nccl = dist.new_group(backend="nccl")
                body(rig)

        return decorate

    return launch


@pytest.mark.parametrize("size", [1, 3])
def test_results_have_the_same_bits(beside_nccl, size):
    def collectives(group, dtype, count):
        def new(parts=1):
            return torch.randn(parts * count, device="cuda").to(dtype)

        ops = [ReduceOp.SUM, ReduceOp.AVG, ReduceOp.MAX, ReduceOp.PRODUCT]
        # With one rank, torch 2.11's reduce_scatter leaves the factor out.
        if dtype != torch.bfloat16 and size > 1:
            ops += [premul_sum(0.3), premul_sum(torch.tensor([0.3], device="cuda", dtype=dtype))]
        for op in ops:
            dist.all_reduce(tensor := new(), op, group)
            reduce_scatter_single(part := new(), new(size), op, group)
            yield from [tensor, part]
        dist.reduce(reduced := new(), size - 1, group=group)
        dist.broadcast(spread := new(), size - 1, group)
        all_gather_single(gathered := new(size), new(), group)
        dist.all_gather(listed := [new() for _ in range(size)], new(), group)
        dist.all_to_all_single(swapped := new(size), new(size), group=group)
        yield from [reduced, spread, gathered, *listed, swapped]

    @beside_nccl(size)
    def _(rig):
        for dtype in [torch.float32, torch.bfloat16, torch.float16]:
            for count in [5, 200_003]:
                pair = on_both(lambda group: list(collectives(group, dtype, count)))  # noqa: B023
                for step, (ours, theirs) in enumerate(zip(*pair, strict=True)):
                    assert ours.equal(theirs), (dtype, count, step)


def test_streams_and_futures_order_the_same_way(beside_nccl):
    def pipeline(group):
        """Slow kernels all round, and memory that the allocator reuses at once."""
        outs = []
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in range(9):
                torch.cuda._sleep(5_000_000 * (1 + dist.get_rank()))
                part, out = torch.randn(1 << 16, device="cuda"), torch.zeros(2 << 16, device="cuda")
                work = all_gather_single(out, part, group, async_op=step % 3 > 0)
                del part
                torch.full((1 << 16,), -1.0, device="cuda")
                if step % 3 == 1:
                    work.wait()
                elif step % 3 == 2:
                    out = work.get_future().then(lambda _, out=out: out * 2).wait()
                outs.append(out + 1)
        torch.cuda.synchronize()
        return torch.stack(outs)

    @beside_nccl(2)
    def _(rig):
        ours, theirs = on_both(pipeline)
        assert ours.equal(theirs)


def test_a_large_strided_tensor(on_gpus):
    @on_gpus(2)
    def _(rig):
        grid = torch.arange(3001 * 1003, device="cuda").view(3001, 1003)
        tensor = (grid + rig.rank).t()[::2, 1:]
        dist.all_reduce(tensor)
        assert tensor.equal((2 * grid + 1).t()[::2, 1:])


@pytest.mark.parametrize("wrapper", ["ddp", "ddp with a hook", "fsdp2"])
def test_training_gives_the_same_losses(beside_nccl, wrapper):
    def train(model, group):
        if wrapper == "fsdp2":
            mesh = DeviceMesh.from_group(group, "cuda")
            for module in [model[0], model[3], model]:
                fully_shard(module, mesh=mesh)
        else:
            model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01)
        if wrapper == "ddp with a hook":
            model.register_comm_hook(group, fp16_compress_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(6):
            batch = torch.randn(32, 64, device="cuda")
            loss = (model(batch) - batch[:, :8]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    @beside_nccl(2)
    def _(rig):
        torch.manual_seed(0)
        layers = nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 8)
        model = nn.Sequential(*layers).cuda()
        ours, theirs = on_both(lambda group: list(train(copy.deepcopy(model), group)))
        assert ours == theirs
        assert ours[-1] < ours[0]

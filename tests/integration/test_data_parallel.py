"""DDP, ZeRO and FSDP2 on several ranks end with the weights of one process on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    powerSGD_hook,
    quantization_hooks,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import ringlet
from harness import World
from training import assert_same_weights, backward, batch, make_model, train
from versions import needs_torch


@pytest.mark.parametrize(
    "settings",
    [{}, {"static_graph": True}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 1e-4}],
    ids=["plain", "static graph", "many buckets"],
)
def test_ddp(world, settings):
    def main(rank):
        model = train(DDP(make_model(seed=rank), **settings), rank, 3)
        assert_same_weights(model, train(make_model()))

    world.run(3, main)


def test_ddp_with_parameters_that_some_or_all_ranks_leave_unused(world):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = nn.ModuleList(make_model(seed) for seed in range(3))

        def forward(self, inputs, branch):
            return self.branches[branch](inputs).square().mean()

    def main(rank):
        model, alone = DDP(Branches(), find_unused_parameters=True), Branches()
        for step in range(2):
            model(batch(step, rank, 2)[0], rank).backward()
            for peer in range(2):
                (alone(batch(step, peer, 2)[0], peer) / 2).backward()
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad)

    world.run(2, main)


def test_ddp_accumulates_under_no_sync_and_sends_nothing(world):
    def main(rank):
        model, alone = DDP(make_model()), make_model()
        before = ringlet.status().totals
        with model.no_sync():
            backward(model, 0, rank, 2)
        assert ringlet.status().totals == before
        backward(model, 1, rank, 2)
        backward(alone, 0)
        backward(alone, 1)
        for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, expected.grad)

    world.run(2, main)


def test_ddp_joins_ranks_that_run_out_of_data(world):
    def main(rank):
        model = DDP(make_model())
        with Join([model]):
            train(model, rank, 3, steps=range(2 + rank))
        alone = make_model()
        optimizer = torch.optim.SGD(alone.parameters(), lr=0.3 / 3)
        for step in range(4):
            optimizer.zero_grad()
            for peer in range(max(0, step - 1), 3):
                backward(alone, step, peer, 3)
            optimizer.step()
        assert_same_weights(model, alone)

    world.run(3, main)


def test_ddp_with_sparse_gradients(world):
    def fit(model, rank, size):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for step in range(3):
            words = torch.randint(20, (6, 4), generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            model(words.chunk(size)[rank]).square().mean().backward()
            assert next(model.parameters()).grad.is_sparse
            optimizer.step()
        return model

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.EmbeddingBag(20, 8, sparse=True), nn.Linear(8, 2))

    world.run(3, lambda rank: assert_same_weights(fit(DDP(make()), rank, 3), fit(make(), 0, 1)))


def test_ddp_hooks_that_narrow_the_gradients(world):
    def main(rank):
        hooks = {
            "float16": (default_hooks.fp16_compress_hook, 5e-4),
            "bfloat16": (default_hooks.bf16_compress_hook, 4e-3),
            "float32": (default_hooks.allreduce_hook, 1e-6),
        }
        for dtype, (hook, tolerance) in hooks.items():
            model = DDP(make_model())
            model.register_comm_hook(None, hook)
            train(model, rank, 2)
            assert ringlet.status().recent[-1].dtype == dtype
            assert_same_weights(model, train(make_model()), atol=tolerance, rtol=0)
        model = DDP(make_model())
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        assert_same_weights(train(model, rank, 2), train(make_model()))

    world.run(2, main)


def test_ddp_with_power_sgd(world):
    """PowerSGD is linear in the gradients, so a group of one on the whole batch does the same."""

    def fit(group, rank, size):
        state = powerSGD_hook.PowerSGDState(
            group, matrix_approximation_rank=2, start_powerSGD_iter=2, min_compression_rate=1
        )
        model = DDP(make_model(), process_group=group)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        train(model, rank, size, steps=range(5))
        assert state.compression_stats()[0] > 1
        return model

    def main(rank):
        alone = [dist.new_group([peer], backend="gloo") for peer in range(2)][rank]
        assert_same_weights(fit(None, rank, 2), fit(alone, 0, 1), atol=1e-4, rtol=0)

    world.run(2, main, env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.parametrize(
    ("hook", "make_state"),
    [
        (powerSGD_hook.powerSGD_hook, lambda: powerSGD_hook.PowerSGDState(None, 1, 2)),
        pytest.param(
            quantization_hooks.quantization_pertensor_hook,
            lambda: None,
            marks=needs_torch("2.16", "this hook misreads its futures, over Gloo too"),
        ),
    ],
    ids=["PowerSGD", "quantization"],
)
def test_a_hook_with_rounds_keeps_its_buckets_apart(hook, make_state):
    def and_wait(state, bucket):
        (future := hook(state, bucket)).wait()
        return future

    def fit(rank, each_bucket):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)))
        model = DDP(layers, bucket_cap_mb=0.05)
        model.register_comm_hook(make_state(), each_bucket)
        torch.manual_seed(rank)
        for _ in range(10):
            model(torch.randn(4, 128)).square().sum().backward()
        return [parameter.grad for parameter in layers.parameters()]

    def main(rank):
        torch.testing.assert_close(fit(rank, hook), fit(rank, and_wait), atol=0, rtol=0)

    World().run(2, main)


def test_a_failure_inside_ddp_is_raised_by_backward(world):
    def main(rank):
        model = DDP(make_model())
        if rank == 0:
            with pytest.raises(RuntimeError, match="barrier"):
                backward(model, 0)
        else:
            with pytest.raises(ringlet.MismatchError):
                dist.barrier()

    world.run(2, main)


def test_zero_redundancy_optimizer(world):
    def main(rank):
        alone = make_model()
        adam = torch.optim.Adam(alone.parameters(), lr=0.01)
        train(alone, optimizer=adam)
        for as_views in (False, True):
            model = DDP(make_model())
            zero = ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.Adam, parameters_as_bucket_view=as_views, lr=0.01
            )
            assert_same_weights(train(model, rank, 3, optimizer=zero), alone)
            zero.consolidate_state_dict(to=1)
            if rank == 1:
                torch.testing.assert_close(zero.state_dict()["state"], adam.state_dict()["state"])

    world.run(3, main)


def shard(model, mesh, **settings):
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh, **settings)
    return model


def test_fsdp2_with_uneven_shards_and_mixed_precision(world):
    def main(rank):
        mesh, alone = init_device_mesh("cpu", (3,)), train(make_model())
        assert_same_weights(train(shard(make_model(), mesh), rank, 3), alone)
        narrow = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
        model = train(shard(make_model(), mesh, mp_policy=narrow), rank, 3)
        assert_same_weights(model, alone, atol=0.01, rtol=0)

    world.run(3, main)


def test_fsdp2_replicated_over_shards(world):
    def main(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        assert_same_weights(train(shard(make_model(), mesh), rank, 4), train(make_model()))

    world.run(4, main)

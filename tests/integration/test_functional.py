"""Functional collectives, eager and compiled, and DDP under `torch.compile`."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch.nn.parallel import DistributedDataParallel as DDP

from training import assert_same_weights, make_model, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def data(rank):
    return torch.arange(8.0).view(4, 2) + 10 * rank


def every_collective(tensor, group):
    return [
        functional.all_reduce(tensor * 2, "sum", group) + 1,
        functional.all_reduce(tensor, "avg", group),
        functional.broadcast(tensor, 1, group),
        functional.all_gather_tensor(tensor, 0, group),
        functional.reduce_scatter_tensor(tensor, "max", 0, group),
        functional.all_to_all_single(tensor, None, None, group),
        *functional.all_reduce_coalesced([tensor, -tensor], "sum", group),
        *functional.all_gather_into_tensor_coalesced([tensor, -tensor], group),
        *functional.reduce_scatter_tensor_coalesced([tensor, -tensor], "sum", [0, 0], group),
    ]


def expected_of(rank):
    a, b = data(0), data(1)
    mine = slice(2 * rank, 2 * rank + 2)
    return [
        *(2 * (a + b) + 1, (a + b) / 2, b, torch.cat([a, b]), b[mine]),
        *(torch.cat([a[mine], b[mine]]), a + b, -a - b),
        *(torch.cat([a, b]), -torch.cat([a, b]), (a + b)[mine], -(a + b)[mine]),
    ]


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_functional_collectives(world, compiler):
    def main(rank):
        run = every_collective
        if compiler:
            run = torch.compile(run, backend=compiler, fullgraph=True)
        results = [result + 0 for result in run(data(rank), dist.group.WORLD)]
        torch.testing.assert_close(results, expected_of(rank))

    world.run(2, main)


def test_inductor_compiles_functional_collectives(world):
    def step(tensor):
        total = functional.all_reduce(tensor @ tensor.t(), "sum", dist.group.WORLD)
        return functional.all_gather_tensor(total, 0, dist.group.WORLD)

    def main(rank):
        # This graph needs no generated kernel, so spare the probes of the C++ compiler.
        with torch._inductor.config.patch({"compile_threads": 1, "cpp.vec_isa_ok": False}):
            result = torch.compile(step, fullgraph=True)(data(rank))
        assert torch.equal(result, sum(data(r) @ data(r).t() for r in range(2)).repeat(2, 1))

    world.run(2, main)


def test_gradients_flow_through_collectives(world):
    def main(rank):
        tensor = data(rank).requires_grad_()
        differentiable.all_reduce(tensor).square().sum().backward()
        assert torch.equal(tensor.grad, 4 * (data(0) + data(1)))
        tensor.grad = None
        (torch.stack(differentiable.all_gather(tensor)).sum() * (rank + 1)).backward()
        assert torch.equal(tensor.grad, torch.full((4, 2), 3.0))

    world.run(2, main)


@pytest.mark.parametrize("order", ["outside", "inside"])
def test_compiled_ddp(world, order):
    def main(rank):
        if order == "outside":
            model = torch.compile(DDP(make_model()), backend="aot_eager")
        else:
            model = DDP(torch.compile(make_model(), backend="aot_eager"))
        assert_same_weights(train(model, rank, 2), train(make_model()))

    world.run(2, main)


def test_works_and_messages_between_compiled_graphs(world):
    def step(tensor, inbox):
        tensor = tensor * 2
        dist.all_reduce(tensor, async_op=True).wait()
        work = dist.isend(tensor + dist.get_rank(), 1 - dist.get_rank())
        dist.recv(inbox)
        work.wait()
        dist.barrier()
        return inbox + 1

    def main(rank):
        result = torch.compile(step, backend="eager")(data(rank), torch.empty(4, 2))
        assert torch.equal(result, 2 * (data(0) + data(1)) + 2 - rank)

    world.run(2, main)

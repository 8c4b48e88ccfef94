"""A ProcessGroup's own methods, in every overload, and with every kind of tensor."""

import importlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp

import ringlet
from versions import needs_dispatcher

MINUTE = timedelta(minutes=1)


def outputs(work):
    assert work.wait()
    assert work.is_completed()
    assert len(work.get_future().wait()) == len(work.result())
    return torch.cat(work.result()).tolist()


def test_convenience_overloads(world):
    def main(rank):
        group = dist.group.WORLD

        def mine(count=1):
            return torch.full((count,), rank + 1)

        def pair():
            return [mine(), mine()]

        assert outputs(group.allreduce(mine())) == outputs(group.allreduce([mine()])) == [3]
        assert outputs(group.allreduce(mine(), ReduceOp.MAX)) == [2]
        assert outputs(group.allreduce([mine()], ReduceOp(ReduceOp.MIN), MINUTE)) == [1]
        assert outputs(group.allreduce((mine(),), dist.AllreduceOptions())) == [3]
        assert outputs(group.allreduce_coalesced(pair())) == [3, 3]
        assert outputs(group.allreduce_coalesced(pair(), dist.AllreduceOptions())) == [3, 3]
        assert outputs(group.broadcast(mine(), 1)) == [2]
        assert (
            outputs(group.broadcast([mine()])) == outputs(group.broadcast(mine(), 0, None)) == [1]
        )
        assert outputs(group.reduce(mine(), 1)) == [3 if rank else 1]
        assert outputs(group.reduce(mine(), 0, ReduceOp.MAX, MINUTE)) == [2]
        assert outputs(group.allgather(pair(), mine())) == [1, 2]
        assert outputs(group.allgather(pair(), mine(), MINUTE)) == [1, 2]
        assert outputs(group.allgather([pair()], [mine()])) == [1, 2]
        assert outputs(group._allgather_base(mine(2), mine())) == [1, 2]
        group.gather(parts := pair() if rank else [], mine(), 1).wait()
        assert parts == ([1, 2] if rank else [])
        assert outputs(group.scatter(mine(), pair() if rank else [], 1)) == [2]
        assert outputs(group.reduce_scatter(mine(), pair())) == [3]
        assert outputs(group.reduce_scatter(mine(), pair(), ReduceOp.MAX)) == [2]
        assert outputs(group._reduce_scatter_base(mine(), mine(2))) == [3]
        assert outputs(group.alltoall(pair(), pair())) == [1, 2]
        assert outputs(group.alltoall_base(mine(2), mine(2), [], [])) == [1, 2]
        assert outputs(group.alltoall_base(mine(2), mine(2), [1, 1], [], MINUTE)) == [1, 2]
        assert group.barrier().wait()
        assert group.barrier(MINUTE).wait()

    world.run(2, main)


def test_keyword_calls(world):
    def main(rank):
        group = dist.group.WORLD

        def mine(count=1):
            return torch.full((count,), rank + 1)

        blocking = dist.AllreduceOptions()
        blocking.asyncOp = False
        work = group.allreduce(tensors=[tensor := mine()], opts=blocking)
        assert (work is None or work.wait(), tensor.item()) == (True, 3)
        assert outputs(group.allreduce(tensor=mine(), op=ReduceOp.MAX, timeout=MINUTE)) == [2]
        assert outputs(group.broadcast(mine(), root=1)) == [2]
        work = group.allgather(output_tensors=[mine(), mine()], input_tensor=mine())
        assert outputs(work) == [1, 2]
        assert outputs(group._allgather_base(input=mine(), output=mine(2))) == [1, 2]
        assert outputs(group._reduce_scatter_base(mine(), inputTensor=mine(2))) == [3]
        sent = group.send([mine()], dstRank=1 - rank, tag=7)
        assert outputs(group.recv(tensors=[mine()], srcRank=1 - rank, tag=7)) == [2 - rank]
        assert sent.wait()
        assert group.barrier(timeout=MINUTE).wait()
        for call in (lambda: group.allreduce(), lambda: group.allreduce(mine(), tag=1)):
            with pytest.raises(TypeError):
                call()

    world.run(2, main)


def test_an_overload_keeps_its_timeout_and_the_kind_of_its_error(world):
    def main(rank):
        group = dist.new_group()
        with pytest.raises(ValueError, match="src"):
            group.broadcast(torch.ones(1), 5)
        if rank == 0:
            with pytest.raises(ringlet.PeerTimeoutError):
                group.allreduce(torch.ones(1), timeout=timedelta(seconds=0.2)).wait()
        dist.barrier()

    world.run(2, main, timeout=600)


class Tagged(torch.Tensor):
    """A subclass that has storage of its own."""


def test_parameters_subclasses_and_pending_results(world):
    def main(rank):
        with torch.inference_mode():
            frozen = torch.ones(2)
        for tensor in (
            torch.nn.Parameter(torch.ones(2)),
            torch.ones(2).as_subclass(Tagged),
            frozen,
        ):
            dist.all_reduce(tensor)
            dist.broadcast(tensor, 0, async_op=True).wait()
            assert tensor.tolist() == [2, 2]
        pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        assert isinstance(pending, functional.AsyncCollectiveTensor)
        dist.all_gather(parts := [torch.empty(2), torch.empty(2)], pending)
        assert torch.cat(parts).tolist() == [2] * 4
        pending = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        dist.all_reduce(pending)
        assert pending.tolist() == [4, 4]
        tagged = torch.full((2,), rank + 1.0).as_subclass(Tagged)
        dist.send(tagged, 0) if rank else dist.recv(tagged)
        assert tagged.tolist() == [2, 2]

    world.run(2, main)


@needs_dispatcher
def test_a_fake_tensor_sends_nothing(world):
    importlib.import_module("torch.distributed._tools.fake_collectives")

    def main(rank):
        with FakeTensorMode():
            dist.all_reduce(torch.ones(3 + rank))
        assert ringlet.status().totals == {}

    world.run(2, main)

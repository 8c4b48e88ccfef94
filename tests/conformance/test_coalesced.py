"""The coalesced forms: the results of a loop, from one exchange for each element type."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import ringlet
from reference import all_gather_single, premul_sum, reduce_scatter_single

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SIZE = 3
SHAPES = [(), (0,), (5,), (3, 7), (70_001,)]


def data(rank, shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return [torch.randint(-20, 20, shape, generator=generator).to(dtype) for shape in shapes]


def by_tensor(*how):
    """For each of `data`'s tensors, every rank's, stacked."""
    every = [data(rank, *how) for rank in range(SIZE)]
    return [torch.stack(tensors) for tensors in zip(*every, strict=True)]


def exchanges():
    return {name: total.calls for name, total in ringlet.status().totals.items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_all_reduce_coalesced(world):
    def main(rank):
        ops = [
            (ReduceOp.SUM, lambda stack: stack.sum(0)),
            (ReduceOp.MAX, lambda stack: stack.amax(0)),
            (premul_sum(0.5), lambda stack: stack.sum(0) / 2),
        ]
        for op, combine in ops:
            tensors = data(rank)
            tensors[3] = tensors[3].t().contiguous().t()
            dist.all_reduce_coalesced(tensors, op)
            assert_equal(tensors, [combine(stack) for stack in by_tensor()])
        future = dist.all_reduce_coalesced(data(rank), async_op=True)
        assert_equal(future.wait(), [stack.sum(0) for stack in by_tensor()])
        assert exchanges() == {"all_reduce": 4}

    world.run(SIZE, main)


def test_all_gather_coalesced(world):
    def main(rank):
        outputs = [[torch.empty(shape) for shape in SHAPES] for _ in range(SIZE)]
        dist.all_gather_coalesced(outputs, data(rank))
        assert_equal(outputs, [data(peer) for peer in range(SIZE)])
        assert exchanges() == {"all_gather": 1}

    world.run(SIZE, main)


def test_the_coalescing_manager(world):
    shapes = [(SIZE, *shape) for shape in SHAPES]

    def coalesced(call, *columns, **how):
        with dist._coalescing_manager(**how) as manager:
            for arguments in zip(*columns, strict=True):
                call(*arguments)
        manager.wait()
        return columns[0]

    def main(rank):
        cpu = torch.device("cpu")
        for how in ({}, {"async_ops": True}, {"device": cpu}, {"device": cpu, "async_ops": True}):
            sums = coalesced(dist.all_reduce, data(rank), **how)
            assert_equal(sums, [stack.sum(0) for stack in by_tensor()])
            stacks = [torch.empty(shape) for shape in shapes]
            assert_equal(coalesced(all_gather_single, stacks, data(rank), **how), by_tensor())
            parts = [torch.empty(shape) for shape in SHAPES]
            coalesced(reduce_scatter_single, parts, data(rank, shapes), **how)
            assert_equal(parts, [stack.sum(0)[rank] for stack in by_tensor(shapes)])
        assert exchanges() == {"all_reduce": 4, "all_gather": 4, "reduce_scatter": 4}

    world.run(SIZE, main)


def test_the_manager_waits_for_calls_that_it_cannot_join(world):
    def main(rank):
        tensors, inbox = data(rank), torch.empty(1)
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            for tensor in tensors:
                dist.broadcast(tensor, 1, async_op=True)
            dist.irecv(inbox, (rank - 1) % SIZE)
            dist.isend(torch.tensor([float(rank)]), (rank + 1) % SIZE)
        manager.wait()
        assert_equal(tensors, data(1))
        assert inbox.item() == (rank - 1) % SIZE

    world.run(SIZE, main)


def test_several_types_take_one_exchange_each(world):
    def main(rank):
        dtypes = [torch.float32, torch.int64, torch.float32, torch.bfloat16, torch.int64]
        tensors = [torch.full((3,), rank + 1, dtype=dtype) for dtype in dtypes]
        dist.group.WORLD.allreduce_coalesced(tensors, dist.AllreduceCoalescedOptions()).wait()
        assert_equal(tensors, [torch.full((3,), 6, dtype=dtype) for dtype in dtypes])
        assert exchanges() == {"all_reduce": 3}

    world.run(SIZE, main)


def test_a_bad_list_is_refused_whole(world):
    def main(rank):
        tensor = torch.ones(4)
        with pytest.raises(ValueError, match="overlap"):
            dist.all_gather_coalesced([[tensor]] * SIZE, [tensor.clone()])
        with pytest.raises(TypeError, match="dense"):
            dist.all_reduce_coalesced([tensor, tensor.to_sparse()])
        with pytest.raises(ValueError, match="entries"):
            dist.all_gather_coalesced([[tensor.clone()] for _ in range(SIZE)], [tensor, tensor])
        assert dist.group.WORLD.allreduce_coalesced([], dist.AllreduceCoalescedOptions()).wait()
        dist.all_reduce(tensor)
        assert tensor.tolist() == [SIZE] * 4

    world.run(SIZE, main)


def test_the_same_total_cut_differently_is_a_mismatch(world):
    def main(rank):
        with pytest.raises(ringlet.MismatchError) as caught:
            dist.all_reduce_coalesced([torch.ones(n) for n in ((2, 3) if rank else (3, 2))])
        assert caught.value.ranks == [0]

    world.run(SIZE, main)


def test_a_rank_with_one_more_type_is_a_mismatch(world):
    def main(rank):
        tensors = [torch.ones(2), torch.ones(2, dtype=torch.int32)][: 1 if rank else 2]
        with pytest.raises(ringlet.MismatchError) as caught:
            dist.group.WORLD.allreduce_coalesced(tensors, dist.AllreduceCoalescedOptions()).wait()
        assert caught.value.ranks == [0]

    world.run(SIZE, main, timeout=10)

"""Small inputs with their right answers. Each stands for a kind of fault."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from reference import all_gather_single, premul_sum, reduce_scatter_single, same_bits


def reduced(tensor, op=ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor


def test_a_column_is_reduced_and_the_rest_untouched(world):
    def main(rank):
        grid = torch.arange(12.0).view(3, 4)
        dist.all_reduce(grid[:, 1])
        assert grid.tolist() == [[0, 2, 2, 3], [4, 10, 6, 7], [8, 18, 10, 11]]

    world.run(2, main)


def test_min_and_max_keep_nan_whoever_holds_it(world):
    def main(rank):
        for op in (ReduceOp.MIN, ReduceOp.MAX):
            for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
                tensor = torch.ones(4, dtype=dtype)
                tensor[rank] = torch.nan
                assert reduced(tensor, op).isnan().tolist() == [True, True, True, False]

    world.run(3, main)


@pytest.mark.parametrize("size", [2, 5])
def test_float16_average_does_not_overflow(world, size):
    def main(rank):
        for count in (1, 300_000):
            tensor = torch.full((count,), 40000, dtype=torch.float16)
            assert reduced(tensor, ReduceOp.AVG).unique().tolist() == [40000]

    world.run(size, main)


def test_bfloat16_is_added_in_float32_and_rounded_once(world):
    if not world.is_one_host:
        pytest.skip("between hosts it may round twice")
    inputs = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)).bfloat16()
    a, b, c, d = inputs.float()
    for result in world.run(4, lambda rank: reduced(inputs[rank].clone())):
        assert same_bits(result, (a + b + c + d).bfloat16())


def test_bits_do_not_depend_on_the_size(world):
    if not world.is_one_host:
        pytest.skip("between hosts the order depends on the size")

    def main(rank):
        many = torch.randn(2_000_000, generator=torch.Generator().manual_seed(rank))
        assert same_bits(reduced(many[:50].clone()), reduced(many)[:50])

    world.run(3, main)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bits_are_equal_on_all_ranks_and_in_every_run(world, dtype):
    def main(rank):
        data = torch.randn(300_000, generator=torch.Generator().manual_seed(rank)).to(dtype)
        return torch.cat([reduced(data[:77].clone()), reduced(data)])

    first, *others = world.run(5, main) + world.run(5, main)
    assert all(same_bits(first, other) for other in others)


def test_async_calls_on_one_tensor_run_in_order(world):
    def main(rank):
        for tensor in (torch.ones(100_000), torch.ones(300, 300).t()):
            works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
            works[-1].wait()
            assert all(work.is_completed() for work in works)
            assert tensor.unique().tolist() == [8]

    world.run(2, main)


def test_reduce_leaves_the_other_ranks_alone(world):
    def main(rank):
        for count in (3, 300_000):
            tensor = torch.full((count,), rank + 1.0)
            dist.reduce(tensor, dst=1)
            assert tensor.unique().tolist() == [6 if rank == 1 else rank + 1]

    world.run(3, main)


def test_premul_sum_with_any_factor_and_any_copy_of_the_op(world):
    def main(rank):
        for factor in (0.5, torch.tensor([0.5]), torch.tensor(0.5, dtype=torch.bfloat16)):
            op = premul_sum(factor)
            for twin in (op, copy.copy(op), copy.deepcopy(op), pickle.loads(pickle.dumps(op))):
                assert reduced(torch.tensor([3.0], dtype=torch.bfloat16), twin).item() == 3.0
        assert reduced(torch.tensor([3.0]), premul_sum(rank + 1.0)).item() == 9.0

    world.run(2, main)


@pytest.mark.host_memory("a factor on the host is read at once")
def test_a_tensor_factor_is_read_when_the_call_runs(world):
    def main(rank):
        factor, tensor = torch.ones(1), torch.ones(2)
        op = premul_sum(factor)
        dist.all_reduce(factor, async_op=True)
        dist.all_reduce(tensor, op, async_op=True).wait()
        assert tensor.tolist() == [4, 4]

    world.run(2, main)


@pytest.mark.cpu_engine("NCCL refuses most of them too")
def test_types_that_gloo_refuses(world):
    def main(rank):
        wide = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
        for dtype in (*wide, torch.float8_e4m3fn, torch.float8_e5m2):
            assert reduced(torch.tensor([1, 3]).to(dtype)).float().tolist() == [2, 6], dtype

    world.run(2, main)


def test_integer_and_bool_arithmetic(world):
    def main(rank):
        assert reduced(torch.tensor([100], dtype=torch.int8)).item() == -56
        assert reduced(torch.tensor([-3 - rank, 3 + rank]), ReduceOp.AVG).tolist() == [-3, 3]
        flags = [True, rank == 0, False]
        assert reduced(torch.tensor(flags)).tolist() == [True, True, False]
        assert reduced(torch.tensor(flags), ReduceOp.PRODUCT).tolist() == [True, False, False]

    world.run(2, main)


def test_all_gather_of_0_5_and_10_elements(world):
    def main(rank):
        parts = [torch.empty(5 * peer) for peer in range(3)]
        dist.all_gather(parts, torch.full((5 * rank,), float(rank)))
        assert [part.tolist() for part in parts] == [[], [1] * 5, [2] * 10]

    world.run(3, main)


def test_an_output_may_contain_the_input(world):
    def main(rank):
        count = 70_000
        whole = torch.zeros(3, count)
        all_gather_single(whole, whole[rank].fill_(rank + 1))
        assert whole.amin(1).tolist() == whole.amax(1).tolist() == [1, 2, 3]
        reduce_scatter_single(whole[rank], whole.view(-1))
        assert whole[rank].unique().tolist() == [3 * (rank + 1)]

    world.run(3, main)


def test_an_input_may_overlap_the_output_anywhere(world):
    def main(rank):
        count = 70_000
        ramp = torch.arange(count, dtype=torch.int32)
        whole = torch.zeros(3 * count, dtype=torch.int32)
        all_gather_single(whole, whole[5 : 5 + count].copy_(ramp + rank))
        assert torch.equal(whole, torch.cat([ramp, ramp + 1, ramp + 2]))
        whole += 10 * rank
        dist.all_to_all_single(whole, whole)
        assert torch.equal(whole, torch.cat([ramp + rank + 10 * peer for peer in range(3)]))

    world.run(3, main)


def test_lazy_views_are_read_and_written_as_their_values(world):
    def main(rank):
        stored = torch.tensor([1 + 2j, 3 + 4j])
        dist.all_reduce(stored.conj().imag if rank == 0 else stored.imag, ReduceOp.MAX)
        assert stored.imag.tolist() == ([-2, -4] if rank == 0 else [2, 4])
        stored = torch.tensor([1 + 2j])
        dist.reduce(stored.conj(), dst=0) if rank == 0 else dist.reduce(stored * 3, dst=0)
        assert stored.item() == (4 - 4j if rank == 0 else 1 + 2j)

    world.run(2, main)


def test_memory_formats_may_differ_between_ranks(world):
    def main(rank):
        values = torch.arange(2 * 3 * 4 * 5.0).view(2, 3, 4, 5)
        layout = torch.channels_last if rank else torch.contiguous_format
        assert torch.equal(reduced(values.clone(memory_format=layout)), 2 * values)

    world.run(2, main)


def test_any_dtype_can_be_moved(world):
    def main(rank):
        for dtype in (torch.bits16, torch.float4_e2m1fn_x2, torch.uint4, torch.bits1x8):
            raw = torch.full((8,), rank + 1, dtype=torch.uint8)
            dist.broadcast(raw.view(dtype)[::2], src=1)
            assert (raw == 2).sum() == (8 if rank else 4), dtype

    world.run(2, main)

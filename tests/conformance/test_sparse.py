"""all_reduce of sparse COO tensors gives what the dense tensors would."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import ringlet
from reference import reduce, same_bits

pytestmark = pytest.mark.host_memory("the stand-in cannot hold a sparse tensor")

SIZE = 3


def entries(rank, count, dtype=torch.float32, shape=(6, 5), sparse_dims=2):
    """`count` entries, some of them at the same place."""
    generator = torch.Generator().manual_seed(rank)
    places = [torch.randint(n, (count,), generator=generator) for n in shape[:sparse_dims]]
    values = torch.randint(-4, 5, (count, *shape[sparse_dims:]), generator=generator).to(dtype)
    return torch.sparse_coo_tensor(torch.stack(places), values, shape, check_invariants=True)


def check(rank, make, op="SUM"):
    tensor = make(rank)
    dist.all_reduce(tensor, getattr(ReduceOp, op))
    assert tensor.is_coalesced()
    expected = reduce(op, [make(peer).to_dense() for peer in range(SIZE)], None)
    torch.testing.assert_close(tensor.to_dense(), expected, rtol=0, atol=0)


def test_any_number_of_entries_on_each_rank(world):
    def main(rank):
        for counts in ((0, 0, 0), (0, 9, 0), (1, 40, 7)):
            check(rank, lambda peer, counts=counts: entries(peer, counts[peer]))
        check(rank, lambda peer: entries(peer, 3000 * peer, shape=(9000, 33), sparse_dims=1))
        check(rank, lambda peer: entries(peer, 4, shape=(3, 4, 0)))

    world.run(SIZE, main)


def test_sum_and_average_of_each_type(world):
    def main(rank):
        floats = (torch.float64, torch.float16, torch.bfloat16, torch.complex64)
        for dtype in (*floats, torch.int8, torch.int64):
            for op in ("SUM", "AVG"):
                check(rank, lambda peer, dtype=dtype: entries(peer, 11, dtype), op)
        check(rank, lambda peer: entries(peer, 11, torch.bool))

    world.run(SIZE, main)


def test_every_rank_gets_the_same_bits(world):
    def main(rank):
        dense = torch.randn(2000, generator=torch.Generator().manual_seed(rank))
        dist.all_reduce(tensor := dense.to_sparse())
        return tensor.to_dense()

    first, *others = world.run(4, main)
    assert all(same_bits(first, other) for other in others)


def test_async_calls_on_one_tensor_run_in_order_with_dense_ones(world):
    def main(rank):
        tensor, dense = torch.eye(3).to_sparse(), torch.ones(1)
        works = [dist.all_reduce(t, async_op=True) for t in (tensor, dense, tensor, dense)]
        [result] = works[2].get_future().wait()
        assert all(work.wait() for work in works)
        assert torch.equal(result.to_dense(), 9 * torch.eye(3))
        assert (torch.equal(tensor.to_dense(), 9 * torch.eye(3)), dense.item()) == (True, 9)

    world.run(SIZE, main)


def test_what_has_no_sparse_meaning_is_refused(world):
    def main(rank):
        tensor = entries(rank, 3)
        with pytest.raises(TypeError, match="SUM or AVG"):
            dist.all_reduce(tensor, ReduceOp.MAX)
        with pytest.raises(TypeError, match="AVG"):
            dist.all_reduce(entries(rank, 3, torch.bool), ReduceOp.AVG)
        with pytest.raises(TypeError, match="to_dense"):
            dist.broadcast(tensor, 0)
        with pytest.raises(TypeError, match="to_dense"):
            dist.all_reduce(tensor.to_sparse_csr())
        check(rank, lambda peer: entries(peer, 3))

    world.run(SIZE, main)


@pytest.mark.parametrize(
    "odd_one",
    [
        lambda: entries(2, 3, shape=(5, 6)),
        lambda: entries(2, 3, torch.int32),
        lambda: entries(2, 3, sparse_dims=1),
        lambda: torch.ones(6, 5),
    ],
    ids=["shape", "type", "sparse dimensions", "dense"],
)
def test_ranks_that_disagree_are_told(world, odd_one):
    def main(rank):
        with pytest.raises(ringlet.MismatchError) as caught:
            dist.all_reduce(odd_one() if rank == 2 else entries(rank, 3))
        assert caught.value.ranks == [2]

    world.run(SIZE, main)


def test_a_complex_tensor_that_torch_hides_is_refused_and_not_left_as_it_was(world):
    def main(rank):
        with torch.inference_mode(), pytest.raises(ValueError, match="inference mode"):
            dist.all_reduce((torch.ones(2) * 1j).to_sparse())

    world.run(2, main)

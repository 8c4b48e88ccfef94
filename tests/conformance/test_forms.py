"""The shapes that one collective can be called in: stacked, concatenated and uneven."""

import pytest
import torch
import torch.distributed as dist

import ringlet
from reference import all_gather_single, reduce_scatter_single

SIZE = 3


def block(source, target, *shape):
    return torch.arange(torch.Size(shape).numel()).view(shape) + 1000 * source + 100 * target


def exchanges():
    return {name: total.calls for name, total in ringlet.status().totals.items()}


def test_all_gather_and_reduce_scatter_stacked_or_concatenated(world):
    def main(rank):
        stack = torch.stack([block(peer, 0, 2, 4) for peer in range(SIZE)])
        for expected in (stack, stack.view(-1, 4), stack.view(-1)):
            all_gather_single(output := torch.empty_like(expected), stack[rank])
            assert torch.equal(output, expected)
            reduce_scatter_single(output := torch.empty_like(stack[0]), expected * (rank + 1))
            assert torch.equal(output, 6 * stack[rank])
        strided = torch.empty(4, 2, SIZE, dtype=torch.int64).permute(2, 1, 0)
        all_gather_single(strided, stack[rank])
        assert torch.equal(strided, stack)
        all_gather_single(scalars := torch.empty(SIZE), torch.tensor(float(rank)))
        assert scalars.tolist() == [0, 1, 2]
        assert exchanges() == {"all_gather": 5, "reduce_scatter": 3}

    world.run(SIZE, main)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
def test_gather_single(world):
    def main(rank):
        stack = torch.stack([block(peer, 0, 2, 20_000) for peer in range(SIZE)])
        for root, expected in enumerate((stack, stack.view(-1, 20_000), stack.view(-1))):
            output = torch.empty_like(expected) if rank == root else None
            dist.gather_single(stack[rank], output, root, async_op=True).wait()
            assert rank != root or torch.equal(output, expected)
        assert exchanges() == {"gather": 3}
        with pytest.raises(ValueError, match="gather_tensor"):
            dist.gather_single(torch.ones(2), torch.ones(5), rank)

    world.run(SIZE, main)


@pytest.mark.parametrize("width", [2, 9001])
def test_uneven_all_to_all_single(world, width):
    def rows(source, target):
        """Rank 0 sends nothing, and nobody sends to rank 2 but itself."""
        return 0 if source == 0 or (target == 2 != source) else source + 2 * target

    def main(rank):
        sent = [block(rank, peer, rows(rank, peer), width) for peer in range(SIZE)]
        expected = [block(peer, rank, rows(peer, rank), width) for peer in range(SIZE)]
        splits = [len(part) for part in expected], [len(part) for part in sent]
        for output in (torch.cat(expected) * 0, torch.cat(expected).t().contiguous().t() * 0):
            dist.all_to_all_single(output, torch.cat(sent), *splits)
            assert torch.equal(output, torch.cat(expected))
        dist.all_to_all(parts := [part * 0 for part in expected], sent)
        torch.testing.assert_close(parts, expected)
        assert exchanges() == {"all_to_all": 3}

    world.run(SIZE, main)


def test_splits_on_one_side_only(world):
    def main(rank):
        sent = torch.cat([block(rank, peer, peer + 1) for peer in range(SIZE)])
        expected = torch.cat([block(peer, rank, rank + 1) for peer in range(SIZE)])
        dist.all_to_all_single(output := expected * 0, sent, None, [1, 2, 3])
        assert torch.equal(output, expected)
        dist.all_to_all_single(returned := sent * 0, output, [1, 2, 3], None)
        assert torch.equal(returned, sent)

    world.run(SIZE, main)


def test_uneven_gather_scatter_and_reduce_scatter(world):
    def main(rank):
        parts = [block(peer, 0, count) for peer, count in enumerate((50_000, 0, 3))]
        gathered = [part * 0 for part in parts] if rank == 1 else None
        dist.gather(parts[rank], gathered, 1)
        torch.testing.assert_close(gathered, parts if rank == 1 else None)
        dist.scatter(mine := parts[rank] * 0, gathered, 1)
        assert torch.equal(mine, parts[rank])
        dist.reduce_scatter(mine, [part * (rank + 1) for part in parts])
        assert torch.equal(mine, 6 * parts[rank])
        assert exchanges() == {"gather": 1, "scatter": 1, "reduce_scatter": 1}

    world.run(SIZE, main)

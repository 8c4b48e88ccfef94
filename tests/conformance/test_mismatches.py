"""Ranks that disagree are all told so, in that call."""

import pickle
import re

import pytest
import torch.distributed as dist
from torch import ones
from torch.distributed import ReduceOp

import ringlet


def gather(odd):
    parts = [ones(8) for _ in range(4)] if dist.get_rank() == 0 else None
    dist.gather(ones(8 + odd), parts, 0)


def scatter(odd):
    parts = [ones(8) for _ in range(4)] if dist.get_rank() == 0 else None
    dist.scatter(ones(8 + odd), parts, 0)


def uneven_all_gather(odd):
    parts = [ones(count) for count in ((2, 1, 3, 4) if odd else (1, 2, 3, 4))]
    dist.all_gather(parts, ones(len(parts[dist.get_rank()])))


# What the error must show, and a call that the odd rank makes otherwise.
CALLS = {
    "count": (["9 elements", "8 elements"], lambda odd: dist.all_reduce(ones(8 + odd))),
    "empty": (["0 elements"], lambda odd: dist.all_reduce(ones(0 if odd else 8))),
    "algorithm": (["2000000 el"], lambda odd: dist.all_reduce(ones(2_000_000 if odd else 1))),
    "type": (["int32", "float32"], lambda odd: dist.all_reduce(ones(8).int() if odd else ones(8))),
    "op": (["MAX", "SUM"], lambda odd: dist.all_reduce(ones(8), [ReduceOp.SUM, ReduceOp.MAX][odd])),
    "kind": (
        ["barrier", "all_red"],
        lambda odd: dist.barrier() if odd else dist.all_reduce(ones(8)),
    ),
    "root": (["root 1", "root 0"], lambda odd: dist.broadcast(ones(8), int(odd))),
    "two roots": (["root 2"], lambda odd: dist.broadcast(ones(500_000), 2 if odd else 0)),
    "size list": (["sizes"], uneven_all_gather),
    "gather": (["rank 2 sends 9 elements to rank 0, which expects 8"], gather),
    "scatter": (["rank 0 sends 8 elements to rank 2, which expects 9"], scatter),
    "all_to_all": (["sends 9"], lambda odd: dist.all_to_all_single(*ones(2, 4 * (8 + odd)))),
}


@pytest.mark.parametrize("difference", CALLS)
def test_the_odd_rank_is_named_on_every_rank(world, difference):
    shown, call = CALLS[difference]

    def main(rank):
        dist.barrier()
        with pytest.raises(ringlet.MismatchError) as caught:
            call(rank == 2)
        error = caught.value
        assert error.ranks == [2]
        without_processes = re.sub(r" \(pid [^)]*\)", "", str(error))
        assert all(text in without_processes for text in [*shown, "#2"]), error
        assert isinstance(error, dist.DistBackendError)
        with pytest.raises(ringlet.MismatchError, match="#2"):
            dist.barrier()
        return error

    for error in world.run(4, main):
        assert pickle.loads(pickle.dumps(error)).ranks == [2]


def test_a_tie_names_all_by_global_rank_and_spares_other_groups(world):
    def main(rank):
        pair = dist.new_group([1, 2])
        if rank > 0:
            with pytest.raises(ringlet.MismatchError) as caught:
                dist.all_reduce(ones(rank), group=pair)
            assert caught.value.ranks == [1, 2]
        dist.barrier()

    world.run(3, main)

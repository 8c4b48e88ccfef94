"""Test distributed code in one process, with a thread for each rank.

pytest examples/test_with_threads.py
"""

import pytest
import torch
import torch.distributed as dist

import ringlet


def global_mean(values):
    """The code under test: the mean of all ranks' values, however many each has."""
    totals = torch.tensor([values.sum(), values.numel()])
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


@pytest.mark.ranks(2, 4)
def test_every_rank_gets_the_mean(rank, world_size):
    shard = torch.arange(9.0).tensor_split(world_size)[rank]
    assert global_mean(shard) == 4


def test_a_rank_may_have_nothing():
    assert ringlet.run_threads(3, lambda rank: global_mean(torch.ones(rank))) == [1, 1, 1]


def test_a_rank_that_skips_the_call_is_named():
    with pytest.raises(ringlet.PeerLostError) as caught:
        ringlet.run_threads(3, lambda rank: global_mean(torch.ones(1)) if rank else None)
    assert caught.value.ranks == [0]

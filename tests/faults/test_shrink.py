"""The survivors agree on who is left, and go on."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringlet
from harness import FORK, die
from reference import all_gather_single


def members(group):
    """Who takes part in `group`, by a collective. Shrinks for as long as that fails."""
    while True:
        try:
            ranks = torch.zeros(group.size(), dtype=torch.int64)
            all_gather_single(ranks, torch.tensor([dist.get_rank()]), group)
            return group, ranks.tolist()
        except ringlet.PeerLostError:
            group = ringlet.shrink(group)


@pytest.mark.parametrize("victims", [[0], [2], [0, 1, 3]])
def test_survivors_keep_their_order_and_can_train(world, victims):
    survivors = [rank for rank in range(5) if rank not in victims]

    def main(rank):
        dist.barrier()
        if rank in victims:
            die()
        group, ranks = members(dist.group.WORLD)
        assert ranks == dist.get_process_group_ranks(group) == survivors
        dist.broadcast(last := torch.tensor([rank]), survivors[-1], group)
        assert last.item() == survivors[-1]

        model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        model(torch.tensor([float(rank)])).backward()
        assert model.module.weight.grad.item() == pytest.approx(sum(ranks) / len(ranks))

    world.run(5, main, may_die=victims)


@pytest.mark.parametrize("second", [0, 3])
def test_another_rank_dies_during_the_shrink(world, second):
    def main(rank):
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(ringlet.PeerLostError):
            dist.barrier()
        if rank == second:
            threading.Timer(0.1, die).start()
        time.sleep(0.5 * (rank == 4))
        return members(ringlet.shrink())[1]

    results = world.run(5, main, may_die=[1, second])
    survivors = [rank for rank in range(5) if rank not in (1, second)]
    assert [results[rank] for rank in survivors] == [survivors] * 3


def test_a_live_rank_that_does_not_join_is_named(world):
    over = FORK.Barrier(3)

    def main(rank):
        dist.barrier()
        if rank == 3:
            die()
        if rank != 2:
            with pytest.raises(ringlet.PeerTimeoutError, match="shrink") as caught:
                ringlet.shrink(timeout=1.5)
            assert caught.value.ranks == [2]
        over.wait()

    world.run(4, main, may_die=[3])


def test_a_chair_that_comes_late_is_not_taken_for_the_absent_rank(world):
    over = FORK.Barrier(3)

    def main(rank):
        time.sleep(2.5 * (rank == 0))
        if rank != 2:
            with pytest.raises(ringlet.PeerTimeoutError) as caught:
                ringlet.shrink(timeout=2)
            assert caught.value.ranks == [2]
        over.wait()

    world.run(3, main)

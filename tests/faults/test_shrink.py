"""The survivors agree on who is left, and go on."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringlet
from harness import FORK, World, die, eventually, is_gone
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


@pytest.mark.parametrize("stopped", [0, 2])
def test_a_stopped_rank_is_excluded_and_finds_an_error_when_it_wakes(world, stopped):
    pid, over = FORK.Value("i"), FORK.Barrier(3)

    def main(rank):
        if rank == stopped:
            pid.value = os.getpid()
        dist.barrier()
        values = ringlet.empty(1 << 18, torch.float32).fill_(1)
        if rank == stopped:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(ringlet.Error):
                dist.all_reduce(values)
            with pytest.raises(ringlet.PeerLostError, match="excluded"):
                ringlet.shrink(timeout=30)
            return over.wait() and None
        dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        with pytest.raises(ringlet.PeerTimeoutError) as caught:
            dist.all_reduce(values)
        dist.group.WORLD.set_timeout(timedelta(seconds=30))
        group = ringlet.shrink(exclude=caught.value.ranks)
        values.fill_(7)
        os.kill(pid.value, signal.SIGCONT)
        over.wait()
        assert values.eq(7).all()
        assert members(group)[1] == [r for r in range(3) if r != stopped]

    world.run(3, main)


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_shrink_has_named_can_then_be_excluded(absent):
    over = FORK.Barrier(3)

    def main(rank):
        if rank != absent:
            with pytest.raises(ringlet.PeerTimeoutError, match="exclude=") as caught:
                ringlet.shrink(timeout=1)
            group = ringlet.shrink(exclude=caught.value.ranks)
            assert members(group)[1] == [r for r in range(3) if r != absent]
        over.wait()
        if rank == absent:
            with pytest.raises(ringlet.PeerLostError, match="has excluded it"):
                dist.barrier()

    World("mixed").run(3, main)


@pytest.mark.parametrize(("placement", "winners"), [("shm", 1), ("threads", 1), ("tcp", 0)])
def test_two_halves_that_exclude_each_other_do_not_both_go_on(placement, winners):
    over = FORK.Barrier(4)

    def main(rank):
        try:
            group = ringlet.shrink(exclude=[2, 3] if rank < 2 else [0, 1])
            return members(group)[1]
        except ringlet.PeerLostError as error:
            assert "no majority" in str(error)  # noqa: PT017
        finally:
            over.wait()

    results = World(placement).run(4, main)
    assert sum(result is not None for result in results) == 2 * winners


@pytest.mark.parametrize("first", [0, 1])
def test_an_excluded_rank_does_not_go_on_after_its_excluder_has_exited(first):
    pid, known = FORK.Value("i"), FORK.Barrier(2)

    def main(rank):
        if rank == first:
            pid.value = os.getpid()
        known.wait()
        if rank == first:
            return ringlet.shrink(exclude=[1 - rank]).size()
        eventually(lambda: is_gone(pid.value))
        time.sleep(0.3)
        with pytest.raises(ringlet.PeerLostError, match="have excluded this rank"):
            ringlet.shrink(exclude=[first])

    assert World().run(2, main)[first] == 1


def test_survivors_that_must_agree_again_still_count_those_left_out_before():
    """Else rank 2 might have gone on with ranks 3 and 4, if it was only cut off."""
    pid, over = FORK.Value("i"), FORK.Barrier(4)

    def main(rank):
        if rank == 2:
            pid.value = os.getpid()
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGSTOP)).start()
        if rank == 1:
            time.sleep(1)
            threading.Timer(0.5, os.kill, (pid.value, signal.SIGKILL)).start()
        if rank < 3:
            with pytest.raises(ringlet.PeerLostError, match="no majority"):
                ringlet.shrink(exclude=[3, 4])
        over.wait()

    World("tcp").run(5, main, may_die=[2])


def test_bad_exclusions_break_nothing():
    def main(rank):
        for exclude, words in [([5], "not in group"), ([-1], "from 0"), (1, "list of ranks")]:
            with pytest.raises((TypeError, ValueError), match=words):
                ringlet.shrink(exclude=exclude)
        with pytest.raises(ringlet.PeerLostError, match="this rank is excluded"):
            ringlet.shrink(exclude=[rank])
        assert members(dist.group.WORLD)[1] == [0, 1]

    World().run(2, main)

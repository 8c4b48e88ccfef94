"""Callbacks of futures run one at a time, and one that waits lets the next one run."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from harness import FORK, World, logged_warnings
from ringlet import _callbacks


def two_pending_futures(rank, first, second):
    """Rank 0 attaches the callbacks before rank 1 lets their collectives end."""
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    futures = [dist.barrier(async_op=True).get_future() for _ in range(2)]
    if rank == 1:
        return None
    chained = [futures[0].then(lambda _: first(futures[1])), futures[1].then(lambda _: second())]
    dist.send(torch.ones(1), 1)
    return torch.futures.wait_all(chained)


@pytest.mark.parametrize(
    "wait",
    [
        lambda later: later.wait(),
        lambda later: later.then(lambda _: None).wait(),
        lambda later: torch.futures.wait_all([later]),
        lambda _: dist.recv(torch.ones(1), 1, tag=7),
    ],
    ids=["future", "then", "wait_all", "recv"],
)
def test_a_callback_that_waits_lets_a_later_one_run(world, wait):
    has_run = FORK.Event()

    def main(rank):
        with logged_warnings() as warnings:
            two_pending_futures(rank, wait, has_run.set)
            if rank == 1:
                assert has_run.wait(20)
                dist.send(torch.ones(1), 0, tag=7)
            dist.barrier()
        assert not warnings

    world.run(2, main)


def test_a_callback_that_waits_unseen_is_warned_of_and_does_not_hang(world):
    def main(rank):
        _callbacks._LONGEST_TURN, has_run = 0.5, threading.Event()
        with logged_warnings() as warnings:
            results = two_pending_futures(rank, lambda _: has_run.wait(20), has_run.set)
            dist.barrier()
        return results, warnings

    results, [warning] = world.run(2, main)[0]
    assert results[0]
    assert "the next now runs beside it" in warning


def test_callbacks_of_collectives_run_in_their_order_and_never_together(world):
    def main(rank):
        seen = []

        def note(index):
            seen.append(index)
            time.sleep(0.001)
            seen.append(index)

        if rank == 1:
            dist.recv(torch.ones(1), 0)
        works = [dist.barrier(async_op=True) for _ in range(100)]
        if rank == 0:
            futures = [w.get_future().then(lambda _, i=i: note(i)) for i, w in enumerate(works)]
            dist.send(torch.ones(1), 1)
            # This thread runs some of the collectives, and the worker the others.
            for work in works:
                work.wait()
            torch.futures.wait_all(futures)
        dist.barrier()
        return seen

    assert world.run(2, main)[0] == [index for index in range(100) for _ in range(2)]


def test_ranks_that_are_threads_do_not_wait_for_each_others_callbacks():
    attached, both_inside = threading.Barrier(2), threading.Barrier(2, timeout=20)

    def main(rank):
        future = dist.irecv(torch.ones(1), 1 - rank).get_future().then(lambda _: both_inside.wait())
        attached.wait()
        dist.send(torch.ones(1), 1 - rank)
        return future.wait()

    assert sorted(World("threads").run(2, main)) == [0, 1]

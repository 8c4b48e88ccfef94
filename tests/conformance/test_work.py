"""Every operation has a full Work."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, eventually
from reference import all_gather_single, reduce_scatter_single


def operations(rank):
    """For 2 ranks: a function that starts an operation, its outputs, and their values."""
    peer, one = 1 - rank, lambda: torch.ones(1)
    two, ones = lambda: torch.ones(2), lambda: [one(), one()]

    def case(function, outputs, values, *args):
        return lambda: function(*args, async_op=True), outputs, values

    yield case(dist.all_reduce, [t := one()], [[2]], t)
    yield case(dist.reduce, [t := one()], [[2 - rank]], t, 0)
    yield case(dist.broadcast, [t := one() * rank], [[1]], t, 1)
    yield case(dist.all_gather, out := ones(), [[0], [1]], out, one() * rank)
    yield case(all_gather_single, [t := two()], [[0, 1]], t, one() * rank)
    yield case(dist.gather, out := ones() * peer, [[0], [1]] * peer, one() * rank, out, 0)
    yield case(dist.scatter, [t := one() * 5], [[1]], t, ones() * peer, 0)
    yield case(dist.reduce_scatter, [t := one()], [[2]], t, ones())
    yield case(reduce_scatter_single, [t := one()], [[2]], t, two())
    yield case(dist.all_to_all, out := ones(), [[0], [1]], out, [one() * rank, one() * rank])
    yield case(dist.all_to_all_single, [t := two()], [[0, 1]], t, two() * rank)
    yield case(dist.barrier, [], [])
    message = one() * (7 if rank == 0 else 0)
    yield lambda: (dist.irecv if rank else dist.isend)(message, peer), [message], [[7]]


def are(tensors, outputs):
    return len(tensors) == len(outputs) and all(map(lambda a, b: a is b, tensors, outputs))


@pytest.mark.parametrize("first", ["wait", "timed wait", "poll", "future", "result"])
def test_every_operation_has_a_full_work(world, first):
    def main(rank):
        for start, outputs, values in operations(rank):
            work = start()
            {
                "wait": work.wait,
                "timed wait": lambda work=work: work.wait(timedelta(seconds=30)),
                "poll": lambda work=work: eventually(work.is_completed),
                "future": lambda work=work: work.get_future().wait(),
                "result": work.result,
            }[first]()
            assert [output.tolist() for output in outputs] == values
            assert work.wait() is work.wait(timedelta(seconds=1)) is True
            assert work.is_completed()
            assert work.is_success()
            assert work.exception() is None
            assert are(work.result(), outputs)
            assert are(work.get_future().wait(), outputs)

    world.run(2, main)


@pytest.mark.cpu_engine("NCCL's first call waits for the peers")
def test_an_expired_wait_names_the_late_rank_and_leaves_the_call_running(world):
    go = FORK.Event()

    def main(rank):
        tensor = torch.ones(3)
        if rank == 2:
            go.wait()
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            eventually(lambda: ringlet.status().waiting_for)
            with pytest.raises(ringlet.PeerTimeoutError) as caught:
                work.wait(timedelta(seconds=1))
            assert caught.value.ranks == [2]
            assert not work.is_completed()
            assert not work.is_success()
            go.set()
        work.wait()
        assert tensor.tolist() == [3, 3, 3]

    world.run(3, main)


def test_a_failed_work_keeps_its_error(world):
    def main(rank):
        work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            work.get_future().wait()
        for ask in (work.wait, work.wait, work.result):
            with pytest.raises(ringlet.MismatchError):
                ask()
        assert work.is_completed()
        assert not work.is_success()
        assert isinstance(work.exception(), ringlet.MismatchError)

    world.run(2, main)


def test_a_callback_may_wait_for_another_collective(world):
    def main(rank):
        group = dist.group.WORLD

        def again(future):
            assert threading.current_thread().name != "ringlet-worker"
            return group.allreduce(future.value()).get_future().wait()

        time.sleep(0.1 * rank)
        future = group.allreduce([torch.ones(1)]).get_future()
        assert future.then(again).then(again).wait()[0].item() == 8

    world.run(2, main)


def test_a_call_that_nobody_waits_for_runs_after_many_that_were_awaited_at_once(world):
    ended = FORK.Event()

    def main(rank):
        tensor = torch.zeros(1)
        for _ in range(100):
            dist.all_reduce(tensor, async_op=True).wait()
        work = dist.all_reduce(tensor.fill_(1), async_op=True)
        if rank == 0:
            assert ended.wait(60)
        work.wait()
        ended.set()
        return tensor.item()

    assert world.run(2, main) == [2, 2]


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.cpu_engine("NCCL's first call waits for the peers")
def test_callbacks_that_start_collectives_keep_their_order(world, async_op):
    attached = FORK.Barrier(3)

    def main(rank):
        # A message from the next rank holds back both futures until their callbacks are attached.
        inboxes = [dist.irecv(torch.ones(1), (rank + 1) % 3, tag=tag) for tag in range(2)]
        tensors, works = [torch.tensor([1.0]), torch.tensor([100.0])], []

        def reduce(index):
            time.sleep(0.3 * (rank == index == 0))
            works.append(dist.all_reduce(tensors[index], async_op=async_op))

        futures = [w.get_future().then(lambda _, i=i: reduce(i)) for i, w in enumerate(inboxes)]
        attached.wait()
        for tag in range(2):
            dist.send(torch.ones(1), (rank - 1) % 3, tag=tag)
        torch.futures.wait_all(futures)
        for work in filter(None, works):
            work.wait()
        return [tensor.item() for tensor in tensors]

    assert world.run(3, main) == [[3, 300]] * 3


@pytest.mark.cpu_engine("NCCL's first call waits for the peers")
def test_groups_progress_independently(world):
    def main(rank):
        groups = [dist.new_group(), dist.new_group()]
        tensors = [torch.ones(500_000), torch.ones(500_000)]
        order = (0, 1) if rank else (1, 0)
        works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]
        for work in works:
            work.wait()
        assert [tensor.unique().item() for tensor in tensors] == [2, 2]

    world.run(2, main)


def test_subgroups_number_their_ranks_in_their_own_order(world):
    def main(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 2, 3], [1, 3], [2])]
        for group, ranks in zip(groups, ([0, 2, 3], [1, 3], [2]), strict=True):
            if rank in ranks:
                gathered = torch.zeros(len(ranks))
                all_gather_single(gathered, torch.tensor([float(rank)]), group)
                assert gathered.tolist() == ranks
                dist.destroy_process_group(group)

    world.run(4, main)

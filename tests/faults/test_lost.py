"""A rank that is gone is named on every survivor, long before the timeout.

The chaos run reports how soon; a test on a loaded machine cannot.
"""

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
from harness import FORK, die, eventually, run_processes

NEVER = 3600


def expect_lost(ranks, call):
    with pytest.raises(ringlet.PeerLostError) as caught:
        call()
    assert caught.value.ranks == ranks, caught.value
    return caught.value


def reduce_for_ever(group=None):
    tensor = torch.zeros(1_000_000)
    while True:
        dist.all_reduce(tensor, group=group)


@pytest.mark.parametrize("forked_a_worker", [False, True])
def test_a_rank_killed_mid_collective(world, forked_a_worker):
    over = FORK.Semaphore(0)

    def main(rank):
        dist.all_reduce(torch.zeros(1_000_000))
        if rank == 3:
            if forked_a_worker and os.fork() == 0:
                over.acquire(timeout=120)
                os._exit(0)
            threading.Timer(0.1, die).start()
        expect_lost([3], reduce_for_ever)
        expect_lost([3], dist.barrier)

    try:
        world.run(6, main, may_die=[3], timeout=NEVER)
    finally:
        over.release()


def test_a_latecomer_hears_the_first_cause_and_not_of_those_who_gave_up(world):
    def main(rank):
        dist.barrier()
        if rank == 1:
            die()
        if rank == 4:
            eventually(lambda: ringlet.status().error)
            time.sleep(0.5)
        expect_lost([1], dist.barrier)

    world.run(5, main, may_die=[1], timeout=NEVER)


@pytest.mark.parametrize("call", [dist.barrier, dist.new_group])
@pytest.mark.parametrize("after", [0, 0.3])
def test_a_rank_that_leaves_without_making_the_call(world, call, after):
    world.run(3, lambda rank: time.sleep(after) if rank == 2 else expect_lost([2], call))


def test_a_death_is_no_fault_until_a_call_needs_that_rank(world):
    def main(rank):
        pair = dist.new_group([0, 1])
        dist.barrier()
        if rank == 2:
            die()
        time.sleep(0.7)
        dist.barrier(pair)
        time.sleep(0.7 * rank)
        dist.send(torch.ones(1), 0) if rank else dist.recv(torch.ones(1))
        dist.barrier(pair)
        expect_lost([2], dist.barrier)
        dist.barrier(pair)

    world.run(3, main, may_die=[2], timeout=NEVER)


@pytest.mark.parametrize("call", ["recv", "recv from any", "send", "poll"])
def test_a_message_loses_its_peer(world, call):
    def poll(tensor):
        work = dist.irecv(tensor, 1)
        eventually(work.is_completed)
        raise work.exception()

    def main(rank):
        if rank == 1:
            dist.send(torch.ones(1), 0, tag=7)
            die()
        time.sleep(0.3)
        dist.recv(arrived := torch.zeros(1), 1, tag=7)
        assert arrived.item() == 1
        tensor = torch.zeros(1_000_000)
        calls = {
            "recv": lambda: dist.recv(tensor, 1),
            "recv from any": lambda: dist.recv(tensor),
            "send": lambda: dist.send(tensor, 1),
            "poll": lambda: poll(tensor),
        }
        expect_lost([1], calls[call])

    world.run(2, main, may_die=[1], timeout=NEVER)


def test_a_subgroup_names_the_global_rank(world):
    def main(rank):
        group = dist.new_group([1, 2, 3])
        dist.barrier()
        if rank == 3:
            die()
        if rank > 0:
            expect_lost([3], lambda: reduce_for_ever(group))

    world.run(4, main, may_die=[3], timeout=NEVER)


def test_backward_raises_the_same_text_and_status_holds_the_type(world):
    def main(rank):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        dist.barrier()
        if rank == 1:
            die()
        with pytest.raises(RuntimeError) as caught:
            loss.backward()
        error = ringlet.status().error
        assert isinstance(error, ringlet.PeerLostError)
        assert str(error) in str(caught.value)

    world.run(2, main, may_die=[1], timeout=NEVER)


def test_the_rank_that_hosted_the_store(world):
    port = FORK.Value("i")

    def main(rank):
        os.environ.update(world.environment(rank))
        if rank > 0:
            eventually(lambda: port.value)
        store = ringlet.Store("127.0.0.1", port.value, is_master=rank == 0)
        port.value = store.port
        timeout = timedelta(seconds=NEVER)
        dist.init_process_group("ringlet", store=store, rank=rank, world_size=4, timeout=timeout)
        dist.barrier()
        if rank == 0:
            die()
        expect_lost([0], dist.barrier)
        dist.all_reduce(total := torch.ones(1), group=ringlet.shrink())
        assert total.item() == 3

    run_processes(4, main, may_die=[0])


def test_a_stopped_rank_is_late_and_not_lost(world):
    pid = FORK.Value("i")

    def main(rank):
        if rank == 1:
            pid.value = os.getpid()
            os.kill(pid.value, signal.SIGSTOP)
        else:
            eventually(lambda: pid.value)
            threading.Timer(4, os.kill, (pid.value, signal.SIGCONT)).start()
        dist.all_reduce(tensor := torch.ones(4_000_000))
        assert tensor.unique().item() == 2

    world.run(2, main, env={"RINGLET_HOST_TIMEOUT": "3s"})


def test_traffic_with_a_live_rank_does_not_hide_a_dead_one(world):
    def main(rank):
        dist.barrier()
        if rank == 2:
            die()
        tensor = torch.zeros(100_000)
        doomed = rank == 0 and dist.irecv(torch.ones(1), 2)

        def chatter():
            while True:
                work = dist.isend(tensor, 0) if rank else dist.irecv(tensor, 1)
                work.get_future().wait()

        with pytest.raises(RuntimeError, match="lost rank 2"):
            chatter()
        assert rank or expect_lost([2], doomed.wait)

    world.run(3, main, may_die=[2], timeout=NEVER)


def test_a_small_send_to_a_stopped_rank_outlives_its_sender(world):
    pid = FORK.Value("i")

    def main(rank):
        dist.barrier()
        if rank == 2:
            pid.value = os.getpid()
            os.kill(pid.value, signal.SIGSTOP)
            dist.recv(tensor := torch.zeros(1), 1)
            return tensor.item()
        eventually(lambda: pid.value)
        time.sleep(0.1 if rank else 2)
        dist.send(torch.ones(1), 2) if rank else os.kill(pid.value, signal.SIGCONT)

    assert world.run(3, main)[2] == 1

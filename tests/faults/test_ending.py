"""Ctrl-C, abort, destroy and exit each end a wait that would otherwise last an hour."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, eventually, run_processes
from ports import vacant_address

WAITS = {
    "a collective": lambda: dist.all_reduce(torch.ones(1)),
    "a Work": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
    "a queued call": lambda: [dist.barrier(async_op=True), dist.barrier()],
    "a receive": lambda: dist.recv(torch.ones(1), 1),
}


def once_waiting(action, group=None):
    def wait_then_act():
        eventually(lambda: ringlet.status(group).waiting_for)
        action()

    thread = threading.Thread(target=wait_then_act)
    thread.start()
    return thread


def expect_abort_by_rank_0():
    eventually(lambda: ringlet.status().error)
    with pytest.raises(ringlet.AbortedError) as caught:
        dist.barrier()
    assert caught.value.ranks == [0]


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c(world, wait):
    def main(rank):
        if rank == 0:
            once_waiting(lambda: os.kill(os.getpid(), signal.SIGINT))
            with pytest.raises(KeyboardInterrupt):
                WAITS[wait]()
        expect_abort_by_rank_0()

    world.run(2, main, timeout=3600)


@pytest.mark.parametrize("wait", ["a future", "backward"])
def test_ctrl_c_while_torch_waits(world, wait):
    def press_ctrl_c():
        eventually(lambda: max(ringlet.status().waiting_for.values(), default=0) > 1)
        os.kill(os.getpid(), signal.SIGINT)

    def wait_inside_torch(model):
        try:
            if wait == "backward":
                model(torch.ones(1)).backward()
            dist.barrier(async_op=True).get_future().wait()
        finally:
            time.sleep(0.1)

    def main(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        if rank == 0:
            threading.Thread(target=press_ctrl_c).start()
            with pytest.raises(KeyboardInterrupt):
                wait_inside_torch(model)
        expect_abort_by_rank_0()

    world.run(2, main, timeout=3600)


def test_a_ctrl_c_that_is_caught_elsewhere_leaves_a_pending_future_alone(world):
    def main(rank):
        if rank == 1:
            time.sleep(2)
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        if rank == 0:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                time.sleep(60)
        assert future.wait()[0].item() == 2

    world.run(2, main)


@pytest.mark.parametrize("wait", WAITS)
def test_abort_from_another_thread(world, wait):
    def main(rank):
        if rank == 0:
            once_waiting(dist.group.WORLD.abort)
            with pytest.raises(ringlet.AbortedError):
                WAITS[wait]()
        expect_abort_by_rank_0()

    world.run(2, main, timeout=3600)


def test_destroy_ends_what_is_pending(world):
    def main(rank):
        group = dist.new_group()
        if rank == 0:
            receive = dist.irecv(torch.ones(1), 1, group)
            dist.destroy_process_group(group)
            assert isinstance(receive.exception(), ringlet.AbortedError)
            with pytest.raises(ringlet.AbortedError, match="destroyed"):
                group.barrier()
        dist.barrier()

    world.run(2, main)


def test_destroy_from_another_thread(world):
    """Each kind of wait has a group of its own, so that their graces run at once."""
    small, large = lambda: torch.ones(1), lambda: torch.ones(100_000)
    waits = [
        lambda group: dist.all_reduce(small(), group=group),
        lambda group: dist.all_reduce(small(), group=group, async_op=True).wait(),
        lambda group: [dist.barrier(group, async_op=True), dist.barrier(group)],
        lambda group: dist.send(large(), 1, group),
        lambda group: dist.isend(large(), 1, group).wait(timedelta(hours=1)),
        lambda group: dist.recv(small(), 1, group),
        lambda group: dist.irecv(small(), None, group).wait(),
        lambda group: dist.barrier(group, async_op=True).get_future().wait(),
    ]

    def wait_until_destroyed(wait, group):
        destroyer = once_waiting(lambda: dist.destroy_process_group(group), group)
        kind = RuntimeError if wait is waits[-1] else ringlet.AbortedError
        with pytest.raises(kind, match=r"aborted by rank 0.*destroyed"):
            wait(group)
        destroyer.join()

    def main(rank):
        groups = [dist.new_group(timeout=timedelta(hours=1)) for _ in waits]
        if rank == 0:
            with ThreadPoolExecutor(len(waits)) as threads:
                list(threads.map(wait_until_destroyed, waits, groups))
        dist.barrier()
        for group in groups * rank:
            with pytest.raises(ringlet.PeerLostError, match="destroyed"):
                dist.recv(small(), 0, group, tag=1)
        dist.barrier()

    world.run(2, main, timeout=3600)


def test_destroying_the_default_group_from_another_thread(world):
    ended = FORK.Event()

    def main(rank):
        if rank == 0:
            destroyer = once_waiting(dist.destroy_process_group)
            with pytest.raises(ringlet.AbortedError, match="destroyed"):
                dist.recv(torch.ones(1), 1)
            destroyer.join()
            ended.set()
        assert ended.wait(60)

    world.run(2, main, timeout=3600)


@pytest.mark.parametrize("call", ["all_reduce", "send"])
def test_close_lets_the_call_in_flight_end_and_refuses_the_next(world, call):
    """The caller always has a call pending, each of which the peer answers within the grace."""

    def main(rank):
        os.environ.update(world.environment(rank))
        comm = ringlet.connect(rank=rank, size=2, address=address, timeout=3600)
        works = []

        def start():
            array, message = bytearray(100_000), comm.recv if rank else comm.send
            if call == "all_reduce":
                return comm.all_reduce(array, async_op=True)
            return message(array, 1 - rank, async_op=True)

        def keep_calling():
            while True:
                works.append(start())
                time.sleep(0.2 * rank)
                for work in works[-2:-1]:
                    work.wait()

        if rank == 0:
            closer = once_waiting(comm.close, comm)
        kind = ringlet.PeerLostError if rank else ringlet.AbortedError
        with pytest.raises(kind):
            keep_calling()
        if rank == 0:
            closer.join()
            works[-1].wait()

    address = vacant_address()
    run_processes(2, main)


def test_a_forked_child_is_told_that_the_group_is_not_its_own(world):
    def main(rank):
        dist.barrier(async_op=True).wait()
        if (child := os.fork()) == 0:
            try:
                dist.barrier()
            except ringlet.Error as error:
                dist.destroy_process_group()
                os._exit(0 if "forked" in str(error) else 2)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        dist.barrier()

    world.run(2, main)


EXIT_WITH_WORK_PENDING = """
import os, sys, time, torch, torch.distributed as dist
alive, keeper = os.pipe()
rank = int(os.fork() == 0)
dist.init_process_group("ringlet", init_method=sys.argv[1], rank=rank, world_size=2)
if rank == 1:
    os.close(keeper)
    os.read(alive, 1)
    os._exit(0)
dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda future: time.sleep(0.1))
dist.isend(torch.ones(1_000_000), 1)
dist.irecv(torch.ones(1), 1).get_future()
"""


def test_exit_with_work_pending_neither_hangs_nor_aborts(tmp_path):
    command = [sys.executable, "-c", EXIT_WITH_WORK_PENDING, f"file://{tmp_path}/store"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("action", ["barrier", "destroy"])
def test_a_signal_handler_that_uses_the_group_does_not_hang(world, action):
    def main(rank):
        group = dist.new_group()
        if rank == 0:
            act = {"barrier": dist.barrier, "destroy": dist.destroy_process_group}[action]
            signal.signal(signal.SIGUSR1, lambda *_: act(group))

            def queue_a_call_and_signal():
                eventually(lambda: ringlet.status(group).waiting_for)
                group.set_timeout(timedelta(seconds=3))
                dist.barrier(group, async_op=True)
                os.kill(os.getpid(), signal.SIGUSR1)

            threading.Thread(target=queue_a_call_and_signal).start()
            with pytest.raises(ringlet.Error):
                dist.barrier(group)
        dist.barrier()

    world.run(2, main)


def test_a_rank_that_destroys_with_a_call_pending_is_no_fault_to_the_others(world):
    def main(rank):
        group = dist.new_group()
        if rank == 0:
            dist.barrier(group, async_op=True)
            dist.destroy_process_group(group)
        dist.barrier()
        if rank > 0:
            dist.send(torch.ones(1), 2, group) if rank == 1 else dist.recv(torch.ones(1), 1, group)

    world.run(3, main)

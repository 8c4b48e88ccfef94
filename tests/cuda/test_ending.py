"""How a communicator ends. The stand-in notes any use of one that NCCL's guide forbids."""

import _thread
import gc
import os
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import eventually, logged_warnings
from rigs.steps import (
    data,
    next_call_raises,
    soon,
    stay_until_rank_0_is_done,
    total,
    warm_up,
)

NCCL_SYSTEM_ERROR = 2


def all_are_freed(rig):
    eventually(lambda: rig.fake.count("communicators") == 0)


def test_destroying_a_group_frees_all_that_it_had(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        tensor = rig.put(torch.ones(4, 4))
        warm_up(rig)

        def held():
            gc.collect()
            threads = [Path(task, "comm") for task in Path("/proc/self/task").iterdir()]
            watchdogs = sum(
                name.exists() and "ringlet-watch" in name.read_text() for name in threads
            )
            return [watchdogs, *map(rig.fake.count, ["allocations", "streams", "communicators"])]

        dist.barrier(device_ids=[0])
        before = held()
        for _ in range(5):
            group = dist.new_group([0, 1])
            dist.all_reduce(tensor.t(), dist._make_nccl_premul_sum(0.5), group, async_op=True)
            (dist.send, dist.recv)[rig.rank](tensor, 1 - rig.rank, group)
            dist.destroy_process_group(group)
        del group
        eventually(lambda: held() == before)
        assert rig.fake.count("ncclCommAbort") == 0


def test_destroy_waits_for_a_late_rank_and_a_rank_may_leave_first(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(data(rig.rank, 4))
        time.sleep(0.2 * rig.rank)
        dist.all_reduce(tensor)
        dist.destroy_process_group()
        assert rig.get(tensor).equal(total(rig, 4))


def test_destroy_does_not_wait_for_ever_for_a_receive(on_stand_in):
    @on_stand_in(2)
    def _(rig):
        tensor = rig.put(torch.ones(1))
        (dist.recv, dist.send)[rig.rank](tensor, 1 - rig.rank)
        dist.barrier(device_ids=[0])
        if rig.rank == 0:
            work = dist.irecv(tensor, 1)
            rig.set_timeout(0.2)
            dist.destroy_process_group()
            assert isinstance(work.exception(), ringlet.AbortedError)
            all_are_freed(rig)
        stay_until_rank_0_is_done(rig)


@pytest.mark.parametrize(
    "failing",
    ["ncclGetUniqueId", "ncclCommInitRankConfig", "ncclAllReduce", "async_error", "cuEventQuery"],
)
def test_an_error_on_one_rank_reaches_all(on_stand_in, failing):
    @on_stand_in(2)
    def _(rig):
        if failing not in ("ncclGetUniqueId", "ncclCommInitRankConfig"):
            dist.barrier(device_ids=[0])
        dist.barrier()
        if rig.rank == 0:
            rig.fake.inject(failing, NCCL_SYSTEM_ERROR)
        elif failing in ("async_error", "cuEventQuery"):
            stay_until_rank_0_is_done(rig)
        message = str(next_call_raises(rig, ringlet.Error))
        assert "barrier" in message
        assert "failed on rank 0 (pid " in message
        assert message.count("failed on") == 1
        assert "error 2: an error of the fake" in message
        stay_until_rank_0_is_done(rig)
        all_are_freed(rig)


def test_an_early_rank_waits_for_no_group_but_the_first(on_stand_in):
    """ncclCommDestroy returns only once the host's other ranks have called it."""

    @on_stand_in(2, bound=True)
    def _(rig):
        groups = [dist.new_group() for _ in range(4)]
        if rig.rank == 0:
            dist.destroy_process_group(groups.pop())
            eventually(lambda: rig.fake.count("ncclCommDestroy") == 1)
            # Five seconds a group would outlast the other rank's wait.
            rig.store.set("begun", "")
            for group in groups:
                dist.destroy_process_group(group)
            assert rig.fake.count("communicators") == 5
            rig.store.set("done", "")
        rig.store.wait(["begun"])
        rig.store.wait(["done"], timedelta(seconds=10))
        dist.destroy_process_group()
        all_are_freed(rig)


@pytest.mark.parametrize("ending", ["timeout", "death"])
def test_an_init_that_stalls_is_aborted(on_stand_in, ending):
    @on_stand_in(2, killed=[1])
    def _(rig):
        rig.fake.inject("init_stalls", 1)
        if (ending, rig.rank) == ("death", 1):
            threading.Thread(target=dist.barrier, kwargs={"device_ids": [0]}).start()
            eventually(lambda: rig.fake.count("ncclCommInitRankConfig"))
            time.sleep(0.1)
            os._exit(1)
        dist.barrier() if ending == "timeout" else None
        if (ending, rig.rank) == ("timeout", 0):
            rig.set_timeout(1)
        error = ringlet.PeerLostError if ending == "death" else ringlet.PeerTimeoutError
        assert next_call_raises(rig, error).ranks == [1]
        all_are_freed(rig)


@pytest.mark.parametrize("how", ["timeout", "ctrl-c"])
def test_the_first_use_of_each_algorithm_can_be_ended(on_stand_in, how):
    """No guess from a call's size tells whether NCCL will have to connect for it."""

    @on_stand_in(2)
    def _(rig):
        warm_up(rig, 11_000)
        if rig.rank == 0:
            tensor = rig.put(torch.ones(13_000))
            rig.set_timeout(0.3) if how == "timeout" else soon(_thread.interrupt_main)
            with pytest.raises(ringlet.PeerTimeoutError if how == "timeout" else KeyboardInterrupt):
                dist.all_reduce(tensor)
            all_are_freed(rig)
        stay_until_rank_0_is_done(rig)


def test_an_abort_may_come_while_nccl_launches(on_stand_in):
    @on_stand_in(1, bound=True)
    def _(rig):
        def abort_once_inside():
            eventually(lambda: rig.fake.count("launches"))
            dist.group.WORLD.abort()

        rig.fake.inject("launch_stalls", 1)
        threading.Thread(target=abort_once_inside).start()
        with pytest.raises(ringlet.AbortedError):
            dist.all_reduce(rig.put(torch.ones(2, 2).t()))
        # The kernel comes after the error, and must still find its memory.
        gc.collect()
        rig.fake.inject("launch_stalls", 0)
        all_are_freed(rig)
        rig.synchronize()


def test_an_abort_frees_a_captured_communicator_once_its_graph_is_gone(on_stand_in):
    @on_stand_in(1)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(torch.ones(4))
        with rig.capture() as graph:
            dist.all_reduce(tensor)
        dist.group.WORLD.abort()
        dist.destroy_process_group()
        eventually(lambda: rig.fake.count("ncclCommAbort"))
        assert rig.fake.count("communicators") == 1
        graph.reset()
        all_are_freed(rig)


def test_a_blocking_communicator_works_and_is_warned_of(on_stand_in):
    @on_stand_in(2, env={"NCCL_COMM_BLOCKING": "1"})
    def _(rig):
        with logged_warnings() as warnings:
            dist.all_reduce(tensor := rig.put(data(rig.rank, 4)))
        assert rig.get(tensor).equal(total(rig, 4))
        [warning] = warnings
        assert "cannot be interrupted" in warning

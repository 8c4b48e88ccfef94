"""A program may read what an aborted call has left, and make no call that could raise."""

import ctypes
import os
import time

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import Died, eventually
from rigs.steps import die_once_all_have_come, next_call_raises, settle
from ringlet import _lifetime
from versions import needs_torch


def keep_stderr(rig, folder):
    path = folder / f"{rig.rank}.txt"
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), 2)
    return path


def exit_as_an_interpreter_does():
    _lifetime._close_all()
    ctypes.CDLL(None).exit(0)


def test_a_fault_in_a_replay_ends_the_process_unless_it_is_seen(on_gpus, tmp_path):
    """Rank 0 is told nothing, rank 1 sees the error, rank 2 has the setting, and rank 3 dies."""

    @on_gpus(4, killed=[0, 3])
    def ends(rig):
        if rig.rank == 2:
            os.environ["RINGLET_EXIT_ON_GPU_FAULT"] = " Off"
        stderr, tensor = keep_stderr(rig, tmp_path), rig.put(torch.ones(4))
        settle(rig)
        with rig.capture() as graph:
            dist.all_reduce(tensor)
        settle(rig)
        die_once_all_have_come(rig)
        for _ in range(3):
            graph.replay()
        rig.synchronize()
        assert "lost rank 3" in stderr.read_text()
        assert "any replay of a CUDA graph, are invalid" in stderr.read_text()
        if rig.rank == 1:
            assert next_call_raises(rig, ringlet.PeerLostError).ranks == [3]
        eventually(lambda: "the process ends" in (tmp_path / "0.txt").read_text(), 40)
        time.sleep(1 if rig.rank else 40)
        return "alive"

    assert ends[:3] == [Died(1), "alive", "alive"]
    assert "RINGLET_EXIT_ON_GPU_FAULT=0" in (tmp_path / "0.txt").read_text()


def test_a_fault_that_is_never_seen_fails_the_exit(on_gpus, tmp_path):
    """Rank 1 sees it in another group, rank 2 gives the group up, and rank 3 dies."""

    @on_gpus(4, killed=range(4))
    def ends(rig):
        stderr, tensor = keep_stderr(rig, tmp_path), rig.put(torch.ones(4))
        other = dist.new_group([1, 3])
        settle(rig)
        if rig.rank < 3:
            dist.all_reduce(tensor)
        die_once_all_have_come(rig)
        rig.get(tensor)
        assert "lost rank 3" in stderr.read_text()
        if rig.rank == 1:
            with pytest.raises(ringlet.PeerLostError):
                dist.barrier(other)
        elif rig.rank == 2:
            dist.group.WORLD.abort()
        exit_as_an_interpreter_does()

    assert ends[:3] == [Died(1), Died(0), Died(0)]
    assert "never saw the error" in (tmp_path / "0.txt").read_text()


def test_torchs_flight_recorder_does_not_see_it_for_the_program(on_gpus):
    @on_gpus(2, killed=range(2), env={"TORCH_FR_BUFFER_SIZE": "100"})
    def ends(rig):
        rig.serve_empty()
        tensor = rig.put(torch.ones(4))
        settle(rig)
        if rig.rank == 0:
            dist.all_reduce(tensor, async_op=True).wait()
        die_once_all_have_come(rig)
        rig.get(tensor)
        exit_as_an_interpreter_does()

    assert ends[0] == Died(1)


@pytest.mark.parametrize(
    "how", ["exclude", pytest.param("reconfigure", marks=needs_torch("2.16", "there is none"))]
)
def test_a_program_that_goes_on_without_the_rank_has_seen_enough(on_gpus, how):
    def reconfigure(rig, size):
        rig.store.set(f"handle {rig.rank}", dist._get_reconfigure_handle())
        handles = [rig.store.get(f"handle {rank}").decode() for rank in range(size)]
        dist._reconfigure(size, handles).wait()

    @on_gpus(3, killed=[2], **({"enable_reconfigure": True} if how == "reconfigure" else {}))
    def _(rig):
        tensor = rig.put(torch.ones(4))
        if how == "reconfigure":
            reconfigure(rig, 3)
        settle(rig)
        if rig.rank < 2:
            dist.all_reduce(tensor)
        if how == "reconfigure":
            die_once_all_have_come(rig)
            rig.synchronize()
            reconfigure(rig, 2)
        elif rig.rank < 2:
            ringlet.shrink(exclude=[2])
            rig.synchronize()
        rig.store.set("done", "") if rig.rank == 0 else rig.store.wait(["done"])


def test_a_receive_that_nothing_waits_for_does_not_fail_the_exit(on_gpus):
    @on_gpus(2, bound=True)
    def _(rig):
        tensor = rig.put(torch.ones(1))
        (dist.recv, dist.send)[rig.rank](tensor, 1 - rig.rank)
        settle(rig)
        if rig.rank == 0:
            dist.irecv(tensor, 1)
        rig.store.set(f"posted {rig.rank}", "")
        rig.store.wait(["posted 0"])
        if rig.rank == 1:
            dist.group.WORLD.abort()


def test_a_wait_that_expired_is_no_sight_of_it_and_a_child_of_multiprocessing_fails_too(on_gpus):
    def case(rig):
        tensor = rig.put(torch.ones(4))
        settle(rig)
        if rig.rank == 0:
            with pytest.raises(ringlet.PeerTimeoutError):
                dist.all_reduce(tensor, async_op=True).wait(0.01)
        die_once_all_have_come(rig)
        rig.set_timeout(5)

    with pytest.raises(AssertionError, match="rank 0 did not exit cleanly"):
        on_gpus(2, killed=[1])(case)

"""Faults: the GPU is set free, the process lives, and the error names the rank."""

import contextlib
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import ringlet
from harness import die, eventually
from rigs.steps import (
    die_once_all_have_come,
    next_call_raises,
    settle,
    soon,
    stay_until_rank_0_is_done,
    warm_up,
)
from ringlet._inspect.jobs import find_jobs
from versions import needs_torch


@pytest.mark.parametrize(
    "odd_call",
    [
        lambda rig: dist.all_reduce(rig.put(torch.ones(9))),
        lambda rig: dist.all_reduce(rig.put(torch.ones(8, dtype=torch.int32))),
        lambda rig: dist.all_reduce(rig.put(torch.ones(8)), ReduceOp.MAX),
        lambda rig: dist.broadcast(rig.put(torch.ones(8)), 0),
    ],
    ids=["count", "type", "op", "kind"],
)
def test_a_mismatch_is_reported_at_the_next_call(on_gpus, odd_call):
    @on_gpus(3)
    def _(rig):
        warm_up(rig, 8)
        with pytest.raises(ringlet.MismatchError, match=r"(?s)#2: .*rank 2 \(.* called") as caught:  # noqa: PT012
            odd_call(rig) if rig.rank == 2 else dist.all_reduce(rig.put(torch.ones(8)))
            rig.synchronize()
            dist.barrier(device_ids=[rig.device.index])
        assert list(caught.value.ranks) == [2]
        with pytest.raises(ringlet.MismatchError):
            dist.all_reduce(torch.ones(1))


def test_a_message_of_the_wrong_size_names_both(on_gpus):
    @on_gpus(2)
    def _(rig):
        with pytest.raises(ringlet.MismatchError, match=r"(?s)sends 4 .*expects 5 "):  # noqa: PT012
            (dist.send, dist.recv)[rig.rank](rig.put(torch.ones(4 + rig.rank)), 1 - rig.rank)
            rig.synchronize()
            dist.recv(torch.ones(1), 1 - rig.rank)


@pytest.mark.parametrize("made_the_call", [False, True])
def test_a_killed_rank_is_named(on_gpus, made_the_call):
    @on_gpus(3, killed=[1])
    def _(rig):
        warm_up(rig)
        tensor = rig.put(torch.ones(4))
        if rig.rank == 1:
            with rig.held():
                if made_the_call:
                    dist.all_reduce(tensor)
                dist.barrier()
                time.sleep(0.1)
                die()
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        dist.barrier()
        assert list(next_call_raises(rig, ringlet.PeerLostError).ranks) == [1]
        assert work.is_completed()
        assert not work.is_success()
        assert isinstance(work.exception(), ringlet.PeerLostError)
        with pytest.raises(RuntimeError, match="lost rank 1"):
            work.get_future().wait()


def test_the_survivors_carry_on(on_gpus):
    @on_gpus(3, killed=[2])
    def _(rig):
        settle(rig)
        die_once_all_have_come(rig)
        next_call_raises(rig, ringlet.PeerLostError)
        tensor = rig.put(torch.ones(4))
        dist.all_reduce(tensor, group=ringlet.shrink())
        assert rig.get(tensor).tolist() == [2.0] * 4


@needs_torch("2.16", "torch cannot reconfigure a group")
@pytest.mark.parametrize("bound", [False, True])
def test_a_group_is_reconfigured_after_a_death(on_gpus, bound):
    @on_gpus(3, killed=[0], bound=bound, enable_reconfigure=True)
    def _(rig):
        rig.store.set(f"handle {rig.rank}", dist._get_reconfigure_handle())
        handles = [rig.store.get(f"handle {rank}").decode() for rank in range(3)]
        dist._reconfigure(1, handles).wait()
        settle(rig)
        die_once_all_have_come(rig, 0)
        next_call_raises(rig, ringlet.PeerLostError)
        dist._reconfigure(2, [handles[2], handles[1]]).wait()
        gathered = rig.put(torch.zeros(2))
        dist.all_gather_single(gathered, rig.put(torch.tensor([float(rig.rank)])))
        assert rig.get(gathered).tolist() == [2.0, 1.0]


@pytest.mark.parametrize("stage", ["no communicator", "not connected", "connected", "message"])
def test_a_rank_that_never_calls_is_named(on_gpus, stage):
    @on_gpus(2, bound=stage == "not connected")
    def _(rig):
        tensor = rig.put(torch.ones(4))
        if stage == "connected":
            warm_up(rig)
        if rig.rank == 0:
            rig.set_timeout(0.4)
            with pytest.raises(ringlet.PeerTimeoutError) as caught:  # noqa: PT012
                dist.recv(tensor, 1) if stage == "message" else dist.all_reduce(tensor)
                rig.synchronize()
                dist.all_reduce(tensor)
            assert list(caught.value.ranks) == [1]
            assert ("recv" if stage == "message" else "all_reduce") in str(caught.value)
            assert "holds up 1 rank" in str(caught.value)
        stay_until_rank_0_is_done(rig)


@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_status_sees_a_call_on_the_gpu(on_gpus, call):
    @on_gpus(2, bound=True)
    def _(rig):
        tensor = rig.put(torch.ones(4))
        dist.send(tensor, 1) if rig.rank == 0 else dist.recv(tensor, 0)
        warm_up(rig)

        def is_seen():
            with find_jobs(os.getpid()) as [job]:
                answer = job.ask(with_calls=False)
            pending = answer["ranks"][0]["call"] or {}
            found = answer["culprits"], pending.get("name"), pending.get("device")
            return found == ([1], call, "cuda") or time.sleep(0.1)

        if rig.rank == 1:
            eventually(is_seen)
        message = dist.send if rig.rank else dist.recv
        message(tensor, 1 - rig.rank) if call == "recv" else dist.all_reduce(tensor)
        rig.synchronize()


def test_a_host_that_runs_far_ahead_is_stopped(on_gpus):
    """It makes more calls than a real GPU's launch queue holds."""

    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        if rig.rank == 0:
            tensor = rig.put(torch.ones(4))
            rig.set_timeout(0.4)
            with pytest.raises(ringlet.PeerTimeoutError):  # noqa: PT012
                for _ in range(20_000):
                    dist.all_reduce(tensor)
                rig.synchronize()
                dist.all_reduce(tensor)
            rig.synchronize()
        stay_until_rank_0_is_done(rig)


@pytest.mark.parametrize("ending", ["the GPU goes on", "ctrl-c"])
def test_a_host_waits_when_it_is_256_calls_ahead(on_gpus, ending):
    @on_gpus(1)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(torch.ones(4))
        one_more = threading.Thread(target=dist.all_reduce, args=[tensor])
        with rig.held():
            works = [dist.all_reduce(tensor, async_op=True) for _ in range(256)]
            assert not works[0].is_completed()
            if ending == "ctrl-c":
                soon(lambda: os.kill(os.getpid(), signal.SIGINT))
                with pytest.raises(KeyboardInterrupt):
                    dist.all_reduce(tensor)
            else:
                one_more.start()
                one_more.join(0.3)
                assert one_more.is_alive()
        if ending == "ctrl-c":
            next_call_raises(rig, ringlet.AbortedError)
        else:
            one_more.join()
            dist.barrier(device_ids=[rig.device.index])
            assert all(work.is_completed() for work in works)


@pytest.mark.parametrize("call", ["all_reduce", "message"])
def test_a_call_that_only_some_ranks_capture_is_a_mismatch(on_gpus, call):
    @on_gpus(2, bound=True)
    def _(rig):
        def step():
            message = dist.recv if rig.rank else dist.send
            message(tensor, 1 - rig.rank) if call == "message" else dist.all_reduce(tensor)

        tensor = rig.put(torch.ones(4))
        step()
        settle(rig)
        if rig.rank == 0:
            with rig.capture():
                step()
            rig.store.set("captured", "")
        else:
            rig.store.wait(["captured"])
            # It may be found before the call returns.
            with contextlib.suppress(ringlet.MismatchError):
                step()
        eventually(lambda: ringlet.status().error)
        assert "in a CUDA graph" in str(next_call_raises(rig, ringlet.MismatchError))


def test_a_rank_that_has_left_is_a_fault_only_for_a_replay(on_gpus):
    @on_gpus(2)
    def _(rig):
        tensor = rig.put(torch.ones(4))
        settle(rig)
        with rig.capture() as graph:
            dist.all_reduce(tensor)
        graph.replay()
        settle(rig)
        if rig.rank == 1:
            dist.destroy_process_group()
            rig.store.set("left", "")
        else:
            rig.store.wait(["left"])
            rig.set_timeout(0.1)
            time.sleep(0.4)
            assert ringlet.status().error is None
            graph.replay()
            assert next_call_raises(rig, ringlet.PeerLostError).ranks == [1]
        stay_until_rank_0_is_done(rig)


def test_a_gpu_that_never_gets_there_times_out(on_gpus):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(torch.ones(4))
        if rig.rank == 1:
            with rig.held():
                dist.all_reduce(tensor)
                dist.barrier()
                stay_until_rank_0_is_done(rig)
            next_call_raises(rig, ringlet.PeerTimeoutError)
            return
        dist.barrier()
        rig.set_timeout(0.4)
        dist.all_reduce(tensor)
        assert "GPU has not finished" in str(next_call_raises(rig, ringlet.PeerTimeoutError))
        stay_until_rank_0_is_done(rig)


@pytest.mark.parametrize("stage", ["no communicator", "not connected", "connected"])
@pytest.mark.parametrize("how", ["ctrl-c", "abort"])
def test_any_wait_can_be_ended(on_gpus, stage, how):
    @on_gpus(2, bound=stage == "not connected")
    def _(rig):
        if stage == "connected":
            dist.barrier(device_ids=[rig.device.index])
        if rig.rank == 0:
            rig.put(torch.ones(1))
            stop = {
                "ctrl-c": lambda: os.kill(os.getpid(), signal.SIGINT),
                "abort": dist.group.WORLD.abort,
            }
            soon(stop[how])
            with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else ringlet.AbortedError):
                dist.barrier(device_ids=[rig.device.index])
            next_call_raises(rig, ringlet.AbortedError)
        stay_until_rank_0_is_done(rig)

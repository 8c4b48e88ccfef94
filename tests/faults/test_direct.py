"""Faults while ranks use each other's memory, or run a call on several threads."""

import ctypes
import gc
import itertools
import os
import signal
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, World, die, eventually, state_of
from machines.memory import heap_bytes, is_shared, resident

MIB = 1 << 20
PR_SET_DUMPABLE = 4


def peer_pid(rank):
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    return pids[1 - rank]


def stop_in_mid_call(peer, tensor, threads):
    """Starts an all_reduce of ones, and stops the peer at one of the first sums that it writes."""
    work, values = dist.all_reduce(tensor, async_op=True), tensor.numpy()
    while values[len(values) // int(threads) // 2 + 2048] == 1:
        pass
    os.kill(peer, signal.SIGSTOP)
    return work


@pytest.mark.parametrize(("end", "threads"), [("timeout", "1"), ("timeout", "3"), ("signal", "1")])
def test_a_peer_that_wakes_after_the_call_has_failed_writes_nothing_and_gets_an_error(end, threads):
    failed = FORK.Event()

    def main(rank):
        peer, block = peer_pid(rank), ringlet.empty(200 * MIB, torch.int32).fill_(1)
        tensor = block[: 160 * MIB]
        if rank == 1:
            with pytest.raises(ringlet.Error):
                dist.all_reduce(tensor)
            return failed.set()
        if (child := os.fork()) == 0:
            os._exit(int(not (failed.wait(60) and block.numpy().all())))
        work = stop_in_mid_call(peer, tensor, threads)
        if end == "timeout":
            dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
        else:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            with pytest.raises(ringlet.PeerTimeoutError if end == "timeout" else KeyboardInterrupt):
                work.wait()
            assert work.is_completed()
            assert (tensor.min(), tensor.max(), is_shared(tensor)) == (1, 2, False)
            tensor.fill_(7)
        finally:
            os.kill(peer, signal.SIGCONT)
        assert os.waitpid(child, 0)[1] == 0
        assert (tensor == 7).all()
        del work, tensor, block
        gc.collect()
        assert heap_bytes() < MIB

    World().run(2, main, env={"RINGLET_THREADS": threads})


@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "message"])
@pytest.mark.parametrize("empty", [ringlet.empty, torch.empty], ids=["shared", "private"])
def test_a_late_peer_never_takes_what_was_written_after_the_call_failed(call, empty):
    def run(rank, tensor):
        if call == "message":
            return dist.recv(tensor, 0) if rank else dist.send(tensor, 1)
        return dist.all_reduce(tensor) if call == "all_reduce" else dist.broadcast(tensor, 0)

    def main(rank):
        peer, tensor = peer_pid(rank), empty(MIB, dtype=torch.int32).zero_()
        # After two calls, the kernel is on trial.
        run(rank, tensor), run(rank, tensor)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(ringlet.Error):
                run(rank, tensor)
            return done.set()
        eventually(lambda: state_of(peer) == "T")
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        with pytest.raises(ringlet.PeerTimeoutError):
            run(rank, tensor.fill_(1))
        assert (tensor == 1).all()
        assert is_shared(tensor) == (empty is ringlet.empty)
        tensor.fill_(7)
        os.kill(peer, signal.SIGCONT)
        assert done.wait(60)
        assert (tensor == 7).all()

    done = FORK.Event()
    World().run(2, main)


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("empty", [ringlet.empty, torch.empty], ids=["shared", "private"])
def test_survivors_of_a_death_in_mid_call_go_on_with_the_same_tensor(empty, threads):
    def main(rank):
        tensor = empty(8 * MIB, dtype=torch.float32).zero_()
        dist.all_reduce(tensor)
        if rank == 1:
            threading.Timer(0.1, die).start()
        with pytest.raises(ringlet.PeerLostError) as caught:
            all(dist.all_reduce(tensor) is None for _ in itertools.count())
        assert list(caught.value.ranks) == [1]
        assert resident("ringlet-tensors") <= tensor.nbytes
        dist.all_reduce(tensor.fill_(rank + 1), group=ringlet.shrink())
        assert (tensor == 4).all()
        eventually(lambda: not lane_threads())

    World().run(3, main, env={"RINGLET_THREADS": threads}, may_die=[1])


def lane_threads():
    names = (task / "comm" for task in Path("/proc/self/task").iterdir())
    return [name for name in names if name.read_text() == "ringlet-lane\n"]


@pytest.mark.parametrize("from_call", [0, 3])
def test_calls_go_on_when_the_kernel_refuses_to_copy(from_call):
    def main(rank):
        for call in range(8):
            if call == from_call:
                # Root may read any process.
                os.setuid(1001 + rank) if os.getuid() == 0 else None
                ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
            sent, received = (
                torch.full((MIB,), call + 10 * rank),
                torch.zeros(MIB, dtype=torch.long),
            )
            send = dist.isend(sent, 1 - rank)
            dist.recv(received, 1 - rank)
            send.wait()
            assert (received == call + 10 * (1 - rank)).all()
            dist.all_to_all_single(received, sent)
            assert (received.view(2, -1).t() == torch.tensor([call, call + 10])).all()
        dist.destroy_process_group()

    World().run(2, main)

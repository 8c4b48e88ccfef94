"""A rank that does not come is named, with what it is doing instead."""

import contextlib
import logging
import logging.handlers
import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, eventually, logged_warnings, run_processes


def be_impatient(group=None, seconds=1):
    (group or dist.group.WORLD).set_timeout(timedelta(seconds=seconds))


def test_a_rank_that_never_makes_the_call(world):
    all_told = FORK.Barrier(5)

    def main(rank):
        dist.all_reduce(torch.ones(1))
        be_impatient(seconds=2)
        if rank == 2:
            eventually(lambda: ringlet.status().error)
        with pytest.raises(ringlet.PeerTimeoutError) as caught:
            dist.barrier()
        # A slow rank may still be asking rank 2 what it does.
        all_told.wait(60)
        assert caught.value.ranks == [2]
        assert "barrier #2" in str(caught.value)
        assert "rank 2 last finished all_reduce #1, and is not waiting" in str(caught.value)

    world.run(5, main)


def test_a_deadlock_between_groups_shows_the_other_wait(world):
    def main(rank):
        other = dist.new_group([0, 1])
        if rank == 1:
            with pytest.raises(ringlet.PeerLostError):
                dist.broadcast(torch.ones(1), 0, other)
            return None
        be_impatient()
        with pytest.raises(ringlet.PeerTimeoutError) as caught:
            dist.barrier()
        return str(caught.value)

    assert re.search(r'for rank 0 \(.*\) in group "1": broadcast #1', world.run(2, main)[0])


def test_a_stopped_rank_is_named_as_not_answering(world):
    pid = FORK.Value("i")

    def main(rank):
        dist.barrier()
        if rank == 1:
            pid.value = os.getpid()
            return os.kill(pid.value, signal.SIGSTOP)
        be_impatient()
        with pytest.raises(ringlet.PeerTimeoutError, match="rank 1 does not answer"):
            dist.barrier()
        os.kill(pid.value, signal.SIGCONT)

    world.run(2, main)


def test_a_message_that_never_comes_breaks_the_group(world):
    def main(rank):
        if rank == 1:
            return eventually(lambda: ringlet.status().error)
        be_impatient(seconds=0.2)
        with pytest.raises(ringlet.PeerTimeoutError, match="recv") as caught:
            dist.recv(torch.ones(1), 1)
        assert caught.value.ranks == [1]

    world.run(2, main)


def test_a_message_that_moves_outlasts_the_timeout(world):
    timeout = 1

    def main(rank):
        tensor, post = torch.ones(4 << 20), dist.irecv if rank else dist.isend
        be_impatient(group := dist.new_group(), timeout)
        # More are queued ahead of the last message, until the wait for it is long on both ranks.
        for count in (2**power for power in range(5, 15)):
            dist.barrier()
            works = [post(tensor, 1 - rank, group) for _ in range(count)]
            start = time.monotonic()
            works[-1].wait()
            dist.all_reduce(waited := torch.tensor(time.monotonic() - start), dist.ReduceOp.MIN)
            if waited > 1.5 * timeout:
                return
        pytest.fail("no wait was longer than the timeout")

    world.run(2, main)


def test_other_traffic_does_not_put_off_the_timeout_of_a_message(world):
    def main(rank):
        tensor, move = torch.ones(100_000), dist.recv if rank else dist.send
        moved_at = []

        def chatter():
            with contextlib.suppress(ringlet.Error):
                while True:
                    move(tensor, 1 - rank, tag=1)
                    moved_at.append(time.monotonic())

        thread = threading.Thread(target=chatter)
        thread.start()
        if rank == 1:
            eventually(lambda: moved_at)
            start = time.monotonic()
            be_impatient(seconds=2)
            with pytest.raises(ringlet.PeerTimeoutError):
                dist.recv(torch.ones(1), 0)
            assert moved_at[-1] > start + 1, "there was no other traffic"
        thread.join()

    world.run(2, main)


@pytest.mark.parametrize("through", ["a blocking call", "a future"])
def test_a_long_wait_logs_one_warning_and_goes_on(world, through):
    warned = FORK.Event()

    def main(rank):
        records = logging.handlers.BufferingHandler(100)
        records.addFilter(lambda record: warned.set() or True)
        if rank == 0:
            logging.getLogger("ringlet").addHandler(records)
        if rank == 2:
            assert warned.wait(30)
            time.sleep(1.2)
        work = dist.all_reduce(torch.ones(1), async_op=through == "a future")
        if work:
            work.get_future().wait()
        return [record.getMessage() for record in records.buffer]

    [warning] = world.run(3, main, options=ringlet.Options(warn_after="1s"))[0]
    assert warning.startswith('group "0": all_reduce #1 has waited 1s for rank 2 (pid ')


@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_is_late_for_set_up_is_warned_of_once(late, tmp_path):
    warned = FORK.Event()

    def main(rank):
        store, options = dist.FileStore(str(tmp_path / "store")), ringlet.Options(warn_after=0.2)
        if rank == late:
            assert warned.wait(30)
            time.sleep(0.5)
        with logged_warnings() as warnings:
            logging.getLogger("ringlet").addFilter(lambda record: warned.set() or True)
            ringlet.process_group(store, rank, 2, options=options).shutdown()
        return warnings

    [warning] = run_processes(2, main)[1 - late]
    assert re.search(rf"set-up has waited \d+s for rank {late}, and goes on waiting", warning)


def test_status_shows_who_is_slow(world):
    go = FORK.Event()

    def main(rank):
        dist.all_reduce(torch.ones(256))
        dist.send(torch.ones(2), 1) if rank == 0 else dist.recv(torch.ones(2))
        if rank == 1:
            go.wait()
        works = [dist.broadcast(torch.ones(1), 1, async_op=True), dist.barrier(async_op=True)]
        if rank == 0:
            eventually(lambda: ringlet.status().waiting_for.get(1, 0) > 0.2)
        status = ringlet.status()
        go.set()
        works[-1].wait()
        return status

    status = world.run(2, main)[0]
    assert list(status.peers) == list(status.waiting_for) == [1]
    assert status.peers[1].transport == ("shm" if world.is_one_host else "tcp")
    assert status.peers[1].waited > 0.1
    assert [(call.name, call.seq) for call in status.pending] == [("broadcast", 2), ("barrier", 3)]
    assert [call.name for call in status.recent] == ["all_reduce", "send"]
    assert (status.totals["all_reduce"].calls, status.totals["all_reduce"].nbytes) == (1, 1024)
    assert status.error is None
    assert "all_reduce #1, 1 KiB of float32" in str(status)


def test_the_rank_at_the_end_of_a_chain_of_waits_is_named(world):
    def main(rank):
        dist.barrier()
        if rank == 3:
            return eventually(lambda: ringlet.status().error)
        if rank == 0:
            be_impatient(seconds=2)
        with pytest.raises(ringlet.PeerTimeoutError, match=r"rank 1 .* for rank 2") as caught:
            dist.recv(torch.ones(1), rank + 1)
        assert caught.value.ranks == [3]

    world.run(4, main)

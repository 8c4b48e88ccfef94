"""What goes wrong before a group exists is named too."""

import functools
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, Died, die, eventually, run_processes


@pytest.fixture
def join(tmp_path, world):
    def join(rank, size, timeout=60):
        os.environ.update(world.environment(rank))
        store, limit = dist.FileStore(f"{tmp_path}/store", -1), timedelta(seconds=timeout)
        dist.init_process_group("ringlet", store=store, rank=rank, world_size=size, timeout=limit)

    return join


def refusal(kind, attempt):
    with pytest.raises(kind) as caught:
        attempt()
    return caught.value


@pytest.mark.parametrize("absent", [0, 2])
def test_a_missing_rank(join, absent):
    def main(rank):
        if rank != absent:
            assert refusal(ringlet.PeerTimeoutError, lambda: join(rank, 4, 2)).ranks == [absent]

    run_processes(4, main)


def test_the_time_in_a_slow_store_counts_towards_the_timeout():
    timeout, delay = 3, 0.6

    class SlowStore(dist.Store):
        inner, calls = dist.HashStore(), 0

        def slowly(self, name, *args):
            self.calls += 1
            time.sleep(delay)
            return getattr(self.inner, name)(*args)

    for name in ("add", "check", "compare_set", "delete_key", "get", "multi_get", "set"):
        setattr(SlowStore, name, functools.partialmethod(SlowStore.slowly, name))

    def main(_):
        store = SlowStore()
        with pytest.raises(ringlet.PeerTimeoutError):
            ringlet.process_group(store, 0, 2, timeout=timeout)
        return store.calls

    # The last look, and telling the others, take a few more.
    assert run_processes(1, main)[0] <= timeout / delay + 8


@pytest.mark.parametrize("ranks", [(0, 1, 1), (0, 0)])
def test_two_processes_with_one_rank(join, ranks):
    def main(index):
        return refusal(ringlet.MismatchError, lambda: join(ranks[index], 4, 3600))

    for error in run_processes(len(ranks), main):
        assert error.ranks == [ranks[-1]]
        assert f"two processes are rank {ranks[-1]}" in str(error)


def test_a_second_process_that_comes_after_the_group_has_formed(join):
    formed, refused = FORK.Event(), FORK.Event()

    def main(index):
        if index < 2:
            join(index, 2)
            formed.set()
            refused.wait()
            return dist.barrier()
        formed.wait()
        assert refusal(ringlet.MismatchError, lambda: join(1, 2, 3600)).ranks == [1]
        refused.set()

    run_processes(3, main)


def test_ranks_that_disagree_on_the_world_size(join):
    def main(rank):
        return refusal(ringlet.MismatchError, lambda: join(rank, 2 + rank, 3600))

    for error in run_processes(2, main):
        assert "world size 2" in str(error)
        assert "world size 3" in str(error)


def test_ranks_that_disagree_on_a_setting(join):
    def main(rank):
        os.environ["RINGLET_SLOT_SIZE"] = ["1M", "64K"][rank]
        assert "slot_size" in str(refusal(ValueError, lambda: join(rank, 2, 3600)))

    run_processes(2, main)


def test_destroy_and_init_again_with_one_rank_late(join):
    def main(rank):
        for late in (0, 1, 2, None):
            time.sleep(0.3 * (rank == late))
            join(rank, 3)
            dist.all_reduce(total := torch.ones(1))
            assert total.item() == 3
            time.sleep(0.1 * (rank != late))
            dist.destroy_process_group()

    run_processes(3, main)


def test_a_restart_ignores_what_a_half_made_group_left(join, tmp_path):
    store, all_wait = dist.FileStore(f"{tmp_path}/store", -1), FORK.Barrier(3)

    def is_half_made():
        """Rank 0's announcement, its counter, and the entries of ranks 1 and 2 are there."""
        return sum("ringlet" in key for key in store.list_keys()) >= 4

    def die_while_waiting():
        eventually(is_half_made)
        all_wait.wait()
        die()

    def crash(rank):
        threading.Thread(target=die_while_waiting).start()
        join(rank, 4)

    def main(rank):
        time.sleep(0.3 * (rank == 0))
        join(rank, 2)
        dist.barrier()

    assert run_processes(3, crash, may_die=range(3)) == [Died(-signal.SIGKILL)] * 3
    assert is_half_made()
    run_processes(2, main)


def test_ctrl_c_while_waiting_for_the_others(join):
    import ringlet._torch.registration  # noqa: F401 (or Ctrl-C may come during the import)

    def main(rank):
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            join(1, 2, 3600)
        assert ".join(" in str(caught.traceback[-1].statement), "it came before the wait"

    run_processes(1, main)


def test_a_rank_that_does_not_make_the_subgroup(world):
    done = FORK.Value("i")

    def main(rank):
        if rank == 1:
            return eventually(lambda: done.value)
        limit = timedelta(seconds=1)
        error = refusal(ringlet.PeerTimeoutError, lambda: dist.new_group(timeout=limit))
        assert "rank 1 has not made this group" in str(error)
        done.value = 1

    world.run(2, main)

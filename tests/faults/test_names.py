"""Whatever names a rank says which process it is, and on which host."""

import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, die, eventually, limit_memory, logged_warnings, run_processes


class Processes:
    def __init__(self):
        self._pids = FORK.Array("i", 8)

    def enter(self, index):
        self._pids[index] = os.getpid()

    def __getitem__(self, index):
        return f"pid {self._pids[index]} on {socket.gethostname()}"


@pytest.fixture
def at():
    return Processes()


@pytest.fixture
def run(world, at):
    """Runs `function(rank, group)` on global ranks 1 to 3, so that no group rank passes for one."""

    def run(function, **how):
        def main(rank):
            at.enter(rank)
            group = dist.new_group([1, 2, 3])
            return rank and function(rank, group)

        return world.run(4, main, **how)[1:]

    return run


def message_of(kind, attempt):
    with pytest.raises(kind) as caught:
        attempt()
    return str(caught.value)


def test_calls_that_differ(run, at):
    def main(rank, group):
        tensor = torch.ones(8 + (rank == 2))
        return message_of(ringlet.MismatchError, lambda: dist.all_reduce(tensor, group=group))

    for message in run(main):
        assert f"ranks 1, 3 ({at[1]}, {at[3]}) called" in message
        assert f"rank 2 ({at[2]}) called" in message


def test_a_message_that_does_not_fit(run, at):
    def main(rank, group):
        if rank == 3:
            return message_of(ringlet.MismatchError, lambda: dist.recv(torch.ones(2), 1, group))
        return rank == 1 and dist.send(torch.ones(1), 3, group)

    message = run(main)[2]
    assert f"rank 1 ({at[1]}) sends" in message
    assert f"rank 3 ({at[3]}) expects" in message


def test_a_rank_that_dies_and_then_one_that_does_not_shrink(run, at):
    done = FORK.Event()

    def main(rank, group):
        dist.barrier(group)
        if rank == 3:
            die()
        lost = message_of(ringlet.PeerLostError, lambda: [dist.barrier(group) for _ in range(2)])
        if rank == 2:
            return lost, done.wait(60)
        late = message_of(ringlet.PeerTimeoutError, lambda: ringlet.shrink(group, timeout=0.5))
        done.set()
        return lost, late

    (first, late), (second, _), _ = run(main, may_die=[3])
    assert f"lost rank 3 ({at[3]}): " in first
    assert f"lost rank 3 ({at[3]}): " in second
    assert f"for rank 2 ({at[2]})" in late


def test_ranks_that_are_late_in_the_warning_and_in_a_monitored_barrier(run, at):
    def main(rank, group):
        if rank != 1:
            return eventually(lambda: ringlet.status(group).error)
        limit = timedelta(seconds=1.5)
        with logged_warnings() as warnings:
            error = message_of(RuntimeError, lambda: group.monitored_barrier(limit, True))
        return *warnings, error

    warning, error = run(main, env={"RINGLET_WARN_AFTER": "0.3s"})[0]
    assert "Ranks 2, 3 failed to pass monitoredBarrier" in error
    for message in (warning, error):
        assert f"for ranks 2, 3 ({at[2]}, {at[3]})" in message
        assert f"\n  rank 3 ({at[3]}) has made no collective call" in message


def test_an_abort(run, at):
    def main(rank, group):
        if rank == 2:
            group.abort()
        return message_of(ringlet.AbortedError, lambda: dist.barrier(group))

    for message in run(main):
        assert f"aborted by rank 2 ({at[2]}): " in message


def test_a_local_failure(run, at):
    def main(rank, group):
        dist.barrier(group)
        # An input that is also the output has to be copied.
        tensor = torch.empty(3 << 28, dtype=torch.uint8)
        if rank == 2:
            limit_memory(spare=256 << 20)
            call = lambda: dist.all_to_all_single(tensor, tensor, group=group)  # noqa: E731
        else:
            call = lambda: dist.barrier(group)  # noqa: E731
        with pytest.raises(ringlet.Error) as caught:
            call()
        return caught.value

    for error in run(main):
        assert str(error).startswith(f'group "1" failed on rank 2 ({at[2]}): could not allocate')
        assert error.ranks == [2]


def join(folder, rank, size, timeout=60, backend="ringlet", **env):
    os.environ.update({"RINGLET_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"} | env)
    store, limit = dist.FileStore(f"{folder}/store", -1), timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)


@pytest.mark.parametrize(
    "places", [[(0, 2), (0, 2)], [(0, 2), (1, 3)]], ids=["same rank", "other size"]
)
def test_two_that_disagree_at_set_up(tmp_path, at, places):
    def main(index):
        at.enter(index)
        return message_of(ringlet.MismatchError, lambda: join(tmp_path, *places[index]))

    for message in run_processes(2, main):
        assert at[0] in message
        assert at[1] in message


@pytest.mark.parametrize("failing", [0, 1])
def test_a_local_failure_at_set_up(tmp_path, at, failing):
    def main(rank):
        at.enter(rank)
        name = "absent0" if rank == failing else "lo"
        settings = {"RINGLET_TRANSPORT": "tcp", "RINGLET_SOCKET_IFNAME": name}
        return message_of(Exception, lambda: join(tmp_path, rank, 2, **settings))

    message = run_processes(2, main)[1 - failing]
    assert f"failed on rank {failing} ({at[failing]}): " in message
    assert "absent0" in message


@pytest.mark.parametrize("on_gloo", [0, 1])
def test_a_rank_on_another_backend(tmp_path, on_gloo):
    def main(rank):
        if rank == on_gloo:
            return message_of(RuntimeError, lambda: join(tmp_path, rank, 2, 1, "gloo"))
        return message_of(ringlet.PeerTimeoutError, lambda: join(tmp_path, rank, 2, 1))

    assert "may be on another backend" in run_processes(2, main)[1 - on_gloo]

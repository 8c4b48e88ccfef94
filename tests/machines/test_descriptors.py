"""A rank that runs out of descriptors says so to all, unless a higher soft limit gives it more."""

import os
import re
import resource
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, World, eventually, run_processes
from machines.confine import exercise, pass_around, run_confined, use_up_descriptors

PLACEMENTS = ["shm", "tcp", "mixed"]


def check_blame(error, culprit):
    assert not isinstance(error, ringlet.PeerLostError | ringlet.PeerTimeoutError), error
    assert "ulimit -n" in str(error)
    assert error.ranks == [culprit]
    assert re.findall(r"rank (\d+) \(pid", str(error)) == [str(culprit)]


def make_groups(rank):
    for _ in range(20):
        dist.barrier(dist.new_group())


def run_out(placement, culprit, attempt, prepare=lambda: None, size=3, but=0):
    """Each rank stays until all have failed, so that none learns of it from another's exit."""
    ready, told = FORK.Barrier(size), FORK.Barrier(size)

    def main(rank):
        prepare()
        files = use_up_descriptors(but=but) if rank == culprit else []
        ready.wait(60)
        with pytest.raises(ringlet.Error) as caught:
            attempt(rank)
        told.wait(60)
        for file in files:
            os.close(file)
        check_blame(caught.value, culprit)

    assert run_confined(size, lambda rank: None, main, placement) == [None] * size


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("culprit", [0, 2], ids=["dials or shares", "accepts or maps"])
def test_in_a_new_group(placement, culprit):
    run_out(placement, culprit, make_groups)


@pytest.mark.parametrize("but", [1, 2, 5])
@pytest.mark.parametrize("culprit", [0, 3])
def test_some_way_into_a_new_group(culprit, but):
    run_out("tcp", culprit, make_groups, size=4, but=but)


@pytest.mark.parametrize("placement", ["shm", "tcp"])
@pytest.mark.parametrize("culprit", [0, 1], ids=["sender", "receiver"])
@pytest.mark.parametrize("is_first_call", [True, False])
def test_at_the_first_message_to_a_peer(placement, culprit, is_first_call):
    def prepare():
        if not is_first_call:
            dist.group.WORLD.send([torch.ones(1)], dist.get_rank(), 0).wait()

    def attempt(rank):
        if rank == 0:
            dist.send(torch.ones(1), 1)
        dist.recv(torch.ones(1), 0 if rank == 1 else 1)

    run_out(placement, culprit, attempt, prepare)


def test_with_more_peers_than_the_reserve_holds_links_for():
    def attempt(rank):
        dist.recv(torch.ones(1), 1 if rank == 0 else 0)

    def prepare():
        dist.group.WORLD.send([torch.ones(1)], dist.get_rank(), 1).wait()

    run_out("tcp", 0, attempt, prepare, size=32)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("culprit", "but"), [(0, 0), (1, 0), (1, 1), (2, 7)])
def test_at_set_up(placement, culprit, but):
    port, connected, told = FORK.Value("i"), FORK.Barrier(4), FORK.Barrier(4)

    def main(rank):
        if rank == 3:
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            port.value = server.port
            return connected.wait(60), told.wait(60)
        os.environ.update(World(placement).environment(rank))
        eventually(lambda: port.value)
        store = dist.TCPStore("127.0.0.1", port.value)
        # Python needs descriptors for the modules that the first group loads.
        dist.init_process_group("ringlet", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
        connected.wait(60)
        files = use_up_descriptors(but=but) if rank == culprit else []
        with pytest.raises(ringlet.Error) as caught:
            dist.init_process_group("ringlet", None, timedelta(hours=1), 3, rank, store)
        for file in files:
            os.close(file)
        told.wait(60)
        check_blame(caught.value, culprit)

    run_processes(4, main)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_rank_that_needs_no_new_stream_goes_on_and_can_be_waited_for(placement):
    def main(rank):
        dist.all_reduce(torch.ones(1))
        files = use_up_descriptors() if rank == 1 else []
        time.sleep(0.5 * (rank == 1))
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == 3
        for file in files:
            os.close(file)

    World(placement).run(3, main)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("culprit", [0, 2])
def test_a_soft_limit_that_is_reached_is_raised(placement, culprit):
    def main(rank):
        if rank == culprit:
            use_up_descriptors(hard=False)
        exercise(rank)

    World(placement).run(3, main)


def test_200_groups_under_the_usual_soft_limit():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 2048:
        pytest.skip("needs a hard limit of 2,048 descriptors")

    def main(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        limits = []
        for group in (dist.new_group() for _ in range(200)):
            dist.all_to_all_single(
                ranks := torch.empty(3), torch.full((3,), rank * 1.0), group=group
            )
            assert ranks.tolist() == [0, 1, 2]
            pass_around(group, 10_000)
            limits.append(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
            # The rest of the program still has room.
            assert len(os.listdir("/proc/self/fd")) < 0.9 * limits[-1]
        assert (limits[50], limits[-1]) == (1024, 2048)

    World("tcp").run(3, main)

"""Ranks with one network share memory whatever else divides them, unless a sandbox forbids it."""

import logging.handlers
import os

import pytest

from machines.confine import (
    become,
    exercise,
    hide_proc,
    needs_root,
    own_mounts_and_name,
    own_pids,
    own_users,
    refuse,
    run_confined,
)

ALL_SHARE = [[1, 2], [0, 2], [0, 1]]

CONTAINERS = {
    "all are process 1": lambda rank: own_pids(),
    "one has its own pids": lambda rank: rank == 1 and own_pids(),
    "different users": lambda rank: become(1000 * rank),
    "one user under different numbers": lambda rank: own_users([0, 1000, None][rank]),
    "different users that are each root": lambda rank: (become(1000 + rank), own_users(0)),
    "own mounts, IPC and names": lambda rank: own_mounts_and_name(f"box{rank}"),
    "none has /proc": lambda rank: hide_proc(),
    "one has no /proc": lambda rank: rank == 1 and hide_proc(),
    "all at once": lambda rank: (hide_proc(), own_pids(), become(1000 + rank), own_users()),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_with_one_network_share_memory(container):
    needs_root()
    assert run_confined(3, CONTAINERS[container], exercise) == ALL_SHARE


@pytest.mark.parametrize("container", ["all are process 1", "one has no /proc", "all at once"])
def test_containers_on_two_hosts(container):
    needs_root()
    assert run_confined(3, CONTAINERS[container], exercise, "mixed") == [[2], [], [0]]


@pytest.mark.parametrize("placement", ["shm", "tcp"])
@pytest.mark.parametrize("users", [(1000, 1000, 1000), (0, 1000, 0), (1000, 1001, 1002)])
def test_ranks_may_change_their_user_after_init(placement, users):
    def main(rank):
        os.setuid(users[rank])
        return exercise(rank)

    needs_root()
    sharing = run_confined(3, lambda rank: None, main, placement)
    assert sharing == (ALL_SHARE if placement == "shm" else [[], [], []])


@pytest.mark.parametrize(
    ("refused", "sharing"),
    [((0, 1, 2), [[], [], []]), ((0,), [[], [2], [1]]), ((1,), [[2], [], [0]])],
)
def test_a_rank_that_may_not_make_a_memfd_warns_and_uses_tcp(refused, sharing):
    log = logging.handlers.BufferingHandler(100)

    def confine(rank):
        logging.getLogger("ringlet").addHandler(log)
        if rank in refused:
            refuse("memfd_create")

    def main(rank):
        warnings = [it for it in log.buffer if "memfd: Operation not permitted" in it.getMessage()]
        assert len(warnings) == (rank in refused)
        return exercise(rank)

    assert run_confined(3, confine, main) == sharing

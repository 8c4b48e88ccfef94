"""Ranks with one network share memory whatever else divides them, unless a sandbox forbids it."""

import hmac
import logging.handlers
import os
import re
import socket
import struct
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, World, eventually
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


@pytest.mark.parametrize("env", [{}, {"RINGLET_SECRET": "known to every rank"}])
def test_the_key_in_the_store_is_not_enough_to_pose_as_a_rank(env):
    def own_token():
        own = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
        rows = re.findall(r"(\d+) @ringlet-(\w{24})$", Path("/proc/net/unix").read_text(), re.M)
        return next(token for inode, token in rows if f"socket:[{inode}]" in own)

    def main(rank):
        store, token = dist.distributed_c10d._get_default_store(), own_token()
        table = store.get(next(key for key in store.list_keys() if key.endswith("ringlet")))
        # It follows a signature if there is one, a length, and the start of the table.
        version, key = table[:2], table[41 if env else 9 :][:32]
        # A nonce; then the other rank, the purpose of a link, and zeroes for a credential.
        hello = b"ringlet\0" + version + bytes(16) + bytes([1 - rank]) + bytes(47)
        with socket.socket(socket.AF_UNIX) as line, line.makefile("rb") as replies:
            line.settimeout(60)
            line.connect(f"\0ringlet-{token}")
            line.sendall(hello)
            said = struct.pack("<Q", 12) + bytes.fromhex(token) + hello + replies.read(26)
            line.sendall(hmac.digest(key, said, "sha256"))
            # Zeroes refuse the key. If it is found right, the caller is dropped all the same.
            assert replies.read() == (bytes(32) if env else b"")
        return exercise(rank)

    assert World(env=env).run(2, main) == [[1], [0]]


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


@pytest.mark.parametrize(
    ("syscall", "call"), [("memfd_create", "send"), ("memfd_create", "new_group"), ("bind", "send")]
)
def test_a_sandbox_that_closes_after_init_is_named_on_every_rank(syscall, call):
    told = FORK.Value("i")

    def attempt(rank):
        if call == "new_group":
            return dist.new_group()
        return dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)

    def main(rank):
        if rank == 0:
            refuse(syscall)
        with pytest.raises(ringlet.Error, match="Operation not permitted") as caught:
            attempt(rank)
        assert caught.value.ranks == [0]
        with told.get_lock():
            told.value += 1
        eventually(lambda: told.value == 3)

    assert run_confined(3, lambda rank: None, main) == [None] * 3


def test_a_rank_that_may_not_listen_is_named_on_every_rank():
    for error in run_confined(3, lambda rank: rank == 1 and refuse("bind"), exercise):
        assert error.ranks == [1]
        assert "Operation not permitted" in str(error)

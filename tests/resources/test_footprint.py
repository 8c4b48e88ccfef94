"""Memory is bounded whatever the message, and nothing is left behind."""

import os
import resource
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from harness import FORK, World, die, eventually, run_processes
from reference import all_gather_single, reduce_scatter_single


def shared_bytes():
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "ringlet" in line]
    spans = (line.split()[0].split("-") for line in lines if "memfd:" in line)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def holdings():
    return {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")} | {
        "shared": shared_bytes()
    }


@pytest.mark.parametrize("size", [2, 12])
def test_collectives_share_at_most_4_mib_a_rank(size):
    def main(rank):
        dist.all_reduce(torch.ones(4_000_000))
        assert 0 < shared_bytes() <= size * (4 << 20)

    World().run(size, main)


def test_messages_share_at_most_512_kib_a_pair():
    def main(rank):
        before = shared_bytes()
        send = dist.isend(torch.ones(4_000_000), 1 - rank)
        dist.recv(torch.ones(4_000_000), 1 - rank)
        send.wait()
        assert 0 < shared_bytes() - before <= 512 << 10

    World().run(2, main)


@pytest.mark.parametrize("placement", ["shm", "tcp", "mixed"])
def test_no_call_needs_a_temporary_of_the_tensors_size(placement):
    def main(rank):
        whole, other = torch.ones(3, 16 << 20), torch.ones(3, 16 << 20)
        before = peak_bytes()
        dist.all_reduce(whole)
        dist.all_reduce(whole[:, ::2])
        dist.broadcast(whole, 1)
        all_gather_single(whole, whole[rank])
        reduce_scatter_single(whole[rank], whole.view(-1))
        dist.all_to_all_single(other, whole)
        send = dist.isend(whole, (rank + 1) % 3)
        time.sleep(0.2)
        dist.recv(other, (rank - 1) % 3)
        send.wait()
        assert peak_bytes() - before < 48 << 20

    World(placement).run(3, main)


@pytest.mark.parametrize("placement", ["shm", "tcp"])
@pytest.mark.parametrize("call", ["all_reduce", "message", "a call that fails"])
def test_a_call_whose_work_was_dropped_is_freed_with_no_further_call(placement, call):
    dropped, freed = FORK.Barrier(2), FORK.Barrier(2)

    def main(rank):
        threads = holdings()["task"]
        tensor = torch.ones((16 << 20) + (rank if call == "a call that fails" else 0))
        storage = weakref.ref(tensor.untyped_storage())
        if rank == 1:
            dropped.wait(60)
        if call == "message":
            (dist.irecv if rank else dist.isend)(tensor, 1 - rank)
        else:
            dist.all_reduce(tensor, async_op=True)
        del tensor
        if rank == 0:
            assert storage() is not None
            dropped.wait(60)
        eventually(lambda: storage() is None)
        # Only the group's worker, or its progress thread, stays.
        eventually(lambda: holdings()["task"] <= threads + 1)
        freed.wait(60)

    World(placement).run(2, main)


def test_a_forked_child_does_not_wait_to_free_its_parents_call():
    def main(rank):
        if rank == 1:
            dist.barrier()
            return dist.send(torch.ones(1 << 20), 0)
        work = dist.irecv(torch.ones(1 << 20), 1)
        if (child := os.fork()) == 0:
            del work
            os._exit(len(os.listdir("/proc/self/task")))
        threads = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        dist.barrier()
        work.wait()
        return threads

    assert World("shm").run(2, main)[0] == 1


def test_a_tensor_past_4_gib():
    count = (4 << 30) + 1000

    def main(rank):
        # NumPy asks for huge pages, which spares a million page faults.
        tensor = torch.from_numpy(np.empty(count, np.uint8)).zero_()
        marks = torch.tensor([0, (2 << 30) + 1, (4 << 30) - 1, 4 << 30, count - 1])
        tensor[marks] = rank + 1
        dist.all_reduce(tensor)
        assert tensor[marks].tolist() == [3] * 5
        assert tensor.view(torch.int64).count_nonzero() == 5

    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30:
        pytest.skip("needs 12 GiB of memory")
    World().run(2, main, limit=280)


@pytest.mark.parametrize("placement", ["shm", "tcp"])
def test_a_thousand_groups_leak_nothing(placement):
    def use_a_group(rank):
        group = dist.new_group()
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
        dist.send(torch.ones(1), 1, group) if rank == 0 else dist.recv(torch.ones(1), 0, group)
        dist.destroy_process_group(group)

    def main(rank):
        store = dist.distributed_c10d._get_default_store()
        use_a_group(rank)
        # The first long wait links the two nodes for good, and twice if both dial at once.
        for late in range(2):
            time.sleep(0.3 * (rank == late))
            dist.barrier()
        before, keys = holdings(), store.num_keys()
        # Or the next group's streams would be counted.
        dist.barrier()
        for _ in range(1000):
            use_a_group(rank)
        dist.barrier()
        eventually(lambda: all(n <= before[k] for k, n in holdings().items()))
        assert store.num_keys() == keys
        # A FileStore adds a key when its rank lets go of it.
        dist.barrier()

    World(placement).run(2, main)


def test_destroy_frees_everything_though_the_group_is_still_referenced():
    def main(rank):
        before = holdings()
        dist.init_process_group("ringlet", store=dist.HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD
        dist.irecv(torch.ones(1), 0)
        dist.barrier(async_op=True).wait()
        dist.destroy_process_group()
        eventually(lambda: holdings() == before)
        del group

    run_processes(1, main)


def test_sigkill_leaves_no_file_or_socket():
    def sockets():
        return {line.split()[-1] for line in Path("/proc/net/unix").read_text().splitlines()}

    def main(rank):
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
        own = {os.readlink(path) for path in Path("/proc/self/fd").iterdir() if path.exists()}
        rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        names = {row[-1] for row in rows if f"socket:[{row[6]}]" in own and "ringlet" in row[-1]}
        found.put(names)
        dist.barrier()
        die()

    found = FORK.SimpleQueue()
    World().run(2, main, may_die=[0, 1])
    names = found.get() | found.get()
    assert names
    assert all(name.startswith("@") for name in names)
    assert not names & sockets()

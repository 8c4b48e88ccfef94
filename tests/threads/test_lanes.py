"""Which threads a large collective runs on. Its values are in `conformance`."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from harness import World
from machines.memory import resident

MIB = 1 << 20

# Not forked, so that torch's OpenMP threads may be used.
WITH_OPENMP = """
import os, time, torch, torch.distributed as dist
from pathlib import Path

def nanoseconds():
    tasks = Path("/proc/self/task").iterdir()
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}

torch.set_num_threads(3)
before = nanoseconds()
tensor = torch.ones(1 << 23)
pool = nanoseconds().keys() - before.keys()
dist.init_process_group("ringlet")
time.sleep(0.2)
before = nanoseconds()
for _ in range(20):
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
after = nanoseconds()
assert after.keys() == before.keys() and len(pool) == 2
assert sum(after[task] - before[task] for task in pool) > 5e6
assert (tensor == 1).all()
dist.destroy_process_group()
"""


def lanes():
    return sum("memfd:ringlet " in line for line in open("/proc/self/maps"))


@pytest.mark.parametrize(("threads", "expected"), [("44", 4), ("25", 2), ("61", 1)])
def test_ranks_may_differ_and_use_as_many_lanes_as_all_have_threads_for(threads, expected):
    class Uneven(World):
        def environment(self, rank):
            return {"RINGLET_THREADS": threads[rank]}

    def main(rank):
        dist.all_reduce(torch.ones(1000))
        assert lanes() == 1
        tensor = torch.full((8 * MIB,), rank + 1.0)
        dist.all_reduce(tensor)
        assert (tensor == 3).all()
        assert lanes() == expected
        assert resident("memfd:ringlet ") <= expected * 2 * (4 << 20)

    Uneven().run(2, main)


def test_by_default_a_rank_uses_no_more_threads_than_it_computes_on():
    def main(rank):
        dist.all_reduce(torch.ones(8 * MIB))
        assert torch.get_num_threads() == 1
        assert lanes() == 1

    World().run(2, main)


def test_torchs_own_threads_do_the_work(tmp_path):
    (script := tmp_path / "rank.py").write_text(WITH_OPENMP)
    local = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    env = os.environ | {"RINGLET_THREADS": "3", "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "-m", "torch.distributed.run", *local, script]
    subprocess.run(command, env=env, check=True, timeout=120)

"""How a program tells `run.py` what it computed, how fast, and what carried its traffic."""

import collections
import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def folder():
    """Where this run keeps its files."""
    return Path(sys.argv[1])


def traffic():
    """The calls and bytes that ringlet has carried for this rank, and whether Gloo runs in it."""
    calls, nbytes = collections.Counter(), 0
    for group in dist.distributed_c10d._world.pg_map:
        if group.name() == "ringlet":
            import ringlet

            for name, total in ringlet.status(group).totals.items():
                calls[name] += total.calls
                nbytes += total.nbytes
    return {"calls": dict(calls), "bytes": nbytes, "has_gloo": any("gloo" in t for t in _threads())}


def _threads():
    """Every Gloo group has threads of its own, however it was made."""
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has ended
            yield path.read_text()


def save(results, seconds, rank=None, seen=None):
    """`seen` is the rank's `traffic()`, if the rank is another process."""
    rank = dist.get_rank() if rank is None else rank
    found = {"results": results, "seconds": seconds, **(seen or traffic())}
    torch.save(found, folder() / f"rank-{rank}.pt")

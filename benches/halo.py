"""examples/halo_exchange.py beside the same on mpi4py. Answers are checked.

nox -s bench -- halo [--ranks 2] [--mpi openmpi mpich]

Both run in the same processes, under that MPI's mpiexec, and take turns. A figure is the median
of the turns, each timed on its slowest rank. The ratio is the median of mpi4py's time over ours.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import ringlet

ROOT = Path(__file__).resolve().parent.parent
sys.path += [str(ROOT / "examples"), str(ROOT / "benches/collectives")]
from halo_exchange import exchange, relax  # noqa: E402

ROWS = 16
"""On each rank."""
WIDTHS = (128, 4096, 131072)
TURNS = 21
TURN_SECONDS = 0.02


def mpi_exchange(comm, grid, nobody):
    above = comm.rank - 1 if comm.rank > 0 else nobody
    below = comm.rank + 1 if comm.rank < comm.size - 1 else nobody
    comm.Sendrecv(grid[1], above, 0, grid[-1], below)
    comm.Sendrecv(grid[-2], below, 0, grid[0], above)


def check(comm, exchange, plate):
    own = slice(comm.rank * ROWS, (comm.rank + 1) * ROWS + 2)
    grid, expected = plate[own].copy(), plate.copy()
    for _ in range(3):
        relax(grid), relax(expected)
        exchange(grid)
    if not np.array_equal(grid, expected[own]):
        raise AssertionError(f"{exchange} gives a wrong answer on rank {comm.rank}")


def seconds_each(comm, steps, grid, count):
    comm.barrier()
    start = time.perf_counter()
    for _ in range(count):
        for step in steps:
            step(grid)
    comm.all_reduce(slowest := np.array(time.perf_counter() - start), "max")
    return slowest.item() / count


def be_rank(name):
    import mpi4py

    # Thread support would put a lock in every call.
    mpi4py.rc.thread_level = "single"
    from mpi4py import MPI

    comm = ringlet.connect(timeout=60)
    ways = partial(exchange, comm), partial(mpi_exchange, MPI.COMM_WORLD, nobody=MPI.PROC_NULL)
    for width in WIDTHS:
        plate = np.random.default_rng(width).random((comm.size * ROWS + 2, width))
        grid = plate[: ROWS + 2].copy()
        for way in ways:
            check(comm, way, plate)
        for what, rest in {"exchange": [], "whole step": [relax]}.items():
            count = max(3, int(TURN_SECONDS / seconds_each(comm, [ways[0], *rest], grid, 10)))
            turns = [
                [seconds_each(comm, [way, *rest], grid, count) for way in ways]
                for _ in range(TURNS)
            ]
            ours, theirs = (1e6 * statistics.median(each) for each in zip(*turns, strict=True))
            ratio = statistics.median(mpi / own for own, mpi in turns)
            if comm.rank == 0:
                row = f"{name:9}{width // 128:6} KiB  {what:11}{ours:10.1f}{theirs:10.1f}"
                print(f"{row}{ratio:8.2f}", flush=True)


def main():
    import teams

    tools = ROOT / ".nox/bench"
    installed = [name for name in teams.MPIS if teams.program_of(name, tools).exists()]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mpi", nargs="+", choices=installed, default=installed)
    arguments = parser.parse_args()
    if not arguments.mpi:
        parser.error("no MPI is installed; run this through `nox -s bench -- halo`")
    print(f"{'MPI':9}{'row':>10}  {'timed':11}{'ringlet us':>10}{'mpi4py us':>10}{'ratio':>8}")
    # Each MPI's environment has no ringlet of its own, and no torch.
    os.environ.update(PYTHONPATH=str(Path(ringlet.__file__).parents[1]), RINGLET_SOCKET_IFNAME="lo")
    for name in arguments.mpi:
        command, environment = teams.mpi_python(
            name, arguments.ranks, teams.program_of(name, tools)
        )
        command += [__file__, "--rank-under", name]
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=600)


if __name__ == "__main__":
    be_rank(sys.argv[2]) if sys.argv[1:2] == ["--rank-under"] else main()

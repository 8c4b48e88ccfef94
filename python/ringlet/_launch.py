"""Starts the ranks of the command line's own jobs, unless torchrun has done so."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch._C._distributed_c10d import FileStore

import ringlet._torch.registration  # noqa: F401  (once, and not in each rank)

InitArguments = dict[str, Any]
"""The arguments by which `init_process_group` finds the other ranks."""


def is_launched() -> bool:
    """Whether torchrun, or a launcher with the same variables, started this process."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def run_ranks(size: int, main: Callable[[InitArguments], int]) -> int:
    """Call `main` as this rank of a launched job, or else on `size` new ranks. Returns a status."""
    if is_launched():
        return main({"init_method": "env://"})
    with forked_ranks(size, main) as processes:
        running: dict[Any, int] = {process.sentinel: rank for rank, process in enumerate(processes)}
        while running:
            rank = running.pop(multiprocessing.connection.wait(list(running))[0])
            processes[rank].join()
            status = processes[rank].exitcode or 0
            if status < 0:
                print(f"rank {rank} ended: {signal.strsignal(-status)}", file=sys.stderr)
            if status:
                return 1
    return 0


@contextlib.contextmanager
def forked_ranks(size: int, main: Callable[[InitArguments], int]) -> Iterator[list[BaseProcess]]:
    """Ranks that talk over loopback only, and do not outlive the block. Forking saves each the
    seconds that importing torch takes."""
    fork = multiprocessing.get_context("fork")
    processes: list[BaseProcess] = []
    with tempfile.TemporaryDirectory(prefix="ringlet-") as folder:
        try:
            for rank in range(size):
                process = fork.Process(target=_rank_main, args=(main, folder, rank, size))
                process.start()
                processes.append(process)
            yield processes
        finally:
            for stop in (BaseProcess.kill, BaseProcess.join):
                for started in processes:
                    stop(started)


def _rank_main(main: Callable[[InitArguments], int], folder: str, rank: int, size: int) -> None:
    # Ctrl-C reaches the parent too, which ends the ranks.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(RINGLET_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    store = FileStore(f"{folder}/store", -1)
    sys.exit(main({"store": store, "rank": rank, "world_size": size}))

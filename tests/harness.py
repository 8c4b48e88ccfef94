"""Runs a function on several ranks, each forked from this process, which has imported torch."""

import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import resource
import signal
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DDP and the optimizers load it, which would take seconds on every rank
import torch.distributed as dist

from ringlet._threads.world import World as ThreadWorld
from routes import ROUTES

FORK = multiprocessing.get_context("fork")

PLACEMENTS = {
    "shm": lambda rank: {},
    "threads": lambda rank: {},
    "tcp": lambda rank: {"RINGLET_TRANSPORT": "tcp"},
    # Uneven hosts, whose ranks are not neighbours.
    "mixed": lambda rank: {"_RINGLET_TEST_HOST": "abacab"[rank % 6]},
}

torch.set_num_threads(1)


@dataclass(frozen=True)
class Died:
    """The result of a rank that ended without one."""

    exit_code: int


def _child(function, rank, pipe):
    # A collection would copy every page of the parent's objects.
    gc.freeze()
    # After a fork torch rebuilds its thread pool with no lock, and aborts if threads race to it.
    torch.set_num_threads(1)
    try:
        outcome = ("ok", function(rank))
    except BaseException:
        outcome = ("failed", traceback.format_exc())
    pipe.send_bytes(pickle.dumps(outcome))


def run_processes(size, function, *, may_die=(), limit=120):
    """Call `function(rank)` in `size` processes, and return what each returned."""
    pipes, processes = {}, []
    for rank in range(size):
        ours, theirs = FORK.Pipe(duplex=False)
        processes.append(FORK.Process(target=_child, args=(function, rank, theirs)))
        processes[-1].start()
        theirs.close()
        pipes[rank] = ours
    results, failures, deadline = {}, [], time.monotonic() + limit
    try:
        while pipes and time.monotonic() < deadline:
            multiprocessing.connection.wait(pipes.values(), 0.1)
            for rank in [r for r in pipes if pipes[r].poll() or not processes[r].is_alive()]:
                status, results[rank] = _receive(pipes.pop(rank), processes[rank])
                if status == "failed" or (status == "died" and rank not in may_die):
                    failures.append(f"rank {rank}: {results[rank]}")
                    deadline = min(deadline, time.monotonic() + 3)
        assert not failures, "\n".join(failures)
        assert not pipes, f"ranks {sorted(pipes)} hung"
        for rank, process in enumerate(processes):
            process.join(30)
            assert rank in may_die or process.exitcode == 0, f"rank {rank} did not exit cleanly"
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(size)]


def _receive(pipe, process):
    with pipe:
        try:
            if pipe.poll():
                return pickle.loads(pipe.recv_bytes())
        except EOFError:
            pass
    process.join(10)
    return "died", Died(process.exitcode)


@dataclass
class World:
    """Ranks with `torch.distributed` initialised: where they are, and their calls' route."""

    placement: str = "shm"
    backend: str = "ringlet"
    env: dict = field(default_factory=dict)
    route: str = "direct"

    has_premul_sum = True
    on_gpu = uses_nccl = False

    @property
    def is_one_host(self):
        return self.placement in ("shm", "threads")

    def environment(self, rank):
        return {"RINGLET_SOCKET_IFNAME": "lo", **PLACEMENTS[self.placement](rank), **self.env}

    def _run_threads(self, size, function, timeout, env, options, *, may_die=(), limit=120):
        if may_die:
            pytest.skip("a thread cannot die alone")

        def on_rank(rank):
            dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
            with ROUTES[self.route]():
                return function(rank)

        # In a process of its own, so that what the ranks change ends with them, as elsewhere.
        def main(_):
            os.environ.update(self.environment(0) | (env or {}))
            return ThreadWorld(size, on_rank, options).run(limit)

        return run_processes(1, main, limit=limit + 10)[0]

    def run(self, size, function, *, timeout=60, env=None, options=None, **how):
        """Call `function(rank)` on every rank of a new group."""
        if self.placement == "threads":
            return self._run_threads(size, function, timeout, env, options, **how)
        with tempfile.TemporaryDirectory() as folder:

            def main(rank):
                os.environ.update(self.environment(rank) | (env or {}))
                dist.init_process_group(
                    self.backend,
                    store=dist.FileStore(f"{folder}/store", -1),
                    rank=rank,
                    world_size=size,
                    timeout=timedelta(seconds=timeout),
                    pg_options=options,
                )
                with ROUTES[self.route]():
                    result = function(rank)
                if dist.is_initialized():
                    dist.destroy_process_group()
                return result

            return run_processes(size, main, **how)


def limit_memory(spare):
    """Lets this process map only that many more bytes."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, -1))


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def is_gone(pid):
    try:
        return state_of(pid) == "Z"
    except OSError:
        return True


def eventually(condition, limit=20):
    """Wait until `condition()` holds."""
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def logged_warnings():
    """Yields a list that grows by each line that ringlet logs."""
    lines, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("ringlet")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)

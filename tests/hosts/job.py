"""Runs functions in processes on the test's hosts. They are forked, so torch is imported once."""

import contextlib
import os
import traceback
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from harness import FORK

WAIT_LIMIT = 90
STORE_PORT = 29500


@dataclass
class Failure:
    """An exception in another process."""

    kind: str
    text: str
    ranks: list | None
    trace: str


class Task:
    """`function()` in a process on `host`."""

    def __init__(self, network, host, function):
        self.results, theirs = FORK.Pipe(duplex=False)
        self.process = FORK.Process(target=self._main, args=(host, function, theirs))
        with getattr(host, "forking", contextlib.nullcontext)():
            self.process.start()
        network.callback(self.process.join)
        network.callback(self.process.kill)
        theirs.close()

    @staticmethod
    def _main(host, function, results):
        try:
            host.enter()
            results.send(function())
        except Exception as error:
            ranks = getattr(error, "ranks", None)
            results.send(Failure(type(error).__name__, str(error), ranks, traceback.format_exc()))

    def outcome(self):
        assert self.results.poll(WAIT_LIMIT), "the process hangs"
        return self.results.recv()


class Job:
    """A rank on each entry of `placement`, which joins the group and returns `work(rank)`."""

    def __init__(
        self, network, placement, work, *, store=None, timeout=60, before=None, **variables
    ):
        store = store or f"tcp://{placement[0].address()}:{STORE_PORT}"

        def main(rank):
            for name in [name for name in os.environ if "RINGLET_" in name or "GLOO_" in name]:
                del os.environ[name]
            os.environ.update(variables)
            if before:
                before()
            dist.init_process_group(
                "ringlet", store, timedelta(seconds=timeout), world_size=len(placement), rank=rank
            )
            result = work(rank)
            dist.destroy_process_group()
            return result

        self.ranks = [
            Task(network, host, lambda rank=rank: main(rank)) for rank, host in enumerate(placement)
        ]

    def outcomes(self):
        return [rank.outcome() for rank in self.ranks]

    def results(self):
        outcomes = self.outcomes()
        failures = [outcome.trace for outcome in outcomes if isinstance(outcome, Failure)]
        assert not failures, "\n".join(failures)
        return outcomes


def check_sums():
    """A small and a large all_reduce give the right answer."""
    size = dist.get_world_size()
    for count in (3, 300_000):
        values = torch.arange(count) + dist.get_rank()
        dist.all_reduce(values)
        assert torch.equal(values, torch.arange(count) * size + sum(range(size)))

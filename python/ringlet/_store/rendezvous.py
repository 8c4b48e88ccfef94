"""`init_method="ringlet://HOST:PORT"`.

The server may outlive a job, or a process group, so each start gets a new prefix for its keys:

1. Every other rank puts a random reply key in a queue. Rank 0 answers each with the prefix.
2. A rank that has its answer reports through the same queue, which shows that it is alive.
   Reply keys left by a job that died are answered too, and never heard of again.
3. Once all have reported, or two contradict each other, rank 0 publishes its outcome.
"""

import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from ringlet._core import clock, name_ranks
from ringlet._options import Duration
from ringlet._store import hosting
from ringlet._store.torch_store import Store

_QUEUE = "ringlet/start"
_RETRY_SECONDS = 0.05


def handler(
    url: str, timeout: timedelta = default_pg_timeout, **_: object
) -> Iterator[tuple[Store, int, int]]:
    """Yield the store, the rank and the world size. Rank 0 serves, unless a server is there."""
    host, port, rank, size = _parse(url)
    rendezvous = _Rendezvous(host, port, size, timeout)
    yield rendezvous.lead() if rank == 0 else rendezvous.join(rank), rank, size
    raise RuntimeError("ringlet:// cannot rendezvous again; call init_process_group anew")


def _parse(url: str) -> tuple[str, int, int, int]:
    parts = urlsplit(url)
    if not parts.hostname or parts.port is None or parts.path.strip("/"):
        raise ValueError(f"init_method must look like ringlet://HOST:PORT, not {url!r}")
    query = dict(parse_qsl(parts.query))
    rank, size = (_number(name, query) for name in ("rank", "world_size"))
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} is not in a world of size {size}")
    if parts.port == 0 and size > 1:
        raise ValueError("ringlet:// needs a port other than 0, or the ranks cannot find it")
    return parts.hostname, parts.port, rank, size


def _number(name: str, query: dict[str, str]) -> int:
    text = query.get(name) or os.environ.get(name.upper())
    if not text:
        raise ValueError(f"ringlet:// needs {name}= in init_process_group, or {name.upper()} set")
    return int(text)


class _Rendezvous:
    _store: Store

    def __init__(self, host: str, port: int, size: int, timeout: timedelta) -> None:
        self._host = host
        self._port = port
        self._size = size
        self._timeout = timeout
        self._process = f"pid {os.getpid()} on {socket.gethostname()}"
        self._deadline = clock() + timeout.total_seconds()

    def lead(self) -> Store:
        server = hosting.serve_if_vacant(self._host, self._port)
        self._store = Store._of(self._host, self._port, self._timeout, server)
        job = f"ringlet/{secrets.token_hex(8)}/"
        outcome = self._admit_all(job)
        self._store.set(job + "verdict", outcome)
        return self._conclude(job, outcome)

    def join(self, rank: int) -> Store:
        job = self._ask_for_job()
        self._store.append(job + "came", f" {rank}")
        self._store.queue_push(_QUEUE, f"{job} {rank} {self._size} {self._process}")
        outcome = self._in_time(self._store._client.get, job + "verdict")
        if outcome is None:
            outcome = self._too_few({0, *map(int, self._store.get(job + "came").split())})
        return self._conclude(job, outcome)

    def _ask_for_job(self) -> str:
        reply_key = f"ringlet/{secrets.token_hex(8)}"
        timeout: Duration = self._timeout
        while True:
            self._store = Store._of(self._host, self._port, timeout, None)
            self._store.set_timeout(self._timeout)
            try:
                self._store.queue_push(_QUEUE, reply_key)
                job = self._in_time(self._store._client.get, reply_key)
                break
            except dist.DistNetworkError:
                # That may have been the last group's server, which rank 0 was about to drop.
                if not self._time_left():
                    raise
                time.sleep(_RETRY_SECONDS)
                timeout = self._time_left()
        if job is None:
            raise dist.DistStoreError(self._timed_out("rank 0 did not come"))
        self._store.delete_key(reply_key)
        return job

    def _admit_all(self, job: str) -> str:
        """Return what went wrong, or nothing."""
        came = {0: self._process}
        while len(came) < self._size:
            message = self._in_time(self._store._client.queue_pop, _QUEUE, True)
            if message is None:
                return self._too_few(set(came))
            name, *report = message.split(maxsplit=3)
            if not report:
                self._store.set(name, job)
            elif name == job:
                rank, size, process = int(report[0]), int(report[1]), report[2]
                if size != self._size:
                    theirs = f"rank {rank} ({process}) has world_size {size}"
                    return f"{theirs}, but rank 0 ({self._process}) has {self._size}"
                if rank in came:
                    both = f"{came[rank]} and {process}"
                    return f"two processes both have rank {rank}, {both}; give each its own"
                came[rank] = process
        return ""

    def _in_time(self, call: Callable[..., bytes], *arguments: object) -> str | None:
        try:
            return call(*arguments, self._time_left()).decode()
        except dist.DistStoreError:
            if self._time_left():
                raise
        return None

    def _conclude(self, job: str, outcome: str) -> Store:
        if outcome:
            # A round trip, so that the others have the outcome before rank 0's server goes.
            self._store.check([])
            raise dist.DistStoreError(outcome)
        return self._store._under(job + "keys/")

    def _time_left(self) -> float:
        return max(0.0, self._deadline - clock())

    def _too_few(self, came: set[int]) -> str:
        missing = name_ranks([rank for rank in range(self._size) if rank not in came])
        return self._timed_out(f"{len(came)} of {self._size} ranks came (missing: {missing})")

    def _timed_out(self, what: str) -> str:
        return (
            f"timed out after {self._timeout.total_seconds():g}s at the start-up of the store at "
            f"{self._host}:{self._port}: {what}; check that all are running, or raise the timeout"
        )

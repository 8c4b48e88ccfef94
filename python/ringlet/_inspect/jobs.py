"""Finds this user's jobs on the host, and asks one of a job's ranks about them all."""

import contextlib
import json
import os
import re
import selectors
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_LISTENER = re.compile(r" 00010000 .* @(ringlet-status-(\w+)-(\d+)-\w+)$", re.M)
_GREETING_TIME = 0.3
_ANSWER_TIME = 10.0


class NoAnswerError(Exception):
    pass


@dataclass
class Job:
    """The ranks on this host that met through one store."""

    size: int
    sockets: dict[socket.socket, int] = field(default_factory=dict)
    """A connection to each, and its process."""

    @property
    def pids(self) -> list[int]:
        return sorted(self.sockets.values())

    def ask(self, *, with_calls: bool) -> dict[str, Any]:
        """Of the first rank that greets, since any may be stopped."""
        with selectors.DefaultSelector() as selector:
            for each in self.sockets:
                selector.register(each, selectors.EVENT_READ)
            deadline = time.monotonic() + _GREETING_TIME * (1 if self._are_stopped() else 5)
            while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
                connection: Any = ready[0][0].fileobj
                selector.unregister(connection)
                with contextlib.suppress(OSError, ValueError):
                    return _exchange(connection, b"t" if with_calls else b"s")
        how = "is stopped" if self._are_stopped() else "does not answer"
        pids = ", ".join(map(str, self.pids))
        raise NoAnswerError(
            f"every rank of the job on this host (pid {pids}) {how}; ask on another"
        )

    def _are_stopped(self) -> bool:
        return all(_stat(pid)[:1] in (["T"], ["t"]) for pid in self.pids)


def _exchange(connection: socket.socket, request: bytes) -> dict[str, Any]:
    connection.settimeout(_ANSWER_TIME)
    connection.sendall(request)
    with connection.makefile("rb") as stream:
        answer: dict[str, Any] = json.load(stream)
    return answer


@contextlib.contextmanager
def find_jobs(pid: int | None) -> Iterator[list[Job]]:
    """With a `pid`, those with a rank that is that process or descends from it. Largest first."""
    jobs: dict[str, Job] = {}
    with contextlib.ExitStack() as stack:
        listeners = _LISTENER.findall(Path("/proc/net/unix").read_text(errors="replace"))
        for name, job, size in listeners:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            # It may have ended since it was listed.
            with contextlib.suppress(OSError):
                connection.connect(f"\0{name}")
                credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                process, user, _ = struct.unpack("iII", credentials)
                if user == os.geteuid():
                    jobs.setdefault(job, Job(int(size))).sockets[connection] = process
        found = [job for job in jobs.values() if pid is None or _descends(job.pids, pid)]
        yield sorted(found, key=lambda job: -job.size)


def _descends(pids: list[int], ancestor: int) -> bool:
    for pid in pids:
        while pid and pid != ancestor:
            pid = int((_stat(pid)[1:2] or ["0"])[0])
        if pid:
            return True
    return False


def _stat(pid: int) -> list[str]:
    """From its state on; nothing if it has ended, or is in a pid namespace that is out of sight."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    return []

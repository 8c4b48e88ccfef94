"""One rank of a world of threads."""

import itertools
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ringlet import _core
from ringlet._options import Options
from ringlet._threads import identity, torch_state
from ringlet._torch.frontend import make_error
from ringlet._torch.registration import require_adapter

_CALLBACK_TIMEOUT = 1.0

_serials = itertools.count()


class Rank:
    """What a process would hold for it. Any number of threads may act for it."""

    def __init__(self, comm: _core.Communicator) -> None:
        self.comm = comm
        self.serial = next(_serials)
        """Unlike a thread's id, it is never used again."""
        self.comms: list[weakref.ref[_core.Communicator]] = []
        self.is_abandoned = False
        self._world = torch_state.make_world()
        self._callbacks_due: set[threading.Event] = set()

    @property
    def world(self) -> Any:
        """torch's record of this rank's process groups."""
        if self.is_abandoned:
            number = self.comm.rank
            raise make_error("AbortedError", f"the world of rank {number} has ended", [number])
        return self._world

    def run_as(self, function: Callable[[], None]) -> None:
        """Call `function` as this rank. Even after its world's end, it sees no real group."""
        holder = object()
        try:
            torch_state.REDIRECTION.acquire(holder)
            self.take_over_thread(function)
        finally:
            torch_state.REDIRECTION.release(holder)

    def take_over_thread(self, function: Callable[[], None]) -> None:
        """As `run_as`, for a thread that may live on for others, such as a pool's."""
        identity.become(self)
        try:
            torch_state.prepare_thread(self._world)
            function()
        finally:
            torch_state.clear_thread()
            identity.become(None)

    def adopt(self, callback: Callable[[], None]) -> Callable[[], None]:
        """`callback`, for another thread to call as this rank."""
        self._callbacks_due.add(has_run := threading.Event())

        def call() -> None:
            try:
                self.run_as(callback)
            finally:
                self._callbacks_due.discard(has_run)
                has_run.set()

        return call

    def enter(self, store: Any, options: Options | None) -> None:
        self.comm.adopt_thread()
        dist.init_process_group(
            "ringlet",
            store=store,
            rank=self.comm.rank,
            world_size=self.comm.size,
            timeout=timedelta(seconds=self.comm.timeout),
            pg_options=self.comm,
        )
        require_adapter(None).options = options

    def leave(self) -> None:
        """Close every group, as a process does at exit. That tells those who wait for this rank."""
        for comm in reversed(self._open_comms()):
            comm.close()
        self.comm.close()
        for has_run in list(self._callbacks_due):
            if not has_run.wait(_CALLBACK_TIMEOUT):
                break
        if not self.is_abandoned and dist.is_initialized():
            dist.destroy_process_group()

    def awaited(self) -> set[int]:
        """The ranks that this one is waiting for, in any group."""
        waits = [wait for comm in self._open_comms() for wait in comm.status()["waits"]]
        return {rank for ranks, _ in waits for rank in ranks}

    def _open_comms(self) -> list[_core.Communicator]:
        return [comm for link in self.comms if (comm := link()) is not None]

"""One rank of a world of threads."""

import itertools
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ringlet import _core
from ringlet._lifetime import Closeable
from ringlet._member import Member
from ringlet._options import Options
from ringlet._threads import identity, torch_state
from ringlet._torch.front import make_error
from ringlet._torch.registration import require_router
from ringlet._torch.router import Router

_CALLBACK_TIMEOUT = 1.0

_serials = itertools.count()


class Rank:
    """What a process would hold for it. Any number of threads may act for it."""

    def __init__(self, engine: _core.Group) -> None:
        self.engine = engine
        self.serial = next(_serials)
        """Unlike a thread's id, it is never used again."""
        self.resources: list[weakref.ref[Closeable]] = []
        self.is_abandoned = False
        self._world = torch_state.make_world()
        self._callbacks_due: set[threading.Event] = set()

    @property
    def world(self) -> Any:
        """torch's record of this rank's process groups."""
        if self.is_abandoned:
            number = self.engine.rank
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
        dist.init_process_group(
            "ringlet",
            store=store,
            rank=self.engine.rank,
            world_size=self.engine.size,
            timeout=timedelta(seconds=self.engine.timeout),
            pg_options=self.engine,
        )
        require_router(None).options = options

    def leave(self) -> None:
        """Close every group, as a process does at exit. That tells those who wait for this rank."""
        for resource in reversed(self._open_resources()):
            resource.close()
        self.engine.close()
        for has_run in list(self._callbacks_due):
            if not has_run.wait(_CALLBACK_TIMEOUT):
                break
        if not self.is_abandoned and dist.is_initialized():
            dist.destroy_process_group()

    def awaited(self) -> set[int]:
        """The ranks that this one is waiting for, in any group."""
        resources = self._open_resources()
        engines = [each.engine for each in resources if isinstance(each, Router)]
        engines += [each._engine for each in resources if isinstance(each, Member)]
        waits = [wait for engine in engines for wait in engine.status()["waits"]]
        return {rank for ranks, _ in waits for rank in ranks}

    def _open_resources(self) -> list[Closeable]:
        return [resource for link in self.resources if (resource := link()) is not None]

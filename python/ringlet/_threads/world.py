"""`ringlet.run_threads`."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch.distributed.constants import default_pg_timeout

from ringlet import _autoload, _core
from ringlet._core import name_ranks
from ringlet._errors import AbortedError, Error, PeerLostError
from ringlet._options import Duration, Options, make_config
from ringlet._threads import stuck_threads
from ringlet._threads.rank import Rank
from ringlet._threads.torch_state import ISOLATION
from ringlet._torch import registry
from ringlet._torch.frontend import FRONTEND, make_error

_T = TypeVar("_T")

_GRACE = 1.0
"""Seconds that the ranks of a failed world have to end, before they are stopped."""
_IMPORT_GRACE = 60.0
_TICK = 0.05
_SHOWN_STACKS = 8


def run_threads(
    world_size: int, fn: Callable[[int], _T], *, timeout: Duration | None = 300
) -> list[_T]:
    """Call `fn(rank)` on a thread for each rank, and return the results in rank order.

    On each thread `torch.distributed` is initialised with the `"ringlet"` backend. If a rank
    raises, the others are released and its exception is raised here. If `timeout` (in seconds, or
    None) passes first, `PeerTimeoutError` tells where each unfinished rank is.
    """
    __tracebackhide__ = True
    return World(world_size, fn).run(timeout)


class World(Generic[_T]):
    """One run of `fn`. `options` apply to all its groups."""

    def __init__(self, size: int, fn: Callable[[int], _T], options: Options | None = None) -> None:
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"`world_size` is {size!r}, but must be a whole number from 1 up")
        if not callable(fn):
            raise TypeError(f"`fn` is {fn!r}, but must be a function that takes the rank")
        if registry.creator_of("ringlet") is None:
            _autoload.register()
        config = make_config("0", range(size), default_pg_timeout, options)
        self._fn = fn
        self._options = options
        self._ranks = [Rank(comm) for comm in _core.Communicator.for_threads(FRONTEND, config)]
        # Only groups of other backends meet through it.
        self._store = torch.distributed.HashStore()
        self._threads: list[threading.Thread] = []
        self._results: dict[int, _T] = {}
        self._failures: dict[int, BaseException] = {}
        self._lock = threading.Lock()
        self._in_fn: set[int] = set()
        self._entered = self._ended = 0
        self._may_begin = threading.Event()
        self._is_decided = threading.Event()

    def run(self, timeout: Duration | None) -> list[_T]:
        __tracebackhide__ = True
        limit = float("inf") if timeout is None else _core.seconds(timeout)
        if not limit > 0:
            raise ValueError(f"`timeout` is {timeout}, but must be positive, or None")
        try:
            ISOLATION.acquire(self)
            error = self._supervise(limit)
        finally:
            for number in self._running():
                self._ranks[number].is_abandoned = True
            ISOLATION.release(self)
        if error is None:
            return [self._results[number] for number in range(len(self._ranks))]
        if stuck := self._running():
            error.add_note(f"{name_ranks(stuck)} could not be stopped yet: blocked outside Python")
        raise error

    def _supervise(self, limit: float) -> BaseException | None:
        """Returns what to raise."""
        deadline = _core.clock() + limit
        try:
            self._start()
            # Short waits, since a signal that goes to another thread does not end one.
            while not self._is_decided.wait(min(_TICK, max(deadline - _core.clock(), 0))):
                if _core.clock() >= deadline:
                    raise self._timed_out(limit)
        except BaseException as error:
            self._abort(self._ranks[0], f"run_threads ended with {type(error).__name__}")
            self._join_or_stop()
            return error
        if not self._failures:
            for thread in self._threads:
                thread.join()
            return None
        self._join_or_stop()
        return self._first_cause()

    def _start(self) -> None:
        for number, rank in enumerate(self._ranks):
            thread = threading.Thread(
                target=self._thread_main, args=(rank,), name=f"rank {number}", daemon=True
            )
            self._threads.append(thread)
            thread.start()

    def _thread_main(self, rank: Rank) -> None:
        try:
            rank.run_as(lambda: self._rank_main(rank))
        finally:
            with self._lock:
                self._ended += 1
                if self._ended == len(self._ranks):
                    self._is_decided.set()

    def _rank_main(self, rank: Rank) -> None:
        number = rank.comm.rank
        try:
            try:
                with self._lock:
                    # torch prepares a thread at its first parallel call. In a forked process that
                    # rebuilds a shared pool, which fails if two threads do it at once.
                    torch.get_num_threads()
                rank.enter(self._store, self._options)
                self._await_the_others()
                with self._lock:
                    self._in_fn.add(number)
                self._results[number] = self._fn(number)
            finally:
                with self._lock:
                    self._in_fn.discard(number)
            rank.leave()
        except BaseException as error:
            self._failures[number] = error
            self._abort(rank, f"it raised {type(error).__name__}")
            self._is_decided.set()
            rank.leave()

    def _await_the_others(self) -> None:
        """torch's set-up would trip over a module that a quicker rank is still importing."""
        with self._lock:
            self._entered += 1
            if self._entered == len(self._ranks):
                self._may_begin.set()
        self._may_begin.wait()
        if self._entered < len(self._ranks):
            raise AbortedError("the world ended before all its ranks had started")

    def _abort(self, by: Rank, why: str) -> None:
        by.comm.abort_world(why)
        self._may_begin.set()

    def _running(self) -> list[int]:
        return [number for number, thread in enumerate(self._threads) if thread.is_alive()]

    def _join_or_stop(self) -> None:
        """After an abort, wait for the threads. Stop those that take too long."""
        self._join(_GRACE)
        deadline = _core.clock() + _IMPORT_GRACE
        while any(map(stuck_threads.is_importing, self._threads)) and _core.clock() < deadline:
            self._join(_TICK)
        with self._lock:
            for number in self._in_fn:
                stuck_threads.stop(self._threads[number])
        self._join(4 * _TICK)

    def _join(self, grace: float) -> None:
        """Wait until all threads have ended, or none has for `grace` seconds."""
        while running := self._running():
            self._threads[running[0]].join(grace)
            if len(self._running()) == len(running):
                return

    def _first_cause(self) -> BaseException:
        failures = dict(self._failures)
        number, error = next(iter(failures.items()))
        # A rank may destroy its groups while its exception is still on the way up.
        if isinstance(error, PeerLostError | AbortedError):
            causes = {r: e for r, e in failures.items() if r in error.ranks and _is_its_own(e)}
            number, error = next(iter(causes.items()), (number, error))
        error.add_note(f"raised on rank {number} of {len(self._ranks)}")
        return error

    def _timed_out(self, limit: float) -> Error:
        awaited = {number: self._ranks[number].awaited() for number in self._running()}
        # Where all wait for each other, all are at fault.
        late = [number for number, ranks in awaited.items() if not ranks] or list(awaited)
        lines = [f"run_threads: {name_ranks(late)} did not end within {limit:g}s; see `timeout=`"]
        for number in sorted(awaited, key=lambda number: number not in late)[:_SHOWN_STACKS]:
            doing = f"waits for {name_ranks([*awaited[number]])}" if awaited[number] else "is"
            lines += [f"rank {number} {doing} at:", stuck_threads.stack_of(self._threads[number])]
        return make_error("PeerTimeoutError", "\n".join(lines), late)


def _is_its_own(error: BaseException) -> bool:
    """Whether a rank would have raised this, had its world not been ended."""
    return not isinstance(error, AbortedError | SystemExit)

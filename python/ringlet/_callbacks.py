"""Runs a function when a Work ends, never on an engine's thread.

A rank's callbacks run one at a time, in the order in which their Works ended, so the collectives
that they start pair up on all ranks. But one may wait for a later Work, as PowerSGD's does. That
ends its turn, so before running a callback a thread makes sure that another is there to take over.
"""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable

from ringlet import _core, _lifetime
from ringlet._interrupts import InterruptMonitor
from ringlet._options import logger
from ringlet._threads import identity

_STOP = 0
_EXIT_TIMEOUT = 5.0
_QUIET_POLLS = 5
_LONGEST_TURN = 30.0
"""Seconds. A callback may wait for a later one in ways that cannot be seen, and must not hang."""


class _Pool:
    def __init__(self) -> None:
        self._completions = _core.Completions()
        self._tokens = itertools.count(_STOP + 1)
        self._lock = threading.Lock()
        self._callbacks: dict[int, tuple[_core.Work, Callable[[], None]]] = {}
        self._threads: set[threading.Thread] = set()
        self._listening = 0
        self._monitor = InterruptMonitor()

    def add(self, work: _core.Work, callback: Callable[[], None]) -> None:
        with self._lock:
            token = next(self._tokens)
            self._callbacks[token] = work, callback
            self._ensure_listener()
        work._notify(self._completions, token)

    def _ensure_listener(self) -> None:
        if self._callbacks and not self._listening:
            thread = threading.Thread(target=self._listen, name="ringlet-callbacks", daemon=True)
            thread.start()
            self._threads.add(thread)
            self._listening += 1

    def _next_token(self) -> int | None:
        """None if none comes for a while. Until then, Ctrl-C fails the futures that hide it."""
        for _ in range(_QUIET_POLLS):
            if (token := self._completions.take(_LONGEST_TURN)) is not None:
                return token
            self._pass_on_ctrl_c()
        return None

    def _pass_on_ctrl_c(self) -> None:
        with self._lock:
            if not (self._callbacks and self._monitor.is_main_thread_stuck()):
                return
            pending = [work for work, _ in self._callbacks.values()]
        for work in reversed(pending):
            work._interrupt()

    def _listen(self) -> None:
        # It acts for a rank only while it runs a callback.
        identity.become(None)
        while True:
            token = self._next_token()
            with self._lock:
                if token is None and self._callbacks and self._listening == 1:
                    continue
                self._listening -= 1
                if not token:
                    self._completions.end_turn()
                    self._threads.discard(threading.current_thread())
                    return
                callback = self._callbacks.pop(token)[1]
                self._ensure_listener()
            try:
                callback()
            except Exception:
                logger.exception("a callback of a future failed")
            del callback
            with self._lock:
                self._listening += 1
            self._completions.end_turn()

    def stop(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            with self._lock:
                threads = list(self._threads)
            if not threads:
                return
            for _ in threads:
                self._completions.put(_STOP)
            for thread in threads:
                thread.join(0.1)


# By the serial of a rank that is a thread. A pool lasts for as long as it has threads.
_pools: weakref.WeakValueDictionary[int | None, _Pool] = weakref.WeakValueDictionary()
_pools_lock = threading.Lock()


def when_done(work: _core.Work, callback: Callable[[], None]) -> None:
    rank = identity.current()
    key = None if rank is None else rank.serial
    with _pools_lock:
        pool = _pools.get(key) or _pools.setdefault(key, _Pool())
    pool.add(work, callback if rank is None else rank.adopt(callback))


def _stop() -> None:
    """A thread that is inside torch while the interpreter exits would abort the process."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    with _pools_lock:
        pools = list(_pools.values())
    for pool in pools:
        pool.stop(deadline)


def _start_afresh() -> None:
    global _pools_lock
    _pools_lock = threading.Lock()
    _pools.clear()


os.register_at_fork(after_in_child=_start_afresh)
_lifetime.after_closing(_stop)

"""Runs a function when a Work ends, never on an engine's thread.

One thread takes completions in order. A callback may itself wait for a later Work, as PowerSGD's
does, so before running one the thread makes sure that another is there to take over.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable

from ringlet import _core, _lifetime
from ringlet._interrupts import InterruptMonitor
from ringlet._options import logger
from ringlet._threads import identity

_STOP = 0
_EXIT_TIMEOUT = 5.0
_QUIET_POLLS = 5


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
            if (token := self._completions.take()) is not None:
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
        # It serves all ranks, whichever of them started it.
        identity.become(None)
        while True:
            token = self._next_token()
            with self._lock:
                if token is None and self._callbacks and self._listening == 1:
                    continue
                self._listening -= 1
                if not token:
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

    def stop(self) -> None:
        """A thread that is inside torch while the interpreter exits would abort the process."""
        deadline = time.monotonic() + _EXIT_TIMEOUT
        while time.monotonic() < deadline:
            with self._lock:
                threads = list(self._threads)
            if not threads:
                return
            for _ in threads:
                self._completions.put(_STOP)
            for thread in threads:
                thread.join(0.1)


_pool = _Pool()


def when_done(work: _core.Work, callback: Callable[[], None]) -> None:
    rank = identity.current()
    _pool.add(work, callback if rank is None else rank.adopt(callback))


def _start_afresh() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_start_afresh)
_lifetime.after_closing(lambda: _pool.stop())

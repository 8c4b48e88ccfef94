"""Closes what is still open when the process exits, so that pending sends are not lost."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

from ringlet._threads import identity


class Closeable(Protocol):
    def close(self) -> None: ...


_lock = threading.Lock()
_open: weakref.WeakSet[Closeable] = weakref.WeakSet()
_last_steps: list[Callable[[], None]] = []
_hooked = False
_exiting = False


def close_at_exit(resource: Closeable) -> None:
    global _hooked
    # For a rank that is a thread, the exit is that thread's.
    if rank := identity.current():
        rank.resources.append(weakref.ref(resource))
    with _lock:
        _open.add(resource)
        hooked, _hooked = _hooked, True
    # A child of multiprocessing ends through `os._exit`, which skips `atexit`.
    multiprocessing = sys.modules.get("multiprocessing")
    if not hooked and multiprocessing is not None and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _close_all, exitpriority=0)


def after_closing(step: Callable[[], None]) -> None:
    """Run `step` at exit, once every group is closed and so every Work has ended."""
    _last_steps.append(step)


def is_exiting() -> bool:
    return _exiting


@atexit.register
def _close_all() -> None:
    global _exiting
    _exiting = True
    with _lock:
        resources = list(_open)
    try:
        for resource in resources:
            resource.close()
    finally:
        for step in _last_steps:
            step()


def _forget_parent() -> None:
    global _lock, _hooked
    _lock, _hooked = threading.Lock(), False
    _open.clear()


os.register_at_fork(after_in_child=_forget_parent)

"""Closes what is still open when the process exits, so that pending sends are not lost."""

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable

from ringlet import _core
from ringlet._threads import identity

_lock = threading.Lock()
_open: weakref.WeakSet[_core.Communicator] = weakref.WeakSet()
_last_steps: list[Callable[[], None]] = [_core.leave_nccl, _core.finish_releasing]
_hooked = False


def close_at_exit(comm: _core.Communicator) -> None:
    global _hooked
    # For a rank that is a thread, the exit is that thread's.
    if rank := identity.current():
        rank.comms.append(weakref.ref(comm))
    with _lock:
        _open.add(comm)
        hooked, _hooked = _hooked, True
    # A child of multiprocessing ends through `os._exit`, which skips `atexit`.
    multiprocessing = sys.modules.get("multiprocessing")
    if not hooked and multiprocessing is not None and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _close_all, exitpriority=0)
        Finalize(None, _core.fail_if_unseen, exitpriority=-sys.maxsize)


def after_closing(step: Callable[[], None]) -> None:
    """Run `step` at exit, once every group is closed and so every Work has ended."""
    _last_steps.append(step)


@atexit.register
def _close_all() -> None:
    with _lock:
        comms = list(_open)
    try:
        for comm in comms:
            comm.close(results_matter=False)
    finally:
        for step in _last_steps:
            step()


def _forget_parent() -> None:
    global _lock, _hooked
    _lock, _hooked = threading.Lock(), False
    _open.clear()


os.register_at_fork(after_in_child=_forget_parent)

"""Brings a Work back from a call that went through torch's dispatcher.

On torch 2.14 the dispatcher hands the caller a wrapper that forwards only `wait` and
`get_future`. So the Backend leaves its own Work here, for the Group above it on the same thread.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _Thread(threading.local):
    works: list[Any] | None = None


_thread = _Thread()


@contextlib.contextmanager
def catching_works() -> Iterator[list[Any]]:
    outer, works = _thread.works, list[Any]()
    _thread.works = works
    try:
        yield works
    finally:
        _thread.works = outer


def is_under_way() -> bool:
    return _thread.works is not None


def hand_up(work: Any) -> Any:
    if _thread.works is not None:
        _thread.works.append(work)
    return work


def own_work(theirs: Any, caught: list[Any]) -> Any:
    """A tensor subclass may turn one call into none or several, and then its answer stands."""
    return caught[0] if len(caught) == 1 and caught[0] is not None else theirs

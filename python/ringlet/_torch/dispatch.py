"""Takes a call through torch's dispatcher, and brings its Work back.

The dispatcher hands the caller a wrapper, which on torch 2.14 forwards only `wait` and
`get_future`. So the Backend leaves its own Work here, for the Group above it on the same thread.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ringlet._torch import gate
from ringlet._torch.work import Work, wrap


class _Thread(threading.local):
    works: list[Work] | None = None


_thread = _Thread()


@contextlib.contextmanager
def catching_works() -> Iterator[list[Work]]:
    outer, works = _thread.works, list[Work]()
    _thread.works = works
    try:
        yield works
    finally:
        _thread.works = outer


def is_under_way() -> bool:
    return _thread.works is not None


def hand_up(work: Work | None) -> Work:
    """torch's observers need a Work of a blocking call too."""
    work = work or wrap(None, [])
    if _thread.works is not None:
        _thread.works.append(work)
    return work


def own_work(theirs: Any, caught: list[Work]) -> Any:
    """A tensor subclass may turn one call into none or several, and then its answer stands."""
    if len(caught) != 1:
        return theirs
    if gate.registers_works() and theirs is not None:
        # The registry holds the dispatcher's wrapper, and this takes it out.
        caught[0].after_wait += (theirs.synchronize,)
    return caught[0]

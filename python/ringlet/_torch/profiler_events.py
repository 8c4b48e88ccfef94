"""A profiler's events that stay open until an asynchronous call has ended.

One that ends while the profiler stops, or later, writes to memory that torch has freed. So all
that are open are ended just before it stops.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.futures import Future

from ringlet._torch.private import private_names

_LOSS = "in the profiler an asynchronous call spans only its start"
_lock = threading.RLock()
_open: dict[int, Future[None]] = {}


def keep_open(event: Any) -> Callable[[], None] | None:
    """Returns what ends `event`, which any thread may call, and more than once."""
    with private_names(_LOSS):
        _end_all_before_each_stop()
        event._call_end_callbacks_on_future(ended := Future[None]())
        _open[id(ended)] = ended
        return functools.partial(_end, ended)
    return None


def _end(ended: Future[None]) -> None:
    with _lock:
        if _open.pop(id(ended), None) is not None:
            ended.set_result(None)


@functools.cache
def _end_all_before_each_stop() -> None:
    module: Any = torch.autograd.profiler
    disable = module._disable_profiler

    def end_all_and_disable() -> Any:
        with _lock:
            for ended in list(_open.values()):
                _end(ended)
        return disable()

    module._disable_profiler = end_all_and_disable

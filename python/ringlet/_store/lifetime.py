"""Keeps a Python store usable for as long as torch's C++ may use it.

A `PrefixStore` or a process group owns only the C++ half of a Python store, its calls fail once the
Python half is collected, and torch does not say when it lets go. So the Python half, which is
small, stays for good, and gives up what is scarce once Python no longer refers to it:

- its connections, which the next call opens again;
- its server. Each of torch's objects that is made from the store refers to it, so the server runs
  until those are gone too.
"""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

_OLDEST_GENERATION = 2

_retired: list[Any] = []


def retire(store: Any) -> None:
    """For `__del__`, which Python calls only once for an object."""
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)
    _retired.append(store)
    store._client.disconnect()
    store._server = store._newest_clone = None


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == _OLDEST_GENERATION:
        for store in _retired:
            store._client.disconnect()


@functools.cache
def track_holders() -> None:
    """Give the constructors that take a store, as their signatures say, pybind11's `keep_alive`."""
    for kind in vars(c10d).values():
        constructor = vars(kind).get("__init__") if isinstance(kind, type) else None
        takes_store = f": {c10d.__name__}.Store" in (constructor.__doc__ or "")
        if constructor and (takes_store or kind is dist.PrefixStore):
            kind.__init__ = _holding(constructor)
    dist.PrefixStore.clone = _holding(dist.PrefixStore.clone)  # type: ignore[method-assign]


def _holding(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: object, *args: object, **kwargs: object) -> Any:
        clone = method(self, *args, **kwargs)
        holder = self if clone is None else clone
        for store in (clone, *args, *kwargs.values()):
            while isinstance(store, dist.PrefixStore):
                store = store.underlying_store
            if isinstance(store, dist.Store) and getattr(store, "_server", None):
                weakref.finalize(holder, id, store).atexit = False
        return clone

    return call

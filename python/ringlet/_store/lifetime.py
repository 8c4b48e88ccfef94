"""Keeps a Python store alive for as long as torch's C++ uses it.

A `PrefixStore` or a process group owns only the C++ half of a Python store, and its calls fail
once the Python half is collected. Keeping every store for ever would keep its port bound too. So
a store that is about to be collected asks how many owners its C++ half has, and stays if there
are others. torch has no call for that, so the count is read from the object's memory.
"""

import ctypes
import functools
import gc
import sys

from torch._C._distributed_c10d import HashStore, PrefixStore

_POINTER = ctypes.sizeof(ctypes.c_void_p)
_OLDEST_GENERATION = 2

_kept: dict[int, object] = {}


def _owners(store: object) -> int:
    # pybind11 puts the C++ object's address right after Python's header, and c10 puts the count
    # right after that object's vtable pointer.
    address = ctypes.c_void_p.from_address(id(store) + object.__basicsize__).value
    return ctypes.c_uint32.from_address(address + _POINTER).value if address else 0


@functools.cache
def can_count_owners() -> bool:
    """Whether this torch is laid out as `_owners` expects. If not, stores are kept for ever."""
    probe = HashStore()
    alone = _owners(probe)
    wrapper = PrefixStore("", probe)
    wrapped = _owners(probe)
    del wrapper
    return (alone, wrapped, _owners(probe)) == (1, 2, 1)


def _in_use(store: object) -> bool:
    return not can_count_owners() or _owners(store) > 1


def keep_if_in_use(store: object) -> None:
    """For `__del__`, which Python calls only once for an object."""
    if _in_use(store):
        _kept[id(store)] = store
        if _after_collection not in gc.callbacks:
            gc.callbacks.append(_after_collection)


def release_unused() -> None:
    """Let go of the kept stores that neither C++ nor Python refers to any more."""
    for key in list(_kept):
        # Out of the table, a store has as many references as any other local variable.
        store, local = _kept.pop(key, None), object()
        if store is not None and (
            _in_use(store) or sys.getrefcount(store) > sys.getrefcount(local)
        ):
            _kept[key] = store


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == _OLDEST_GENERATION:
        release_unused()

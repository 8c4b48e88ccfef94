"""Tensors and arrays in memory that the host's other ranks can read."""

import math
import operator
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from ringlet import _core

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike, NDArray

Shape = SupportsIndex | Iterable[SupportsIndex]


@overload
def empty(shape: Shape, dtype: "torch.dtype") -> "torch.Tensor": ...
@overload
def empty(shape: Shape, dtype: "DTypeLike") -> "NDArray[Any]": ...
def empty(shape: Shape, dtype: Any) -> Any:
    """Return an uninitialised tensor for a torch dtype, or an array for a NumPy one.

    Ranks on this host read it where it lies, so calls on it copy less. This call is local, and
    needs no group.

    It takes whole pages, at first touch, and nothing of `/dev/shm`. They go back when its last view
    is freed, but for 8 MiB that are kept for the next. `resize_` cannot grow it, and a copy, a
    pickle or `share_memory_()` gives an ordinary tensor. If `all_reduce` or `reduce` fails midway,
    it is moved to private memory, out of the peers' reach, and then works like any other.

    A forked child can read it, even once its parent has freed it. What the child writes is its own,
    and in all other pages it sees its parent's later writes.
    """
    extents = _extents(shape)
    if "torch" in sys.modules and isinstance(dtype, sys.modules["torch"].dtype):
        return _tensor(extents, dtype)
    return _array(extents, dtype)


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        is_one = not isinstance(shape, Iterable) or getattr(shape, "ndim", None) == 0
        extents = tuple(map(operator.index, [shape] if is_one else shape))
    except TypeError:
        raise TypeError(f"empty: `shape` is {shape!r}, but must be integers") from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"empty: `shape` is {shape!r}, but no extent may be negative")
    return extents


def _block(extents: tuple[int, ...], itemsize: int) -> Any:
    # torch refuses an empty buffer.
    return _core.SharedBlock(min(max(math.prod(extents) * itemsize, 1), sys.maxsize))


def _tensor(extents: tuple[int, ...], dtype: "torch.dtype") -> "torch.Tensor":
    import torch

    storage = torch.frombuffer(_block(extents, dtype.itemsize), dtype=torch.uint8).untyped_storage()
    strides = torch.empty(extents, device="meta").stride()
    # Not a view, which autograd would refuse to detach in place.
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, extents, strides)


def _array(extents: tuple[int, ...], dtype: "DTypeLike") -> "NDArray[Any]":
    import numpy as np

    try:
        kind = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"empty: `dtype` is {dtype!r}, but must be torch's or NumPy's") from None
    if kind.hasobject:
        raise TypeError(f"empty: `dtype` is {kind}, whose pointers mean nothing to another rank")
    return np.ndarray(extents, kind, _block(extents, kind.itemsize))

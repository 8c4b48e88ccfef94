"""An object as buffers that travel end to end, with its large arrays left where they lie.

The bytes are: the number of sections and each one's length, the pickle, and then each out-of-band
buffer, aligned. No sections means that pickling has failed, and the reason follows.
"""

import copyreg
import functools
import pickle
import struct
import sys
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

Buffers: TypeAlias = list[Any]

_OUT_OF_BAND = 32 << 10
"""A smaller array is copied into the pickle, and so gets memory of its own at the receiver."""
_ALIGNMENT = 64
_WORD = struct.Struct("Q")


def dump(obj: object) -> Buffers:
    chunks: Buffers = []
    arrays: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _OUT_OF_BAND:
            return True
        arrays.append(raw)
        return False

    # A pickler hands large `bytes` to its file as they are, so these are not copied either.
    pickler = pickle.Pickler(SimpleNamespace(write=chunks.append), 5, buffer_callback=is_in_band)
    if sys.modules.get("torch"):
        pickler.dispatch_table = copyreg.dispatch_table | _for_torch()
    pickler.dump(obj)

    if len(chunks) == 1 and not arrays and len(chunks[0]) < _OUT_OF_BAND:
        return [_WORD.pack(1) + _WORD.pack(len(chunks[0])) + chunks[0]]
    lengths = [sum(map(len, chunks)), *map(len, arrays)]
    buffers: Buffers = [struct.pack(f"{1 + len(lengths)}Q", len(lengths), *lengths), *chunks]
    end = len(buffers[0]) + lengths[0]
    for array in arrays:
        padding = bytes(-end % _ALIGNMENT)
        buffers += padding, array
        end += len(padding) + len(array)
    return buffers


def load(received: Any) -> Any:
    """The object's large arrays are views of `received`."""
    memory = memoryview(received)
    (count,) = _WORD.unpack_from(memory)
    if count == 1:
        return pickle.loads(memory[2 * _WORD.size :])
    first, *lengths = struct.unpack_from(f"{count}Q", memory, _WORD.size)
    start = _WORD.size * (1 + count)
    end, arrays = start + first, []
    for length in lengths:
        end += -end % _ALIGNMENT + length
        arrays.append(memory[end - length : end])
    return pickle.loads(memory[start : start + first], buffers=arrays)


def dump_failure(error: Exception) -> Buffers:
    reason = traceback.format_exception_only(error)[0].strip()
    return [_WORD.pack(0), reason.encode(errors="replace")]


def failure_in(received: Any) -> str | None:
    """The reason, if these bytes are from `dump_failure`."""
    memory = memoryview(received)
    return None if _WORD.unpack_from(memory)[0] else str(memory[_WORD.size :], "utf-8")


@functools.cache
def _for_torch() -> dict[type, Callable[[Any], Any]]:
    import torch

    from ringlet._torch.pickling import reduce_tensor

    return {torch.Tensor: reduce_tensor}

"""CUDA arrays in a `Communicator`: where they lie, and which streams use them.

A call runs on the stream that it is given, or else on the current stream of its first array's
library. The other arrays' streams are ordered around it.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ringlet import _core
from ringlet._arrays.keywords import Stream
from ringlet._errors import make_error

_GetStream: TypeAlias = Callable[[], int]
_DEFAULT_STREAM = 0
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


def _view_of(array: Any) -> _core.View | None:
    """For an array that has only `__cuda_array_interface__`."""
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        return None
    order, kind, size = interface["typestr"][0], interface["typestr"][1], interface["typestr"][2:]
    if interface.get("mask") is not None:
        raise TypeError("it has a mask, which would not travel; pass its data and its mask apart")
    if kind == "O":
        raise TypeError("it has an object dtype, whose pointers mean nothing to another rank")
    itemsize, shape = int(size.partition("[")[0]), interface["shape"]
    if order == ">" and itemsize > 1:
        raise TypeError("it has a foreign byte order; convert it")
    address, read_only = interface["data"]
    loaded = _core.CudaLibraries(FRONTEND)
    # An empty array need have no address, and so does not say where it is.
    gpu = loaded.current_gpu() if 0 in shape else loaded.gpu_of(address)
    if gpu is None:
        raise ValueError(f"its address, {address:#x}, is not in the memory of a GPU")
    return _core.View(
        array,
        address=address,
        dtype=f"{_KINDS[kind]}{8 * itemsize}" if kind in _KINDS else kind.replace("b", "bool"),
        itemsize=itemsize,
        shape=shape,
        strides=interface.get("strides") or (),
        gpu=gpu,
        writable=not read_only,
    )


def _handle_of(stream: Stream) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    handle = getattr(stream, "ptr", getattr(stream, "cuda_stream", stream))
    if type(handle) is not int or handle < 0:
        raise TypeError(f"`stream` is {stream!r}, but must be a CUDA stream or its handle")
    return handle


def _arrays_in(operands: Any) -> Iterator[Any]:
    for operand in operands:
        if isinstance(operand, list):
            yield from operand
        elif operand is not None:
            yield operand[0] if isinstance(operand, tuple) else operand


def _current_stream_of(array: Any, gpu: int) -> _GetStream | None:
    """For the libraries that have a current stream, which may change before `wait()`."""
    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if cupy is not None and isinstance(array, cupy.ndarray):
        return lambda: int(cupy.cuda.get_current_stream(gpu).ptr)
    if torch is not None and isinstance(array, torch.Tensor):
        return lambda: int(torch.cuda.current_stream(gpu).cuda_stream)
    if _core.current_work_stream(array, gpu) is not None:
        return lambda: _core.current_work_stream(array, gpu) or _DEFAULT_STREAM
    return None


def _promised_stream(array: Any) -> int:
    """Where the array's protocol says that it is ready."""
    if hasattr(array, "__dlpack__"):
        return _DEFAULT_STREAM
    return getattr(array, "__cuda_array_interface__", {}).get("stream") or _DEFAULT_STREAM


def _streams_of(
    gpu: int, stream: Stream, *operands: Any
) -> tuple[list[int], Callable[[int], set[int]]]:
    ready_on = [] if stream is None else [_handle_of(stream)]
    # The stream object is kept, so that its handle is still good at `wait()`.
    getters: list[_GetStream] = [] if stream is None else [lambda: _handle_of(stream)]
    for array in _arrays_in(operands):
        current = _current_stream_of(array, gpu)
        if current is None:
            ready_on.append(promised := _promised_stream(array))
            getters.append(promised.__int__)
        elif stream is None:
            ready_on.append(current())
            getters.append(current)
    return list(dict.fromkeys(ready_on)), lambda _: {get() for get in getters}


# Nothing is known of the allocators, so arrays are held until the GPU is done with them.
FRONTEND = _core.Frontend(make_error, _view_of, _streams_of)

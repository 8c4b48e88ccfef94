"""The keyword arguments of every call on arrays. `async_op` decides what the call returns."""

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

Stream: TypeAlias = Any
"""A CUDA stream of CuPy, of torch or with `__cuda_stream__`, or a `CUstream` as an integer."""


class Sync(TypedDict, total=False):
    async_op: Literal[False]
    stream: Stream


class Async(TypedDict):
    async_op: Literal[True]
    stream: NotRequired[Stream]

"""CUDA tensors: torch's current stream, and futures in stream order.

As with torch's NCCL backend, a blocking call is enqueued on the current stream and any other
beside it, and `wait()` makes the current stream wait and not the host.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from ringlet._torch import compat

# Only this and `future_behind` need torch's CUDA runtime, and so a GPU.
current_stream = compat.current_raw_stream


def streams_of(gpu: int, *_: object) -> tuple[list[int], Any]:
    return _homes(gpu), _homes


def _homes(gpu: int) -> list[int]:
    return [current_stream(gpu)]


def future_behind(stream: int, gpu: int, outputs: list[Tensor]) -> Future[list[Tensor]]:
    """A finished future whose users' streams wait for all that is on `stream` now."""
    side = _as_torch_stream(stream, gpu)
    future: Future[list[Tensor]] = Future(devices=[side.device])
    with side:
        future.set_result(outputs)
    return future


@functools.lru_cache
def _as_torch_stream(handle: int, gpu: int) -> Any:
    return torch.cuda.ExternalStream(handle, gpu)  # type: ignore[no-untyped-call]


def premul_factor(op: Any, tensor: Tensor) -> float | Tensor | None:
    """A PREMUL_SUM's factor. NCCL needs a number, or an element of `tensor`'s type."""
    factor = compat.premul_factor(op)
    if not isinstance(factor, Tensor) or not getattr(tensor, "is_cuda", False):
        return factor
    if factor.numel() != 1 or factor.is_complex():
        return factor  # To be refused by the call's checks.
    return factor.item() if factor.is_cpu else factor.resolve_neg().to(tensor.dtype.to_real())

"""CUDA tensors: torch's current stream and allocator, and futures in stream order.

As with torch's NCCL backend, a blocking call is enqueued on the current stream and any other
beside it, and `wait()` makes the current stream wait and not the host.
"""

from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

from ringlet._torch import compat

# These, `new_future` and `_as_torch_stream` are all that needs torch's CUDA runtime, and so a GPU.
current_stream = compat.current_raw_stream
new_storage: Any = torch.UntypedStorage


def streams_of(gpu: int, *_: object) -> tuple[list[int], Any]:
    return _homes(gpu), _homes


def _homes(gpu: int) -> list[int]:
    return [current_stream(gpu)]


def allocate(gpu: int, nbytes: int) -> tuple[int, object]:
    storage = new_storage(nbytes, device=torch.device("cuda", gpu))
    return storage.data_ptr(), storage


def new_future(gpu: int) -> Future[list[Tensor]]:
    """Its users' streams wait for the stream that is current when it gets its result."""
    return Future(devices=[torch.device("cuda", gpu)])


def future_behind(stream: int, gpu: int, outputs: list[Tensor]) -> Future[list[Tensor]]:
    """A finished future whose users' streams wait for all that is on `stream` now."""
    future = new_future(gpu)
    with _as_torch_stream(stream, gpu):
        future.set_result(outputs)
    return future


def _as_torch_stream(handle: int, gpu: int) -> Any:
    """`ExternalStream(0)` may be a new stream. Not cached, since `with` keeps its state on it."""
    return torch.cuda.get_stream_from_external(handle, gpu)


def premul_factor(op: Any, tensor: Tensor) -> float | Tensor | None:
    """A PREMUL_SUM's factor. NCCL needs a number, or an element of `tensor`'s type."""
    factor = compat.premul_factor(op)
    if not isinstance(factor, Tensor) or not getattr(tensor, "is_cuda", False):
        return factor
    if factor.numel() != 1 or factor.is_complex():
        return factor  # To be refused by the call's checks.
    return factor.item() if factor.is_cpu else factor.resolve_neg().to(tensor.dtype.to_real())

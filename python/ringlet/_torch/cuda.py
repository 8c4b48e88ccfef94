"""The router's side for CUDA tensors: it tells the engine torch's current stream.

As with torch's NCCL backend, a blocking call is enqueued on the current stream and any other
beside it, and `wait()` makes the current stream wait and not the host.
"""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.futures import Future

from ringlet import _core
from ringlet._cuda import LazyEngine
from ringlet._options import seconds
from ringlet._torch import compat
from ringlet._torch.front import FRONT
from ringlet._torch.work import Work

# Only these two need torch's CUDA runtime, and so a GPU.
current_stream = compat.current_raw_stream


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


def fit_factor(factor: float | Tensor | None, tensor: Tensor) -> float | Tensor | None:
    """A PREMUL_SUM factor as NCCL needs it for `tensor`: a number, or an element of its type."""
    if not isinstance(factor, Tensor) or not getattr(tensor, "is_cuda", False):
        return factor
    if factor.numel() != 1 or factor.is_complex():
        return factor  # To be refused by the call's checks.
    return factor.item() if factor.is_cpu else factor.resolve_neg().to(tensor.dtype.to_real())


class CudaWork(Work):
    """In a batch that is still open it has no part yet, and nothing to wait for."""

    parts: Sequence[Any]

    if TYPE_CHECKING:

        def __init__(self, parts: Sequence[_core.CudaWork], outputs: list[Tensor]) -> None: ...

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        for part in self.parts:
            # Only a timeout makes the host wait. To torch, one of zero means none.
            if timeout:
                part.wait(seconds(timeout))
            part.order_before(current_stream(part.gpu))
        return True

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        raise ValueError("a receive on CUDA is from the rank that it names")

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if not self.parts:
            raise RuntimeError("a call has no future until its batch has ended")
        [part] = self.parts
        if part.error() is not None:
            self._future = None
            return super().get_future()
        if self._future is None:
            self._future = future_behind(part.stream, part.gpu, self.outputs)
        return self._future


class _Batch:
    def __init__(self) -> None:
        self.calls: list[_core.Call] = []
        self.work = CudaWork((), [])

    def add(self, calls: Sequence[_core.Call], outputs: list[Tensor]) -> CudaWork:
        self.calls += calls
        self.work.outputs += outputs
        return self.work


class CudaSide:
    def __init__(self, group: _core.Group) -> None:
        self._engine = LazyEngine(group, FRONT, stream_ordered=True)
        self._batch: _Batch | None = None
        self._unannounced = _Batch()

    def submit(
        self, call: _core.Call, gpu: int, outputs: list[Tensor], blocking: bool, limit: float | None
    ) -> CudaWork | None:
        """Enqueue one collective."""
        if self._batch is not None:
            return self._batch.add([call], outputs)
        engine = self._engine.made or self._engine.on(gpu)
        if blocking:
            engine.run(call, current_stream(gpu), limit)
            return None
        return CudaWork((engine.start(call, current_stream(gpu), limit),), outputs)

    def submit_together(
        self,
        calls: Sequence[_core.Call],
        gpu: int,
        outputs: list[Tensor],
        blocking: bool,
        limit: float | None,
    ) -> Work:
        """Enqueue collectives as one operation."""
        if self._batch is not None:
            return self._batch.add(calls, outputs)
        engine = self._engine.on(gpu)
        if blocking:
            engine.run(calls, current_stream(gpu), limit)
            return Work((), outputs)
        return CudaWork((engine.start(calls, current_stream(gpu), limit),), outputs)

    def post(self, message: _core.Call, gpu: int, tensors: list[Tensor]) -> CudaWork | None:
        """Enqueue a send or a receive."""
        place = None if self._batch else compat.place_in_unannounced_batch()
        if place is None:
            return self.submit(message, gpu, tensors, False, None)
        index, length = place
        if index == 0:
            self._unannounced = _Batch()
        work = self._unannounced.add([message], tensors)
        if index + 1 == length:
            batch, self._unannounced = self._unannounced, _Batch()
            self._launch(batch, gpu)
        return work

    def barrier(
        self, call: _core.Call, gpu: int | None, blocking: bool, limit: float | None
    ) -> Any:
        """Unlike any other call it makes the host wait, so it has the Work of a call on the CPU."""
        if gpu is None:
            gpu = self._engine.made.gpu if self._engine.made else torch.cuda.current_device()
        engine = self._engine.on(gpu)
        engine.check_gpu("barrier", gpu)
        part: Any = engine.start(call, current_stream(gpu), limit)
        return part.wait() if blocking else Work((part,), [])

    def connect(self, gpu: int) -> None:
        engine = self._engine.on(gpu)
        engine.check_gpu("`device_id`", gpu)
        engine.connect()

    def start_coalescing(self) -> None:
        self._batch = _Batch()

    def end_coalescing(self) -> Work:
        batch, self._batch = self._batch, None
        if batch is None or not batch.calls:
            return Work((), [])
        return self._launch(batch, batch.calls[0].gpu or 0)

    def _launch(self, batch: _Batch, gpu: int) -> CudaWork:
        batch.work.parts = (self._engine.on(gpu).start(batch.calls, current_stream(gpu)),)
        return batch.work

    def close(self) -> None:
        self._engine.close()

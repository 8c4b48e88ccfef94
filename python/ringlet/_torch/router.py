"""Sends each checked call to the engine of its device."""

from collections import deque
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

import torch

from ringlet import _core, _lifetime
from ringlet._options import Options
from ringlet._torch.cuda import CudaSide
from ringlet._torch.work import Work

NO_TIMEOUT = timedelta(0)


class _Batch:
    """What the end of a batch on the CPU has to wait for.

    torch never ends a batch whose block raised, and gives no sign of that. So this holds no tensor
    and forgets what has succeeded, which makes one that stays open harmless.
    """

    def __init__(self) -> None:
        self.parts: deque[_core.Work] = deque()

    def add(self, part: _core.Work) -> None:
        while self.parts and self.parts[0].is_done() and self.parts[0].error() is None:
            self.parts.popleft()
        self.parts.append(part)


class Router:
    """A group's engines. The ProcessGroup and its Backends all lead here, and it to neither."""

    def __init__(
        self, engine: _core.Group, devices: Collection[str], options: Options | None
    ) -> None:
        self.engine = engine
        self.devices = devices
        self.options = options
        self.bound_device: torch.device | None = None
        self.serves_cpu = "cpu" in devices
        self._batch: _Batch | None = None
        self.cuda = CudaSide(engine) if "cuda" in devices else None
        _lifetime.close_at_exit(self)

    def submit(self, call: _core.Call, outputs: list[torch.Tensor], opts: Any) -> Any:
        """Run a collective as `opts` asks. Returns its Work, or None if it has ended."""
        timeout = opts.timeout
        limit = timeout.total_seconds() if timeout > NO_TIMEOUT else None
        if (gpu := call.gpu) is not None:
            if self.cuda is not None:
                return self.cuda.submit(call, gpu, outputs, not opts.asyncOp, limit)
        elif not opts.asyncOp and self.serves_cpu:
            return self.engine.run(call, limit)
        return self.start([call], outputs, limit, blocking=not opts.asyncOp)

    def post(self, message: _core.Call, tensors: list[torch.Tensor]) -> Any:
        """Start a send or a receive. Returns its Work."""
        if message.gpu is not None and self.cuda is not None:
            return self.cuda.post(message, message.gpu, tensors)
        return self.start([message], tensors)

    def start(
        self,
        calls: Sequence[_core.Call],
        outputs: list[torch.Tensor],
        timeout: float | None = None,
        *,
        blocking: bool = False,
    ) -> Any:
        """Start one message, or collectives on one device that end together. Returns a Work."""
        gpu, *others = {call.gpu for call in calls} or {None}
        if others:
            raise ValueError("the tensors of one call are on several devices; move them to one")
        if gpu is not None and self.cuda is not None:
            return self.cuda.submit_together(calls, gpu, outputs, blocking, timeout)
        if gpu is not None or not self.serves_cpu:
            device = "cpu" if gpu is None else "cuda"
            raise ValueError(f"this group has no backend for {device}; move the tensor")
        joined = _core.Call.coalesce(calls) if len(calls) > 1 else calls
        part = self.engine.start(joined, timeout)
        work = Work([part], outputs)
        if blocking:
            work.wait()
        elif self._batch is not None:
            self._batch.add(part)
        return work

    def barrier_device(self, opts: Any) -> torch.device:
        """A barrier has no tensor: it goes by its options, the bound device, and then the CPU."""
        if opts.device_ids and "cuda" in self.devices and torch.cuda.is_available():
            return torch.device("cuda", opts.device_ids[0])
        return opts.device or self.bound_device or torch.device("cpu")

    def connect(self, device: torch.device) -> None:
        """Bind the group to `device`, as `device_id=` asks."""
        self.bound_device = device
        if device.type == "cuda" and self.cuda is not None:
            self.cuda.connect(device.index)

    def start_coalescing(self, device: torch.device) -> None:
        if device.type == "cuda" and self.cuda is not None:
            self.cuda.start_coalescing()
        else:
            self._batch = _Batch()

    def end_coalescing(self, device: torch.device) -> Any:
        """One Work for all that was started since `start_coalescing`."""
        if device.type == "cuda" and self.cuda is not None:
            return self.cuda.end_coalescing()
        batch, self._batch = self._batch, None
        return Work(list(batch.parts) if batch else [], [])

    def set_timeout(self, timeout: timedelta) -> None:
        self.engine.set_timeout(timeout.total_seconds())

    def abort(self) -> None:
        self.engine.abort("abort() was called")

    def close(self) -> None:
        try:
            if self.cuda is not None:
                self.cuda.close()
        finally:
            self.engine.close()

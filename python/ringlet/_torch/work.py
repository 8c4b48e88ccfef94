"""torch's Work, over the Communicator's."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.futures import Future

from ringlet import _callbacks, _core
from ringlet._errors import Error
from ringlet._torch import compat, cuda, patches, profiler_events
from ringlet._torch.frontend import FRONTEND

_future_lock = threading.Lock()

patches.announce_future_waits(_core.Completions.end_turn)


class Work(compat.WorkBase):  # type: ignore[misc]
    """`_core.Operation` and `wrap` fill it in. A constructor would add a tenth to a small call."""

    __slots__ = ("__dict__", "inner", "outputs")

    inner: _core.Work
    outputs: list[torch.Tensor]
    after_wait: tuple[Callable[[], None], ...] = ()
    """For those of torch's observers that must know of the end before `wait` returns."""
    _future: Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        # To torch, a timeout of zero means none.
        self.inner.wait(timeout or None)
        if self.after_wait:
            steps, self.after_wait = self.after_wait, ()
            for step in steps:
                step()
        return True

    def is_completed(self) -> bool:
        return self.inner.is_completed()

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        return self.inner._error()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def synchronize(self) -> None:
        """Make the current stream wait. On the CPU there is none."""
        if self.inner._gpu() is not None:
            self.wait()

    def block_current_stream(self) -> None:
        """Where the host waits for a call, nothing that it enqueues later can come before it."""
        self.wait()

    def source_rank(self) -> int:
        self.wait()
        return self.inner.source_rank()

    _source_rank = source_rank

    def get_future(self) -> Future[list[torch.Tensor]]:
        if self.inner._is_deferred():
            raise RuntimeError("a call has no future until its batch has ended")
        gpu = self.inner._gpu()
        if gpu is not None and (stream := self.inner._stream_to_await()) is not None:
            if self.exception() is not None:
                self._future = None
            elif self._future is None:
                self._future = cuda.future_behind(stream, gpu, self.outputs)
        elif compat.is_for_hook_with_rounds():
            # Its callbacks then run on this thread, as with NCCL. The future carries any error.
            with contextlib.suppress(Error):
                self.wait()
        with _future_lock:
            if self._future is not None:
                return self._future
            outcome: Future[list[torch.Tensor]] = Future() if gpu is None else cuda.new_future(gpu)
            # C++ would take an exception that is set on a future for its value, and crash.
            future = self._future = outcome if self.is_success() else outcome.then(_value)
        self._when_done(lambda: self._settle(outcome))
        return future

    def _settle(self, outcome: Future[Any]) -> None:
        try:
            outputs = self.result()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(outputs)

    def get_future_result(self) -> Future[int]:
        """A future of the value of torch's `WorkResult`, which never raises."""
        future: Future[int] = Future()
        self._when_done(lambda: future.set_result(failure_code(self.inner._timed_out())))
        return future

    def end_with_call(self, event: Any) -> None:
        """Keeps a profiler's `event` open until the call ends. On a GPU it sees the kernel."""
        if self.inner._gpu() is not None or self.inner._is_deferred():
            return
        if end := profiler_events.keep_open(event):
            # A callback alone might come well after the wait has returned.
            self.after_wait += (end,)
            self._when_done(end)

    def _when_done(self, callback: Callable[[], None]) -> None:
        if self.inner.is_completed():
            callback()
        else:
            _callbacks.when_done(self.inner, callback)


def wrap(inner: _core.Work | None, outputs: list[torch.Tensor]) -> Work:
    """With no `inner`, it has ended."""
    work = Work()
    work.inner, work.outputs = inner or _core.Work._ended(FRONTEND), outputs
    return work


def failure_code(timed_out: bool | None) -> int:
    """SUCCESS, TIMEOUT or COMM_ERROR, on which torch's `WorkResult` and `ErrorType` agree."""
    return 0 if timed_out is None else 1 if timed_out else 2


def _value(future: Future[list[torch.Tensor]]) -> list[torch.Tensor]:
    return future.value()

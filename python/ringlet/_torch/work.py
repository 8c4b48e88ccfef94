"""torch's Work, over the engine's."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.futures import Future

from ringlet import _callbacks, _core
from ringlet._options import seconds
from ringlet._torch import compat

_future_lock = threading.Lock()


class Work(compat.WorkBase):  # type: ignore[misc]
    """Ends when all of `parts` have. With none, it has ended already."""

    def __init__(self, parts: Sequence[_core.Work], outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.parts = parts
        self.outputs = outputs
        self._future: Future[list[torch.Tensor]] | None = None

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        # To torch, a timeout of zero means none.
        limit = seconds(timeout) if timeout else None
        for part in self.parts:
            part.wait(limit)
        self._finish()
        return True

    def _finish(self) -> None:
        """The last step of an operation that the engine has done its part of."""

    def is_completed(self) -> bool:
        done = all(part.is_done() for part in self.parts)
        if done and self.exception() is None:
            self._finish()
        return done

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Exception | None:
        return next(filter(None, (part.error() for part in self.parts)), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def synchronize(self) -> None:
        """There is no stream to order on the CPU."""

    def source_rank(self) -> int:
        self.wait()
        source = self.parts[0].source if self.parts and self.outputs else None
        if source is None:
            raise ValueError("only a receive has a source rank")
        return source

    _source_rank = source_rank

    def get_future(self) -> Future[list[torch.Tensor]]:
        with _future_lock:
            if self._future is not None:
                return self._future
            outcome: Future[list[torch.Tensor]] = Future()
            # C++ would take an exception that is set on a future for its value, and crash.
            future = self._future = outcome if self.is_success() else outcome.then(_value)
        self._settle(outcome)
        return future

    def _settle(self, outcome: Future[Any]) -> None:
        if pending := [part for part in self.parts if not part.is_done()]:
            _callbacks.when_done(pending[-1], lambda: self._settle(outcome))
            return
        try:
            outputs = self.result()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(outputs)


def _value(future: Future[list[torch.Tensor]]) -> list[torch.Tensor]:
    return future.value()

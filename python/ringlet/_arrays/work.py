"""`ringlet.Work`."""

from datetime import timedelta

from ringlet import _core
from ringlet._options import seconds


class Work:
    """A call that was started with `async_op=True`. Leave its arrays alone until it has ended."""

    __module__ = "ringlet"

    def __init__(self, work: _core.Work) -> None:
        self._work = work

    def wait(self, timeout: float | timedelta | None = None) -> None:
        """Wait for the end, and raise if the call failed. `timeout` ends only this wait."""
        self._work.wait(None if timeout is None else seconds(timeout))

    def is_completed(self) -> bool:
        """Whether the call has ended, well or not."""
        return self._work.is_done()

    def source_rank(self) -> int:
        """Wait for a receive, and return the rank that sent the message."""
        self.wait()
        source = self._work.source
        if source is None:
            raise ValueError("only a receive has a source rank")
        return source

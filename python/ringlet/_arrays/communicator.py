"""`ringlet.Communicator`: its messages, splits and lifetime. Its collectives are in its base."""

import array as stdlib_array
from types import TracebackType
from typing import Any, Literal, Self, overload

from ringlet import _core, _lifetime
from ringlet._arrays.cuda import CudaSide, Stream
from ringlet._arrays.work import Work
from ringlet._options import Options, make_config

_SEND = _core.OpSpec("send", input="array", peer="dst")
_RECV = _core.OpSpec("recv", output="array", peer="src")


class Communicator(_core.Collectives):
    """One rank's handle on a group, from `connect`, `split` or `shrink`.

    All ranks make the same collective calls in the same order. A call blocks until it has ended;
    with `async_op=True` it returns a `Work` at once. Leaving a `with` block closes the group.

    A call on CUDA arrays is enqueued on their library's current stream, or on `stream`, and the
    host does not wait for it.
    """

    __module__ = "ringlet"

    def __init__(self, engine: _core.Group, options: Options | None) -> None:
        self._engine = engine
        self._options = options
        self._splits = 0
        self._cuda = CudaSide(engine)
        _lifetime.close_at_exit(self)

    def _with_engine(self, engine: _core.Group) -> Self:
        return type(self)(engine, self._options)

    def _submit(
        self, call: _core.Call, async_op: bool, stream: Stream = None, *operands: Any
    ) -> Work | None:
        """Take a call that is asynchronous, or not on the CPU."""
        if call.gpu is not None:
            return self._cuda.submit(call, call.gpu, operands, stream, async_op)
        return Work(self._engine.start([call]))

    def __repr__(self) -> str:
        return f"<ringlet.Communicator {self._engine.name!r}, rank {self.rank} of {self.size}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    @property
    def rank(self) -> int:
        """This rank, from 0."""
        return self._engine.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._engine.size

    @overload
    def send(
        self,
        array: Any,
        dst: int,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> None: ...
    @overload
    def send(
        self,
        array: Any,
        dst: int,
        tag: int = 0,
        *,
        async_op: Literal[True],
        stream: Stream = None,
    ) -> Work: ...
    def send(
        self, array: Any, dst: int, tag: int = 0, *, async_op: bool = False, stream: Stream = None
    ) -> Work | None:
        """Send `array` to rank `dst`. Messages with one tag arrive in order."""
        call = self._engine.describe(_SEND, None, array, 0, None, dst, tag)
        if async_op or call.gpu is not None:
            return self._submit(call, async_op, stream, array)
        self._engine.run(call)
        return None

    @overload
    def recv(
        self,
        array: Any,
        src: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> int: ...
    @overload
    def recv(
        self,
        array: Any,
        src: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[True],
        stream: Stream = None,
    ) -> Work: ...
    def recv(
        self,
        array: Any,
        src: int | None = None,
        tag: int = 0,
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Work | int:
        """Fill `array` from rank `src`, or from any if that is None. Returns the sender."""
        call = self._engine.describe(_RECV, array, None, 0, None, src, tag)
        if call.gpu is not None:
            return self._cuda.submit(call, call.gpu, (array,), stream, async_op, src) or src or 0
        if async_op or src is None:
            work = Work(self._engine.start([call]))
            return work if async_op else work.source_rank()
        self._engine.run(call)
        return src

    @overload
    def split(self, color: int, key: int = 0) -> Self: ...
    @overload
    def split(self, color: None, key: int = 0) -> None: ...
    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Return a group of the ranks that pass this `color`, in order of `key` and then of rank.

        Every rank calls this. One that passes None joins no group, and gets None.
        """
        try:
            wish = stdlib_array.array("q", [color is not None, color or 0, key])
        except (TypeError, OverflowError):
            raise ValueError(
                f"split: `color` and `key` must be 64-bit integers, not {color!r} and {key!r}"
            ) from None
        wishes = wish * self.size
        self.all_gather(wishes, wish)
        self._splits += 1
        if color is None:
            return None
        ranks = [rank for rank in range(self.size) if wishes[3 * rank : 3 * rank + 2] == wish[:2]]
        ranks.sort(key=lambda rank: wishes[3 * rank + 2])
        parent, labels = self._engine, self._engine.global_ranks
        name = f"{parent.name}/{self._splits}:{wish[1]}"
        config = make_config(name, [labels[r] for r in ranks], parent.timeout, self._options)
        return self._with_engine(parent.split(ranks, config))

    def close(self) -> None:
        """Let pending calls and sends end, for a bounded time, and leave the group."""
        try:
            self._cuda.close()
        finally:
            self._engine.close()

"""`ringlet.Communicator`.

A small blocking call takes about a microsecond, of which one more Python frame would be a tenth.
So each method hands its call to the engine itself, and only the slower cases share `_submit`.
"""

import array as stdlib_array
from types import TracebackType
from typing import Any, Literal, Self, TypeAlias, overload

from ringlet import _core, _lifetime
from ringlet._arrays.cuda import CudaSide, Stream
from ringlet._arrays.work import Work
from ringlet._options import Options, make_charter

Array: TypeAlias = Any
"""Anything with the buffer protocol or DLPack. Before Python 3.12 no type can say so."""
Parts: TypeAlias = Any
"""A share for each rank: one array to cut evenly, a list of arrays, or `(array, rows_of_each)`."""
Op: TypeAlias = Literal["sum", "avg", "product", "min", "max", "band", "bor", "bxor"]

_ALL_REDUCE = _core.Form("all_reduce", output="array")
_REDUCE = _core.Form("reduce", output="array", peer="root")
_BROADCAST = _core.Form("broadcast", output="array", peer="root")
_ALL_GATHER = _core.Form("all_gather", output="out", input="part")
_REDUCE_SCATTER = _core.Form("reduce_scatter", output="part", input="whole")
_ALL_TO_ALL = _core.Form("all_to_all", output="out", input="whole")
_GATHER = _core.Form("gather", output="out", input="part", peer="root")
_SCATTER = _core.Form("scatter", output="part", input="whole", peer="root")
_SEND = _core.Form("send", input="array", peer="dst")
_RECV = _core.Form("recv", output="array", peer="src")
_BARRIER = _core.Form("barrier")


class _OpCodes(dict[str, int]):
    def __missing__(self, op: object) -> int:
        raise ValueError(f"`op` is {op!r}, but must be one of {', '.join(map(repr, self))}")


_OPS = _OpCodes({op.lower(): code for code, op in enumerate(_core.OPS) if op != "PREMUL_SUM"})


class Communicator:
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
        self, call: _core.Call, async_op: bool, stream: Stream = None, *operands: Parts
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
    def all_reduce(
        self,
        array: Array,
        op: Op = "sum",
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> None: ...
    @overload
    def all_reduce(
        self, array: Array, op: Op = "sum", *, async_op: Literal[True], stream: Stream = None
    ) -> Work: ...
    def all_reduce(
        self, array: Array, op: Op = "sum", *, async_op: bool = False, stream: Stream = None
    ) -> Work | None:
        """Replace `array` on every rank by the reduction of all ranks'."""
        call = self._engine.perform(_ALL_REDUCE, array, None, _OPS[op], None, async_op)
        return None if call is None else self._submit(call, async_op, stream, array)

    @overload
    def reduce(
        self,
        array: Array,
        root: int,
        op: Op = "sum",
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> None: ...
    @overload
    def reduce(
        self,
        array: Array,
        root: int,
        op: Op = "sum",
        *,
        async_op: Literal[True],
        stream: Stream = None,
    ) -> Work: ...
    def reduce(
        self,
        array: Array,
        root: int,
        op: Op = "sum",
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Work | None:
        """Replace `array` on `root` by the reduction of all ranks'. The others' are only read."""
        call = self._engine.perform(_REDUCE, array, None, _OPS[op], root, async_op)
        return None if call is None else self._submit(call, async_op, stream, array)

    @overload
    def broadcast(
        self, array: Array, root: int, *, async_op: Literal[False] = False, stream: Stream = None
    ) -> None: ...
    @overload
    def broadcast(
        self, array: Array, root: int, *, async_op: Literal[True], stream: Stream = None
    ) -> Work: ...
    def broadcast(
        self, array: Array, root: int, *, async_op: bool = False, stream: Stream = None
    ) -> Work | None:
        """Copy `array` from `root` to every rank."""
        call = self._engine.perform(_BROADCAST, array, None, 0, root, async_op)
        return None if call is None else self._submit(call, async_op, stream, array)

    @overload
    def all_gather(
        self, out: Parts, part: Array, *, async_op: Literal[False] = False, stream: Stream = None
    ) -> None: ...
    @overload
    def all_gather(
        self, out: Parts, part: Array, *, async_op: Literal[True], stream: Stream = None
    ) -> Work: ...
    def all_gather(
        self, out: Parts, part: Array, *, async_op: bool = False, stream: Stream = None
    ) -> Work | None:
        """Fill `out` on every rank with each rank's `part`, in rank order."""
        call = self._engine.perform(_ALL_GATHER, out, part, 0, None, async_op)
        return None if call is None else self._submit(call, async_op, stream, out, part)

    @overload
    def reduce_scatter(
        self,
        part: Array,
        whole: Parts,
        op: Op = "sum",
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> None: ...
    @overload
    def reduce_scatter(
        self,
        part: Array,
        whole: Parts,
        op: Op = "sum",
        *,
        async_op: Literal[True],
        stream: Stream = None,
    ) -> Work: ...
    def reduce_scatter(
        self,
        part: Array,
        whole: Parts,
        op: Op = "sum",
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Work | None:
        """Reduce `whole` over the ranks, and leave this rank's share of the result in `part`."""
        call = self._engine.perform(_REDUCE_SCATTER, part, whole, _OPS[op], None, async_op)
        return None if call is None else self._submit(call, async_op, stream, part, whole)

    @overload
    def all_to_all(
        self, out: Parts, whole: Parts, *, async_op: Literal[False] = False, stream: Stream = None
    ) -> None: ...
    @overload
    def all_to_all(
        self, out: Parts, whole: Parts, *, async_op: Literal[True], stream: Stream = None
    ) -> Work: ...
    def all_to_all(
        self, out: Parts, whole: Parts, *, async_op: bool = False, stream: Stream = None
    ) -> Work | None:
        """Send share `r` of `whole` to rank `r`, and fill share `r` of `out` from rank `r`."""
        call = self._engine.perform(_ALL_TO_ALL, out, whole, 0, None, async_op)
        return None if call is None else self._submit(call, async_op, stream, out, whole)

    @overload
    def gather(
        self,
        out: Parts | None,
        part: Array,
        root: int,
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> None: ...
    @overload
    def gather(
        self,
        out: Parts | None,
        part: Array,
        root: int,
        *,
        async_op: Literal[True],
        stream: Stream = None,
    ) -> Work: ...
    def gather(
        self,
        out: Parts | None,
        part: Array,
        root: int,
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Work | None:
        """Fill `out` on `root` with each rank's `part`. The others may pass None for `out`."""
        call = self._engine.perform(_GATHER, out, part, 0, root, async_op)
        return None if call is None else self._submit(call, async_op, stream, out, part)

    @overload
    def scatter(
        self,
        part: Array,
        whole: Parts | None,
        root: int,
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> None: ...
    @overload
    def scatter(
        self,
        part: Array,
        whole: Parts | None,
        root: int,
        *,
        async_op: Literal[True],
        stream: Stream = None,
    ) -> Work: ...
    def scatter(
        self,
        part: Array,
        whole: Parts | None,
        root: int,
        *,
        async_op: bool = False,
        stream: Stream = None,
    ) -> Work | None:
        """Fill each rank's `part` with its share of `root`'s `whole`. The others may pass None."""
        call = self._engine.perform(_SCATTER, part, whole, 0, root, async_op)
        return None if call is None else self._submit(call, async_op, stream, part, whole)

    @overload
    def send(
        self,
        array: Array,
        dst: int,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> None: ...
    @overload
    def send(
        self,
        array: Array,
        dst: int,
        tag: int = 0,
        *,
        async_op: Literal[True],
        stream: Stream = None,
    ) -> Work: ...
    def send(
        self, array: Array, dst: int, tag: int = 0, *, async_op: bool = False, stream: Stream = None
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
        array: Array,
        src: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        stream: Stream = None,
    ) -> int: ...
    @overload
    def recv(
        self,
        array: Array,
        src: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[True],
        stream: Stream = None,
    ) -> Work: ...
    def recv(
        self,
        array: Array,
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
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work: ...
    def barrier(self, *, async_op: bool = False) -> Work | None:
        """Wait until every rank has called this."""
        call = self._engine.perform(_BARRIER, None, None, 0, None, async_op)
        return None if call is None else self._submit(call, async_op)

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
        charter = make_charter(name, [labels[r] for r in ranks], parent.timeout, self._options)
        return self._with_engine(parent.child(ranks, charter))

    def close(self) -> None:
        """Let pending calls and sends end, for a bounded time, and leave the group."""
        try:
            self._cuda.close()
        finally:
            self._engine.close()

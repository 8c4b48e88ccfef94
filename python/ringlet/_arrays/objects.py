"""The calls of `ringlet.Communicator` on Python objects.

Each is one call of the engine's. A rank whose object cannot be pickled makes it all the same, so
that its peers raise too and the group stays usable.
"""

import threading
from collections.abc import Iterable
from typing import Any, Literal, overload

from ringlet import _core
from ringlet._arrays import serialize
from ringlet._errors import Error
from ringlet._options import Duration

_SEND = _core.OpSpec("send_object", input="obj", peer="dst")
_RECV = _core.OpSpec("recv_object", peer="src")
_BROADCAST = _core.OpSpec("broadcast_object", input="obj", peer="root")
_ALL_GATHER = _core.OpSpec("all_gather_object", input="obj")
_GATHER = _core.OpSpec("gather_object", input="obj", peer="root")
_SCATTER = _core.OpSpec("scatter_object", input="objs", peer="root")


class ObjectWork:
    """A `recv_object` that was started with `async_op=True`."""

    def __init__(self, comm: _core.Communicator, work: _core.Work) -> None:
        self._comm = comm
        self._work = work
        self._lock = threading.RLock()
        self._received: list[Any] = []
        self._loaded: list[Any] = []

    def wait(self, timeout: Duration | None = None) -> Any:
        """Wait for the object, and return it. `timeout` ends only this wait."""
        self._work.wait(timeout)
        with self._lock:
            if not self._loaded:
                self._received += self._work._take_collected() or ()
                self._loaded.append(_load(self._comm, self._work, self._received))
                self._received.clear()
        return self._loaded[0]

    def is_completed(self) -> bool:
        """Whether the call has ended, well or not."""
        return self._work.is_completed()

    def source_rank(self) -> int:
        """Wait for the object, and return the rank that sent it."""
        return self._work.source_rank()


class ObjectApi(_core.ArrayApi):
    """Whoever gets an object gets a copy, even of its own. The large arrays in that copy share one
    allocation, which lasts as long as any of them."""

    _comm: _core.Communicator

    @overload
    def send_object(
        self, obj: object, dst: int, tag: int = 0, *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def send_object(
        self, obj: object, dst: int, tag: int = 0, *, async_op: Literal[True]
    ) -> _core.Work: ...
    def send_object(
        self, obj: object, dst: int, tag: int = 0, *, async_op: bool = False
    ) -> _core.Work | None:
        """Send `obj` to rank `dst`. Leave the arrays in it alone until the call has ended."""
        try:
            buffers = serialize.dump(obj)
        except Exception as error:
            self._comm.submit(_SEND, [serialize.dump_failure(error)], dst, tag, True)
            raise
        return self._comm.submit(_SEND, [buffers], dst, tag, bool(async_op))

    @overload
    def recv_object(
        self, src: int | None = None, tag: int = 0, *, async_op: Literal[False] = False
    ) -> Any: ...
    @overload
    def recv_object(
        self, src: int | None = None, tag: int = 0, *, async_op: Literal[True]
    ) -> ObjectWork: ...
    def recv_object(self, src: int | None = None, tag: int = 0, *, async_op: bool = False) -> Any:
        """Return the next object from rank `src`, or from any if that is None.

        `probe` tells who that will be, and so does `source_rank()` after `async_op=True`.
        """
        work = self._comm.submit(_RECV, None, src, tag, True)
        if async_op:
            return ObjectWork(self._comm, work)
        work.wait()
        return _load(self._comm, work, work._take_collected() or [])

    def broadcast_object(self, obj: object, root: int) -> Any:
        """Return `root`'s `obj` on every rank. The others' are ignored."""
        return self._collect(_BROADCAST, [obj] if root == self._comm.rank else None, root)[0]

    def all_gather_object(self, obj: object) -> list[Any]:
        """Return every rank's `obj`, in rank order."""
        return self._collect(_ALL_GATHER, [obj], None)

    def gather_object(self, obj: object, root: int) -> list[Any] | None:
        """Return every rank's `obj` on `root`, in rank order, and None on the others."""
        return self._collect(_GATHER, [obj], root) or None

    def scatter_object(self, objs: Iterable[object] | None, root: int) -> Any:
        """Return this rank's entry of `root`'s `objs`. The others may pass None."""
        is_root, size = root == self._comm.rank, self._comm.size
        return self._collect(_SCATTER, _one_each(objs, size) if is_root else None, root)[0]

    def _collect(
        self, spec: _core.OpSpec, objs: Iterable[object] | None, root: int | None
    ) -> list[Any]:
        try:
            parts = None if objs is None else [serialize.dump(obj) for obj in objs]
        except Exception as error:
            self._exchange(spec, [[]] * (self._comm.size if spec is _SCATTER else 1), root)
            self._exchange(_ALL_GATHER, [serialize.dump_failure(error)], None)
            raise
        if (received := self._exchange(spec, parts, root)) is not None:
            return [serialize.load(each) for each in received]
        answers = self._exchange(_ALL_GATHER, [serialize.dump(None)], None) or []
        reasons = enumerate(map(serialize.failure_in, answers))
        raise _not_sent(self._comm, spec, {rank: reason for rank, reason in reasons if reason})

    def _exchange(
        self, spec: _core.OpSpec, parts: list[serialize.Buffers] | None, root: int | None
    ) -> list[Any] | None:
        """None on every rank, if any has passed an empty part."""
        work: _core.Work = self._comm.submit(spec, parts, root, 0, True)
        work.wait()
        return work._take_collected()


def _load(comm: _core.Communicator, receive: _core.Work, received: list[Any]) -> Any:
    if reason := serialize.failure_in(received[0]):
        raise _not_sent(comm, _RECV, {receive.source_rank(): reason})
    return serialize.load(received[0])


def _one_each(objs: Iterable[object] | None, size: int) -> Iterable[object]:
    """It raises when it is read, so that the peers are told as of a failure to pickle."""
    entries = [] if objs is None else list(objs)
    if len(entries) != size:
        raise ValueError(
            f"scatter_object: `objs` has {len(entries)} entries, but needs one for each of the "
            f"group's {size} ranks"
        )
    yield from entries


def _not_sent(comm: _core.Communicator, spec: _core.OpSpec, reasons: dict[int, str]) -> Error:
    ranks = [comm.global_ranks[rank] for rank in reasons]
    return Error(
        f'group "{comm.name}": {spec.name}: {_core.name_ranks(ranks)} could not send: '
        f"{next(iter(reasons.values()), '')}\nLook in its log for the traceback. The "
        "group is still usable.",
        ranks,
    )

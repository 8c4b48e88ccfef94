"""`ringlet.Communicator`: its splits and lifetime. Its other calls are in its bases."""

import array as stdlib_array
from typing import Self, overload

from ringlet import _core, _lifetime
from ringlet._arrays.cuda import FRONTEND
from ringlet._arrays.objects import ObjectApi
from ringlet._options import Options, make_config


class Communicator(ObjectApi):
    """One rank's handle on a group, from `connect`, `split` or `shrink`.

    All ranks make the same collective calls in the same order. A call blocks until it has ended;
    with `async_op=True` it returns a `Work` at once. Leaving a `with` block closes the group.

    A call on CUDA arrays is enqueued on their library's current stream, or on `stream`, and the
    host does not wait for it.
    """

    __module__ = "ringlet"

    def __init__(self, comm: _core.Communicator, options: Options | None) -> None:
        self._comm = comm
        self._options = options
        self._splits = 0
        _lifetime.close_at_exit(comm)

    def _with_comm(self, comm: _core.Communicator) -> Self:
        return type(self)(comm, self._options)

    def __repr__(self) -> str:
        return f"<ringlet.Communicator {self._comm.name!r}, rank {self.rank} of {self.size}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def rank(self) -> int:
        """This rank, from 0."""
        return self._comm.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._comm.size

    @overload
    def split(self, color: int, key: int = 0) -> Self: ...
    @overload
    def split(self, color: None, key: int = 0) -> None: ...
    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Return a group of the ranks that pass this `color`, in order of `key` and then of rank.

        Every rank calls this. One that passes None joins no group, and gets None.
        """
        try:
            own = stdlib_array.array("q", [color is not None, color or 0, key])
        except (TypeError, OverflowError):
            raise ValueError(
                f"split: `color` and `key` must be 64-bit integers, not {color!r} and {key!r}"
            ) from None
        every = own * self.size
        self.all_gather(every, own)
        self._splits += 1
        if color is None:
            return None
        ranks = [rank for rank in range(self.size) if every[3 * rank : 3 * rank + 2] == own[:2]]
        ranks.sort(key=lambda rank: every[3 * rank + 2])
        parent, labels = self._comm, self._comm.global_ranks
        name = f"{parent.name}/{self._splits}:{own[1]}"
        config = make_config(name, [labels[r] for r in ranks], parent.timeout, self._options)
        return self._with_comm(parent.split(FRONTEND, ranks, config))

    def close(self) -> None:
        """Let pending calls and sends end, for a bounded time, and leave the group."""
        self._comm.close()

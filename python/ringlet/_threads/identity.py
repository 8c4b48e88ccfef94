"""Which rank, if any, the current thread acts for."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ringlet._threads.rank import Rank


class _Local(threading.local):
    rank: "Rank | None" = None


_local = _Local()


def current() -> "Rank | None":
    return _local.rank


def become(rank: "Rank | None") -> None:
    _local.rank = rank

"""Going on after a rank is lost."""

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar, overload

from ringlet._member import Member, comm_of
from ringlet._options import Duration

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_M = TypeVar("_M", bound=Member)


@overload
def shrink(
    group: _M,
    *,
    exclude: Iterable[int] = (),
    require_majority: bool = True,
    timeout: Duration | None = None,
) -> _M: ...
@overload
def shrink(
    group: "ProcessGroup | None" = None,
    *,
    exclude: Iterable[int] = (),
    require_majority: bool = True,
    timeout: Duration | None = None,
) -> "ProcessGroup": ...
def shrink(
    group: object = None,
    *,
    exclude: Iterable[int] = (),
    require_majority: bool = True,
    timeout: Duration | None = None,
) -> object:
    """Agree with the other survivors on who is left, and return a new group of them.

    Every survivor calls this after a `PeerLostError` or a `PeerTimeoutError`. Ranks keep their
    order.

    Args:
        group: By default, torch's default group.
        exclude: Global ranks to go on without, though they may be alive, such as the `ranks` of a
            `PeerTimeoutError`. All pass the same. An excluded rank gets `PeerLostError`.
        require_majority: Whether the survivors must outnumber the ranks that are excluded, or out
            of reach but perhaps alive. On one host, half are enough.
        timeout: A live rank that does not join within it, by default the group's, gives
            `PeerTimeoutError`.
    """
    comm = comm_of(group).shrink(require_majority, timeout, _ranks(exclude))
    if isinstance(group, Member):
        return group._with_comm(comm)
    from ringlet._torch.registration import adopt_survivors

    return adopt_survivors(group, comm)


def _ranks(exclude: Iterable[int]) -> list[int]:
    try:
        ranks = [operator.index(rank) for rank in exclude]
    except TypeError:
        raise TypeError(f"shrink: `exclude` is {exclude!r}; pass a list of ranks") from None
    if any(rank < 0 for rank in ranks):
        raise ValueError(f"shrink: `exclude` is {ranks}, but ranks count from 0")
    return ranks

"""Going on after a rank is lost."""

from typing import TYPE_CHECKING, TypeVar, overload

from ringlet._member import Member, comm_of
from ringlet._options import Duration

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_M = TypeVar("_M", bound=Member)


@overload
def shrink(group: _M, *, require_majority: bool = True, timeout: Duration | None = None) -> _M: ...
@overload
def shrink(
    group: "ProcessGroup | None" = None,
    *,
    require_majority: bool = True,
    timeout: Duration | None = None,
) -> "ProcessGroup": ...
def shrink(
    group: object = None,
    *,
    require_majority: bool = True,
    timeout: Duration | None = None,
) -> object:
    """Agree with the other survivors on who is left, and return a new group of them.

    Every survivor calls this after a `PeerLostError`. Ranks keep their order. The survivors must
    outnumber the ranks that are out of reach but may be alive, unless `require_majority` is
    false. A live rank that does not join within `timeout`, by default the group's, gives
    `PeerTimeoutError`.
    """
    comm = comm_of(group).shrink(require_majority, timeout)
    if isinstance(group, Member):
        return group._with_comm(comm)
    from ringlet._torch.registration import adopt_survivors

    return adopt_survivors(group, comm)

"""What `shrink` and `status` need of a group, whichever front end it came from."""

from typing import Protocol, Self, runtime_checkable

from ringlet import _core


@runtime_checkable
class Member(Protocol):
    """A group of the array API. torch's groups are found through the adapter."""

    _comm: _core.Communicator

    def _with_comm(self, comm: _core.Communicator) -> Self: ...


def comm_of(group: object) -> _core.Communicator:
    if isinstance(group, Member):
        return group._comm
    from ringlet._torch.registration import require_adapter

    return require_adapter(group).comm

"""What `shrink` and `status` need of a group, whichever front end it came from."""

from typing import Protocol, Self, runtime_checkable

from ringlet import _core


@runtime_checkable
class Member(Protocol):
    """A group of the array API. torch's groups are found through the adapter."""

    _engine: _core.Group

    def _with_engine(self, engine: _core.Group) -> Self: ...


def engine_of(group: object) -> _core.Group:
    if isinstance(group, Member):
        return group._engine
    from ringlet._torch.registration import require_router

    return require_router(group).engine

"""The exceptions."""

from collections.abc import Iterable


class Error(RuntimeError):
    """A call failed for a reason other than its arguments. `ranks` are the ranks at fault."""

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)

    def __reduce__(self) -> tuple[object, ...]:
        # torch's variants of these classes share their names, and unpickle as these.
        return CLASSES.get(type(self).__name__, type(self)), (str(self),), self.__dict__


class MismatchError(Error):
    """The ranks did not make the same call. `ranks` differ from the most common one."""


class PeerLostError(Error):
    """`ranks` have died, left or fallen out of reach, and a call needed them."""


class PeerTimeoutError(Error):
    """`ranks` did not come in time."""


class AbortedError(Error):
    """The group was aborted, interrupted or destroyed, by the rank in `ranks`."""


CLASSES: dict[str, type[Error]] = {
    kind.__name__: kind
    for kind in (Error, MismatchError, PeerLostError, PeerTimeoutError, AbortedError)
}
for _kind in CLASSES.values():
    _kind.__module__ = "ringlet"


def make_error(kind: str, message: str, ranks: list[int]) -> Error:
    return CLASSES[kind](message, ranks)

"""The TCP store as torch sees it. Its torch-free classes are in `ringlet._core`."""

from collections.abc import Callable
from typing import Any


def torchrun_handler() -> Callable[[Any], Any]:
    """The entry point for torchrun.

    torch loads it whenever its rendezvous package is imported, and before that import is over.
    So the handler's own imports wait until it is asked for.
    """

    def create(params: Any) -> Any:
        from ringlet._store import elastic

        return elastic.create(params)

    return create

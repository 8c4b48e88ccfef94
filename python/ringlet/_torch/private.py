"""torch's private names may vanish in any release. A missing one costs only what needs it."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from ringlet._options import logger

_warned: set[str] = set()


@contextlib.contextmanager
def private_names(loss: str) -> Iterator[None]:
    """Skip the rest of the block at a name that torch lacks, and say once that `loss` follows."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if loss not in _warned:
            _warned.add(loss)
            logger.warning(f"torch {torch.__version__} has changed ({error}), so {loss}")


@functools.cache
def find(path: str, loss: str) -> Any:
    """`torch.<path>`, or None."""
    with private_names(loss):
        return operator.attrgetter(path)(torch)
    return None

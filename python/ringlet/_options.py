"""A group's settings, from its options and the environment."""

import dataclasses
import difflib
import functools
import logging
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Literal

from ringlet import _core

logger = logging.getLogger("ringlet")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for one group, passed as `pg_options`.

    Each overrides the `RINGLET_*` variable of its name, and takes the same text. A number is
    bytes for a size and seconds for a duration.
    """

    __module__ = "ringlet"

    transport: Literal["auto", "tcp"] | None = None
    socket_ifname: str | None = None
    port_range: str | tuple[int, int] | None = None
    host_timeout: str | float | timedelta | None = None
    slot_size: str | int | None = None
    warn_after: str | float | timedelta | None = None

    def __post_init__(self) -> None:
        make_config("", [], 0, self)


_OTHER_VARIABLES = ["RINGLET_REPLACE_GLOO", "RINGLET_STORE_MAX_BYTES", "RINGLET_STORE_TOKEN"]


def known_variables() -> list[str]:
    return [f"RINGLET_{f.name.upper()}" for f in dataclasses.fields(Options)] + _OTHER_VARIABLES


def unknown_variables() -> list[str]:
    """A complaint about each `RINGLET_*` variable that is set and means nothing."""
    known = known_variables()
    names = [name for name in os.environ if name.upper().startswith("RINGLET_")]
    return [
        f"{name} is not a setting, and is ignored; did you mean "
        f"{difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]}?"
        for name in names
        if name not in known
    ]


@functools.cache
def _warn_of_unknown_variables() -> None:
    for complaint in unknown_variables():
        logger.warning(complaint)


def seconds(duration: float | timedelta) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def _as_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return "-".join(map(str, value))
    return str(seconds(value) if isinstance(value, timedelta) else value)


def make_config(
    name: str, global_ranks: Sequence[int], timeout: float | timedelta, options: Options | None
) -> _core.GroupConfig:
    _warn_of_unknown_variables()
    given = vars(options).items() if options else ()
    texts = [(key, _as_text(value)) for key, value in given if value is not None]
    return _core.GroupConfig(name, global_ranks, seconds(timeout), texts)


def inherit(parent: Options | None, own: Options | None) -> Options | None:
    """A subgroup keeps the options of the group that it comes from, but for those it sets."""
    if parent is None or own is None:
        return own or parent
    return dataclasses.replace(parent, **{k: v for k, v in vars(own).items() if v is not None})

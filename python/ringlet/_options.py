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

Duration = str | float | timedelta
"""Text such as `"30s"`, or a number of seconds."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Settings for one group, passed as `pg_options`.

    Each overrides the `RINGLET_*` variable of its name, and takes the same text. A number is
    bytes for a size and seconds for a duration.
    """

    __module__ = "ringlet"

    transport: Literal["auto", "tcp"] | None = None
    socket_ifname: str | Sequence[str] | None = None
    port_range: str | tuple[int, int] | None = None
    host_timeout: Duration | None = None
    slot_size: str | int | None = None
    warn_after: Duration | None = None
    threads: str | int | None = None
    kernel_copy: str | bool | None = None
    streams: str | int | None = None

    def __post_init__(self) -> None:
        make_config("", [], 0, self)


_OTHER_VARIABLES = [
    "RINGLET_EXIT_ON_GPU_FAULT",
    "RINGLET_REPLACE_GLOO",
    "RINGLET_REPLACE_NCCL",
    "RINGLET_SECRET",
    "RINGLET_STORE_MAX_BYTES",
    "RINGLET_STORE_TOKEN",
]


def known_variables() -> list[str]:
    return [f"RINGLET_{f.name.upper()}" for f in dataclasses.fields(Options)] + _OTHER_VARIABLES


def unknown_variables() -> list[str]:
    """A complaint about each `RINGLET_*` variable that is set and means nothing."""
    known = {name.removeprefix("RINGLET_"): name for name in known_variables()}
    complaints = []
    for name in os.environ:
        if name.upper().startswith("RINGLET_") and name not in known.values():
            # Without the prefix, which would make all names look close.
            close = difflib.get_close_matches(name.upper().removeprefix("RINGLET_"), known, n=1)
            hint = f"did you mean {known[close[0]]}?" if close else "`ringlet doctor` lists them"
            complaints.append(f"{name} is not a setting, and is ignored; {hint}")
    return complaints


@functools.cache
def warn_once(line: str) -> None:
    logger.warning(line)


def warn_of_unknown_variables() -> None:
    for complaint in unknown_variables():
        warn_once(complaint)


def replaces(backend: str) -> bool:
    variable = f"RINGLET_REPLACE_{backend.upper()}"
    return _core.parse_bool(variable, os.environ.get(variable, ""))


def _as_text(option: str, value: object) -> str:
    if isinstance(value, tuple | list):
        return ("-" if option == "port_range" else ",").join(map(str, value))
    return str(value.total_seconds() if isinstance(value, timedelta) else value)


def make_config(
    name: str, global_ranks: Sequence[int], timeout: Duration, options: Options | None
) -> _core.GroupConfig:
    warn_of_unknown_variables()
    given = vars(options).items() if options else ()
    texts = [(key, _as_text(key, value)) for key, value in given if value is not None]
    return _core.GroupConfig(name, global_ranks, timeout, texts)


def inherit(parent: Options | None, own: Options | None) -> Options | None:
    """A subgroup keeps the options of the group that it comes from, but for those it sets."""
    if parent is None or own is None:
        return own or parent
    return dataclasses.replace(parent, **{k: v for k, v in vars(own).items() if v is not None})

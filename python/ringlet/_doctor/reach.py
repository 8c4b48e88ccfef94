"""Finds the hosts that cannot talk. One rank of each host listens as the engine would, and calls
every other host. It uses no group, since a group breaks at its first fault and hides the rest."""

import contextlib
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ringlet import _core

_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.1
_CALLS_AT_ONCE = 64
# Enough to fill several packets, which a path with the wrong MTU drops.
_REPEATS = 1024


class Door(NamedTuple):
    """The token tells this listener from another host's that has the same address."""

    ip: str
    port: int
    token: str

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"

    @property
    def greeting(self) -> bytes:
        return self.token.encode() * _REPEATS


@contextlib.contextmanager
def answering(ip: str) -> Iterator[Door]:
    """Greet whoever calls, until the block ends."""
    with socket.socket(fileno=_core.listen(ip)) as listener:
        listener.settimeout(_POLL_SECONDS)
        door, done = Door(ip, listener.getsockname()[1], secrets.token_hex(8)), threading.Event()

        def answer() -> None:
            while not done.is_set():
                with contextlib.suppress(OSError), listener.accept()[0] as caller:
                    caller.settimeout(_PATIENCE_SECONDS)
                    caller.sendall(door.greeting)

        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield door
        finally:
            done.set()
            thread.join()


def call_all(doors: dict[str, Door]) -> dict[str, str]:
    """Why each host that cannot be reached from here cannot."""
    with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
        outcomes = zip(doors, pool.map(_call, doors.values()), strict=True)
        return {host: why for host, why in outcomes if why}


def _call(door: Door) -> str | None:
    try:
        with socket.create_connection((door.ip, door.port), _PATIENCE_SECONDS) as connection:
            heard = connection.makefile("rb").read(len(door.greeting))
    except OSError as error:
        return error.strerror or str(error)
    return None if heard == door.greeting else "something else answers there"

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

_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.1
_CALLS_AT_ONCE = 64
# Enough to fill several packets, which a path with the wrong MTU drops.
_REPEATS = 1024


class Listener(NamedTuple):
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
def answering(ip: str) -> Iterator[Listener]:
    """Greet whoever calls, until the block ends."""
    with socket.socket(fileno=_core.listen(ip)) as server:
        server.settimeout(_POLL_SECONDS)
        listener = Listener(ip, server.getsockname()[1], secrets.token_hex(8))
        done = threading.Event()

        def answer() -> None:
            while not done.is_set():
                with contextlib.suppress(OSError), server.accept()[0] as caller:
                    caller.settimeout(_TIMEOUT_SECONDS)
                    caller.sendall(listener.greeting)

        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield listener
        finally:
            done.set()
            thread.join()


def call_all(listeners: dict[str, Listener]) -> dict[str, str]:
    """Why each host that cannot be reached from here cannot."""
    with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
        outcomes = zip(listeners, pool.map(_call, listeners.values()), strict=True)
        return {host: why for host, why in outcomes if why}


def _call(listener: Listener) -> str | None:
    try:
        with socket.create_connection(listener[:2], _TIMEOUT_SECONDS) as connection:
            heard = connection.makefile("rb").read(len(listener.greeting))
    except OSError as error:
        return error.strerror or str(error)
    return None if heard == listener.greeting else "something else answers there"

"""Ports that tests which run side by side cannot take from each other."""

import collections
import socket

_holders = collections.deque()


def vacant_port():
    """A loopback port that refuses connections, and that only a server which names it can take."""
    if len(_holders) == 8:
        _holders.popleft().close()
    _holders.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def vacant_address():
    return f"127.0.0.1:{vacant_port()}"

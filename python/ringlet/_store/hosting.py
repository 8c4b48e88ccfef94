"""Starts a server, or finds that one is there already."""

import errno
import os
import socket
import threading
import weakref

from ringlet._core import StoreServer, StoreTls
from ringlet._launchers import master_address

_shared: weakref.WeakValueDictionary[int, StoreServer] = weakref.WeakValueDictionary()
_sharing = threading.Lock()


def _forget_parents_servers() -> None:
    global _sharing
    _shared.clear()
    _sharing = threading.Lock()


os.register_at_fork(after_in_child=_forget_parents_servers)


def serve(
    host: str, port: int, *, shared: bool, listen_fd: int | None = None, tls: StoreTls | None = None
) -> StoreServer:
    """Start a server. Callers that ask for a `shared` one on the same port get the same."""
    tls = StoreTls() if tls is None else tls
    if not shared:
        return _start(host, port, listen_fd, tls)
    with _sharing:
        server = _shared.get(port) or _start(host, port, listen_fd, tls)
        if server.tls != tls:
            raise ValueError(
                f"this process serves a store on port {port} with other TLS settings; "
                "give the same ones, or another port"
            )
        _shared[server.port] = server
        return server


def serve_if_vacant(host: str, port: int, tls: StoreTls | None = None) -> StoreServer | None:
    """Start a shared server, unless the address is another host's or is served already."""
    try:
        return serve(host, port, shared=True, tls=tls)
    except OSError as error:
        # A name that does not resolve has no errno. It is not ours, and may yet appear.
        if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL, 0):
            return None
        raise


def agent_serves(host: str, port: int) -> bool:
    """Whether torchrun has told its workers that it hosts a store at this address."""
    told = [os.environ.get(name) for name in ("TORCHELASTIC_USE_AGENT_STORE", "MASTER_PORT")]
    return told == ["True", str(port)] and host in (os.environ.get("MASTER_ADDR"), master_address())


def _start(host: str, port: int, listen_fd: int | None, tls: StoreTls) -> StoreServer:
    if listen_fd is None:
        return StoreServer(host, port, tls=tls)
    listener = socket.socket(fileno=listen_fd)
    try:
        if listener.family not in (socket.AF_INET, socket.AF_INET6):
            raise ValueError("master_listen_fd must be a TCP socket")
        if port not in (0, bound := listener.getsockname()[1]):
            raise ValueError(f"master_listen_fd is bound to port {bound}, but port is {port}")
        return StoreServer(host, port, listener=listener, tls=tls)
    finally:
        # If the server did not take the descriptor, it is still the caller's.
        listener.detach()

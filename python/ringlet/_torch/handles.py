"""Makes a group of any processes, given their handles.

A process that has a handle serves a small store of its own, to which the handle is the address and
the key. A group meets through its first member's, as any other group does through a store. So no
process outside the group is needed, and a refusal at that address tells that the process has ended.
Handles are passed through stores, so with `RINGLET_SECRET` the key takes that too.
"""

import contextlib
import hashlib
import os
import re
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ringlet import _core
from ringlet._errors import Error
from ringlet._options import Options, make_config
from ringlet._secret import sign
from ringlet._torch.frontend import FRONTEND, make_error

_ANSWER_TIME = 1.0
_WATCH_INTERVAL = 0.05
_FORMAT = re.compile(r"ringlet/(?P<host>[\w.:]+)/(?P<port>\d{1,5})/(?P<pid>\d+)/(?P<token>\w{40})")
_MEMBERS, _LOST = "members", "lost"
_RANDOM_DIGITS = 32
OTHER_SECRET = "a RINGLET_SECRET that differs, or none; set it alike on every rank"


class OtherSecretError(ConnectionRefusedError):
    """Something answers at a handle that was made under another secret."""


def _make_token(host: str, port: int, pid: int, digits: str) -> str:
    """Its end tells whether the handle was made under this process's secret."""
    return digits + sign("handle", host, port, pid, digits)[:8]


@dataclass(frozen=True, order=True)
class Handle:
    """Names a process, whatever rank it has. Its `text` is a secret."""

    host: str
    port: int
    pid: int
    token: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = _FORMAT.fullmatch(text.strip())
        return found and cls(found["host"], int(found["port"]), int(found["pid"]), found["token"])

    @property
    def text(self) -> str:
        return f"ringlet/{self.host}/{self.port}/{self.pid}/{self.token}"

    @property
    def key(self) -> bytes:
        """What its store admits."""
        return sign("key", self.text).encode()

    @property
    def has_other_secret(self) -> bool:
        return self.token != _make_token(
            self.host, self.port, self.pid, self.token[:_RANDOM_DIGITS]
        )

    def __str__(self) -> str:
        return f"pid {self.pid} at {self.host}, port {self.port}"

    def connect(self, timeout: float = _ANSWER_TIME) -> _core.StoreClient:
        """Raises ConnectionRefusedError if the process has ended, and another OSError if it is
        silent."""
        try:
            return _core.StoreClient(self.host, self.port, timeout, token=self.key, retry=False)
        except RuntimeError as refusal:
            if self.has_other_secret:
                raise OtherSecretError(f"{self} has {OTHER_SECRET}") from refusal
            raise ConnectionRefusedError("another process has its port now") from refusal

    def has_ended(self) -> bool:
        """Whether its own host says so."""
        try:
            self.connect()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False


class HandleServer:
    """What answers at this process's handle, until it is closed."""

    def __init__(self, store_host: str | None, options: Options | None = None) -> None:
        listener = socket.socket(fileno=make_config("", [], 0, options).listen(store_host))
        host, port = listener.getsockname()[:2]
        token = _make_token(host, port, os.getpid(), secrets.token_hex(_RANDOM_DIGITS // 2))
        self.handle = Handle(host, port, os.getpid(), token)
        self._server = _core.StoreServer(host, port, listener=listener, token=self.handle.key)

    def close(self) -> None:
        self._server.close()


def form_group(
    own: Handle,
    handles: Sequence[Handle],
    meeting: str,
    name: str,
    timeout: float,
    options: Options | None = None,
    devices: Sequence[str] | None = None,
) -> _core.Communicator:
    """Returns once all of `handles` have called this for `meeting`, which is never used again."""
    rank = handles.index(own)
    config = make_config(name, range(len(handles)), timeout, options)
    if strangers := [at for at, handle in enumerate(handles) if handle.has_other_secret]:
        message = f'group "{name}": set-up found {_core.name_ranks(strangers)} with {OTHER_SECRET}'
        raise make_error("MismatchError", message, strangers)
    store = _Meeting(handles, rank, name, timeout)
    try:
        store.open(meeting)
        comm = _core.Communicator.join(FRONTEND, store, handles[0].host, rank, config, devices)
    except (Error, OSError) as error:
        raise store.explain(error) or error from None
    if rank == 0:
        store.tidy()
    return comm


class _Meeting:
    """The first member's store. While a rank polls it, it watches the next rank, so that one that
    has died is not awaited until the timeout."""

    def __init__(self, handles: Sequence[Handle], rank: int, name: str, timeout: float) -> None:
        self._handles, self._rank, self._timeout = handles, rank, timeout
        self._site = f'group "{name}": set-up'
        self._client: _core.StoreClient | None = None
        self._began = self._watched = _core.clock()

    def open(self, meeting: str) -> None:
        self._client = self._handles[0].connect(self._timeout).clone(f"meeting/{meeting}/")
        own = hashlib.sha256(" ".join(handle.text for handle in self._handles).encode()).digest()
        if self._client.compare_set(_MEMBERS, "", own) != own:
            message = f"{self._site}: the ranks disagree on its handles; pass all the same list"
            raise make_error("MismatchError", message, [self._rank])

    def __getattr__(self, name: str) -> Any:
        if name in ("add", "check"):
            self._watch()
        return getattr(self._client, name)

    def _watch(self) -> None:
        now = _core.clock()
        if now - self._watched < max(_WATCH_INTERVAL, (now - self._began) / 10):
            return
        assert self._client is not None
        following = (self._rank + 1) % len(self._handles)
        if self._handles[following].has_ended():
            self._client.compare_set(_LOST, "", str(following))
        self._watched = _core.clock()
        if self._client.check([_LOST]):
            raise RuntimeError("a member has ended")

    def explain(self, error: BaseException) -> Error | None:
        """The error in terms of the members, if it came from their stores."""
        cause = error.__cause__ if isinstance(error, Error) else error
        if isinstance(cause, TimeoutError):
            message = f"{self._site}: Timed out waiting for rank 0 ({self._handles[0]})"
            return make_error("PeerTimeoutError", f"{message}, which does not answer", [0])
        if isinstance(cause, OSError):
            return self._lost(0)
        with contextlib.suppress(OSError):
            if self._client is not None and self._client.check([_LOST], _ANSWER_TIME):
                return self._lost(int(self._client.get(_LOST, _ANSWER_TIME)))
        return None

    def _lost(self, rank: int) -> Error:
        message = (
            f"{self._site} lost rank {rank} ({self._handles[rank]}): its process has ended, or "
            "that address does not lead to it from here (see RINGLET_SOCKET_IFNAME)"
        )
        return make_error("PeerLostError", message, [rank])

    def tidy(self) -> None:
        for key in (_MEMBERS, _core.RENDEZVOUS_KEY):
            self.delete_key(key)

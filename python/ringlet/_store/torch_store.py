"""`ringlet.Store`."""

import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist
from torch._C._distributed_c10d import Store as TorchStore

from ringlet._core import StoreClient, StoreServer, StoreTls, seconds
from ringlet._options import Duration
from ringlet._store import hosting, lifetime

# torch's stubs type keys and values more narrowly than its stores do, and omit some methods.
_Base: Any = TorchStore

Text = str | bytes | bytearray

DEFAULT_TIMEOUT = timedelta(seconds=300)
# torch cannot hold a timeout that has no end.
_LONGEST_SECONDS = 100 * 365 * 86400

_EXCEPTIONS = {
    TimeoutError: dist.DistStoreError,
    ConnectionError: dist.DistNetworkError,
    RuntimeError: dist.DistStoreError,
    IndexError: dist.QueueEmptyError,
}


class Store(_Base):  # type: ignore[misc]
    """A key-value store over TCP that stands in for `torch.distributed.TCPStore`.

    It takes the same arguments, and either end may be torch's. Threads may share one store, and
    a forked child may go on using it. Every call ends by its timeout, and yields to Ctrl-C. The
    server is always given half a second to answer, so a timeout of zero still finds a key that is
    there. The first connection is retried until the timeout.

    Args:
        host_name: The server's host. A server listens on this address only.
        port: The server's port. For a server, 0 picks a free one: see `port`.
        world_size: The number of ranks that will connect, the server's included.
        is_master: Whether this process runs the server.
        timeout: For connecting, and for each call.
        wait_for_workers: Whether the server's constructor waits for `world_size` ranks.
        multi_tenant: Whether masters in this process that name the same port share a server.
        master_listen_fd: A bound socket for the server to take over.
        use_libuv: Ignored.
        tls_cert, tls_key, tls_ca: PEM files for TLS: this end's certificate chain, its key, and
            the CAs that may sign the other end's. If no `tls_` argument is given, the variables
            `TORCH_TCPSTORE_TLS_CERT`, `_KEY` and `_CA` apply.
        tls_psk, tls_psk_file: Refused, as are their variables: there are no pre-shared keys.
    """

    __module__ = "ringlet"

    # The base class holds it, because `PrefixStore.set_timeout` changes it without telling us.
    timeout: timedelta
    _server: StoreServer | None

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: Duration = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
        *,
        tls_cert: str | None = None,
        tls_key: str | None = None,
        tls_ca: str | None = None,
        tls_psk: str | None = None,
        tls_psk_file: str | None = None,
    ) -> None:
        tls = StoreTls(tls_cert, tls_key, tls_ca, tls_psk, tls_psk_file)
        if world_size == 0:
            raise ValueError("world_size cannot be 0; pass None if it is not known")
        server = None
        if is_master and not hosting.agent_serves(host_name, port):
            try:
                server = hosting.serve(
                    host_name, port, shared=multi_tenant, listen_fd=master_listen_fd, tls=tls
                )
            except OSError as error:
                raise dist.DistNetworkError(error.strerror) from None
        try:
            self._connect(host_name, port, timeout, server, tls=tls)
            # As for torch, a negative size means that it is not known.
            if wait_for_workers and world_size is not None and world_size > 0:
                if server:
                    self._client.await_ranks(world_size)
                else:
                    self._client.report_in()
        except BaseException:
            # The traceback refers to this frame, and must not keep the port bound for a retry.
            self._server = server = None
            raise

    @classmethod
    def _of(
        cls, host: str, port: int, timeout: Duration, server: StoreServer | None, **how: Any
    ) -> Self:
        """A client that keeps `server`, if there is one, running."""
        store = cls.__new__(cls)
        store._connect(host, port, timeout, server, **how)
        return store

    def _connect(
        self, host: str, port: int, timeout: Duration, server: StoreServer | None, **how: Any
    ) -> None:
        limit = timedelta(seconds=min(seconds(timeout), _LONGEST_SECONDS))
        port = server.port if server else port
        client = StoreClient(host, port, limit, exceptions=_EXCEPTIONS, **how)
        self._adopt(client, limit, server)

    def _adopt(self, client: StoreClient, timeout: timedelta, server: StoreServer | None) -> Self:
        _Base.__init__(self)
        self.set_timeout(timeout)
        self._client, self._server = client, server
        if server:
            lifetime.track_holders()
        return self

    def _under(self, prefix: str) -> Self:
        """A clone with `prefix` in front of its keys."""
        client = self._client.clone(prefix, self.timeout)
        return type(self).__new__(type(self))._adopt(client, self.timeout, self._server)

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not _is_finalizing() and hasattr(self, "_client"):
            lifetime.retire(self)

    def __repr__(self) -> str:
        role = ", is_master=True" if self._server else ""
        return f"ringlet.Store({self.host!r}, {self.port}{role})"

    @property
    def host(self) -> str:
        """The server's host, as it was given."""
        return self._client.host

    @property
    def port(self) -> int:
        """The server's port."""
        return self._client.port

    def clone(self) -> Self:
        """Return a store with its own connection and timeout. It keeps a master's server alive."""
        clone = self._under("")
        # C++ may be the caller, and drops the Python half before its holder can refer to it.
        self._newest_clone = clone if self._server else None
        return clone

    def set(self, key: Text, value: Text) -> None:
        """Store a value. If the server refuses it, the next call that has a result raises."""
        self._client.set(key, value, self.timeout)

    def multi_set(self, keys: Iterable[Text], values: Iterable[Text]) -> None:
        """Store a value for each key: on ringlet's server, all or none."""
        self._client.multi_set(keys, values, self.timeout)

    def append(self, key: Text, value: Text) -> None:
        """Lengthen a value, which need not exist."""
        self._client.append(key, value, self.timeout)

    def get(self, key: Text) -> bytes:
        """Wait for a key, and return its value."""
        return self._client.get(key, self.timeout)

    def multi_get(self, keys: Iterable[Text]) -> list[bytes]:
        """Wait for all the keys, and return their values."""
        return self._client.multi_get(keys, self.timeout)

    def wait(self, keys: Iterable[Text], timeout: Duration | None = None) -> None:
        """Wait until each key has been set."""
        self._client.wait(keys, self.timeout if timeout is None else timeout)

    def check(self, keys: Iterable[Text]) -> bool:
        """Return whether all the keys exist, without waiting."""
        return self._client.check(keys, self.timeout)

    def add(self, key: Text, value: int) -> int:
        """Add to a counter, which starts at 0, and return the sum.

        The whole value must be a 64-bit integer, and the sum too. torch's server does not check.
        """
        return self._client.add(key, value, self.timeout)

    def compare_set(self, key: Text, expected_value: Text, desired_value: Text) -> bytes:
        """Store `desired_value` if the value is `expected_value`; an absent one counts as empty.

        Returns the value now stored, or `expected_value` if there is none.
        """
        return self._client.compare_set(key, expected_value, desired_value, self.timeout)

    def delete_key(self, key: Text) -> bool:
        """Remove a key, and return whether it existed."""
        return self._client.delete_key(key, self.timeout)

    def num_keys(self) -> int:
        """Return the number of keys on the server. Queues do not count; the start-up's does."""
        return self._client.num_keys(self.timeout)

    def list_keys(self) -> list[str]:
        """Return the keys, in no order."""
        return self._client.list_keys(self.timeout)

    def queue_push(self, key: Text, value: Text) -> None:
        """Put a value at the back of a queue."""
        self._client.queue_push(key, value, self.timeout)

    def queue_pop(self, key: Text, block: bool = True) -> bytes:
        """Take a queue's oldest value. Without `block`, none is a `QueueEmptyError`.

        Blocking calls are served in order of arrival. One that ends by its timeout or by Ctrl-C
        takes nothing, unless the server is torch's and froze during the call.
        """
        return self._client.queue_pop(key, block, self.timeout)

    def queue_len(self, key: Text) -> int:
        """Return the number of values in a queue."""
        return self._client.queue_len(key, self.timeout)

    def barrier(self, key: Text, world_size: int, timeout: Duration | None = None) -> None:
        """Wait until `world_size` callers have come. Use a new key each time."""
        self._client.barrier(key, world_size, self.timeout if timeout is None else timeout)

    def has_extended_api(self) -> bool:
        """Return True: `append`, `multi_get` and `multi_set` are there."""
        return True

    # The names that torch's C++ looks for.

    def deleteKey(self, key: Text) -> bool:
        """The same as `delete_key`."""
        return self.delete_key(key)

    def getNumKeys(self) -> int:
        """The same as `num_keys`."""
        return self.num_keys()

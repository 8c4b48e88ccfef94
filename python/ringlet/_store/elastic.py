"""`torchrun --rdzv-backend ringlet`: torch's elastic rendezvous, over our store."""

from typing import Any

from torch.distributed.elastic.rendezvous.api import (
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    create_handler,
)
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from ringlet._core import StoreServer, seconds
from ringlet._options import logger
from ringlet._store import hosting
from ringlet._store.torch_store import Store

_DEFAULT_PORT = 29400
_DEFAULT_READ_SECONDS = 60


class _Backend(C10dRendezvousBackend):
    @property
    def name(self) -> str:
        return "ringlet"


class _Handler(DynamicRendezvousHandler):
    """Gives the workers of each round a new store, on our server."""

    def next_rendezvous(self) -> RendezvousInfo:
        # torch would keep the last round's store, where restarted workers find dead addresses.
        self._bootstrap_store_info = None
        return super().next_rendezvous()

    def _create_tcp_store_server(self, master_addr: str, master_port: int) -> Any:
        # Workers that use env:// connect with torch's client, which cannot prove a token.
        try:
            return StoreServer(master_addr, master_port, require_token=False)
        except OSError as error:
            logger.warning(
                "the workers' store listens on all interfaces, in case %s is forwarded here: %s",
                master_addr,
                error.strerror,
            )
            return StoreServer("0.0.0.0", master_port, require_token=False)


def create(params: RendezvousParameters) -> RendezvousHandler:
    """Make the handler of one torchrun agent."""
    store = _connect(params)
    handler = create_handler(store, _Backend(store, params.run_id), params)
    # torch reads the settings, which differ between its releases, but cannot be given a class.
    handler.__class__ = _Handler
    return handler


def _connect(params: RendezvousParameters) -> Store:
    host, port = parse_rendezvous_endpoint(params.endpoint, default_port=_DEFAULT_PORT)
    timeout = params.get("read_timeout", _DEFAULT_READ_SECONDS)
    if not seconds(timeout):
        raise ValueError(f"read_timeout must be a positive number of seconds, not {timeout}")
    is_host = params.get_as_bool("is_host")
    try:
        if is_host is None:
            server = hosting.serve_if_vacant(host, port)
        else:
            server = hosting.serve(host, port, shared=True) if is_host else None
        return Store._of(host, port, timeout, server)
    except (OSError, RuntimeError) as error:
        raise RendezvousConnectionError(str(error)) from error

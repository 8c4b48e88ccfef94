"""`ringlet.connect`."""

from datetime import timedelta

from ringlet import _core
from ringlet._arrays import launchers
from ringlet._arrays.communicator import Communicator
from ringlet._arrays.cuda import FRONTEND
from ringlet._errors import PeerTimeoutError
from ringlet._options import Duration, Options, make_config
from ringlet._store import hosting
from ringlet._threads import identity


def connect(
    *,
    rank: int | None = None,
    size: int | None = None,
    address: str | None = None,
    timeout: Duration = timedelta(minutes=30),
    options: Options | None = None,
) -> Communicator:
    """Meet the other ranks. All of them call this, and it returns when all have come.

    Args:
        rank: By default, what torchrun, mpirun or Slurm has set, or `run_threads`.
        size: The number of ranks. Its default comes from the same place.
        address: `"host:port"` of the store, by default `MASTER_ADDR` and `MASTER_PORT`. Unless a
            store is there already, rank 0 serves one until the ranks have met.
        timeout: How long this, and each later call, waits for a peer. A number is seconds,
            and text is read as a setting is.
        options: Settings in place of the `RINGLET_*` variables.
    """
    if (thread := identity.current()) and rank is None and size is None:
        everyone = range(thread.comm.size)
        config = make_config("world", everyone, timeout, options)
        return Communicator(thread.comm.split(FRONTEND, everyone, config), options)
    rank, size = launchers.find_rank(rank, size)
    config = make_config("world", range(size), timeout, options)
    if size == 1:
        return Communicator(_core.Communicator.for_threads(FRONTEND, config)[0], options)
    host, port = launchers.find_store(address, size)
    is_ours = not hosting.agent_serves(host, port)
    server = hosting.serve_if_vacant(host, port) if is_ours and rank == 0 else None
    try:
        comm = _join(host, port, rank, config, timeout)
    finally:
        # A traceback refers to this frame, and must not keep the port bound.
        del server
    if is_ours:
        # Nobody goes on before the server has gone, or a second rendezvous might begin on it.
        comm.split(FRONTEND, range(size), config).close()
    return Communicator(comm, options)


def _join(
    host: str, port: int, rank: int, config: _core.GroupConfig, timeout: Duration
) -> _core.Communicator:
    # One prefix serves any number of rendezvous in turn: each has an epoch of its own.
    prefix = f"ringlet.connect/{launchers.job_name()}/"
    try:
        store = _core.StoreClient(host, port, timeout).clone(prefix)
    except (TimeoutError, ConnectionError) as error:
        raise PeerTimeoutError(f"connect: rank 0 has opened no store: {error}", [0]) from None
    return _core.Communicator.join(FRONTEND, store, host, rank, config)

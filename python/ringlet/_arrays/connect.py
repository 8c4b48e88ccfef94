"""`ringlet.connect`."""

import time
from datetime import timedelta

from ringlet import _core, _launchers
from ringlet._arrays.communicator import Communicator
from ringlet._arrays.cuda import FRONTEND
from ringlet._errors import Error, PeerTimeoutError
from ringlet._options import Duration, Options, make_config
from ringlet._store import hosting
from ringlet._threads import identity

_SERVES = "serves"
"""The key under which rank 0 tells whether the store is its own job's."""
_RETRY_SECONDS = 0.05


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
    # With all three, ranks of any jobs can meet, unless they only repeat what MPI or Slurm said.
    is_launched = None in (rank, size, address) or _launchers.has_placed(rank, size)
    rank, size = _launchers.find_rank(rank, size)
    config = make_config("world", range(size), timeout, options)
    if size == 1:
        return Communicator(_core.Communicator.for_threads(FRONTEND, config)[0], options)
    host, port = _launchers.find_store(address, size)
    job = _launchers.job_name(size) if is_launched else None
    is_ours = not hosting.agent_serves(host, port)
    deadline = _core.clock() + _core.seconds(timeout)
    while True:
        server = hosting.serve_if_vacant(host, port) if is_ours and rank == 0 else None
        try:
            store = _open_store(host, port, max(deadline - _core.clock(), 0))
            comm = _join(store, job, rank, config, serves=server is not None or not is_ours)
        finally:
            # A traceback refers to this frame, and must not keep the port bound.
            del server
        if comm is not None:
            break
        if _core.clock() >= deadline:
            raise PeerTimeoutError(f"connect: the store at {host}:{port} has closed", [0])
        time.sleep(_RETRY_SECONDS)
    if is_ours:
        # Nobody goes on before the server has gone, or a second rendezvous might begin on it.
        comm.split(FRONTEND, range(size), config).close()
    return Communicator(comm, options)


def _open_store(host: str, port: int, timeout: float) -> _core.StoreClient:
    try:
        return _core.StoreClient(host, port, timeout)
    except (TimeoutError, ConnectionError) as error:
        raise PeerTimeoutError(f"connect: rank 0 has opened no store: {error}", [0]) from None


def _join(
    store: _core.StoreClient, job: str | None, rank: int, config: _core.GroupConfig, *, serves: bool
) -> _core.Communicator | None:
    """None if the store was another job's, at the same port, and that job has closed it."""
    try:
        # One prefix serves any number of rendezvous in turn: each has an epoch of its own.
        store = store.clone(f"ringlet.connect/{job or ''}/")
        if rank == 0:
            store.set(_SERVES, str(serves))
        else:
            serves = store.get(_SERVES) == b"True"
        return _core.Communicator.join(FRONTEND, store, store.host, rank, config)
    except TimeoutError as error:
        raise PeerTimeoutError(
            f"connect: the store, which may be another job's, has no word of rank 0: {error}", [0]
        ) from None
    except ConnectionError:
        return None
    except Error as error:
        if serves or not isinstance(error.__cause__, ConnectionError):
            raise
        return None

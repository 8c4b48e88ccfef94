"""`init_process_group("ringlet")` under mpiexec and srun, which set no variable of `env://`."""

import os
from urllib.parse import parse_qsl, urlsplit

from ringlet import _launchers

_ARGUMENTS = {"rank": "RANK", "world_size": "WORLD_SIZE"}


def url_in_place_of(url: str) -> str | None:
    """The `ringlet://` URL that the launcher implies, if torch would refuse the `env://` one."""
    given = dict(parse_qsl(urlsplit(url).query))
    needed = ["MASTER_ADDR", "MASTER_PORT", *(v for k, v in _ARGUMENTS.items() if k not in given)]
    if all(map(os.environ.get, needed)) or not _launchers.is_mpi_or_slurm():
        return None
    rank, size = (int(given[name]) if name in given else None for name in _ARGUMENTS)
    rank, size = _launchers.find_rank(rank, size, "init_process_group")
    host, port = _launchers.require_store(size)
    return f"ringlet://{f'[{host}]' if ':' in host else host}:{port}?rank={rank}&world_size={size}"

"""What torchrun, mpirun and Slurm tell a process of its job."""

import os
import re
import zlib
from dataclasses import dataclass
from urllib.parse import urlsplit

_DEFAULT_PORT = 29500
_JOB_PORTS = range(20000, 29000)


@dataclass(frozen=True)
class _Launcher:
    """The names of its variables."""

    rank: str
    size: str
    local_size: str = ""
    job: tuple[str, ...] = ()


# The innermost comes first: Slurm may start mpirun, and either may start torchrun.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        job=("PMIX_NAMESPACE",),
    ),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", job=("SLURM_JOB_ID", "SLURM_STEP_ID")),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", job=("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


def _launcher() -> _Launcher | None:
    return next((x for x in _LAUNCHERS if x.rank in os.environ and x.size in os.environ), None)


def _number(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise ValueError(f"{variable} is {os.environ[variable]!r}, not a number") from None


def find_rank(rank: int | None, size: int | None) -> tuple[int, int]:
    """The rank and the size: as given, or else the launcher's."""
    if rank is None or size is None:
        launcher = _launcher()
        if launcher is None:
            raise ValueError(
                "connect: no launcher has set this process's rank and size; start it with "
                "torchrun, srun or mpirun, or pass `rank` and `size`"
            )
        rank = _number(launcher.rank) if rank is None else rank
        size = _number(launcher.size) if size is None else size
    if not 0 <= rank < size:
        raise ValueError(f"connect: `rank` is {rank}, but must be from 0 to below `size`, {size}")
    return rank, size


def job_name() -> str:
    """Tells this job from others on the same host, where the launcher has a name for it."""
    launcher = _launcher()
    return ".".join(filter(None, map(os.environ.get, launcher.job))) if launcher else ""


def find_store(address: str | None, size: int) -> tuple[str, int]:
    """The store's host and port."""
    if address is not None:
        return _parse(address)
    host = os.environ.get("MASTER_ADDR") or _first_host(size)
    if os.environ.get("MASTER_PORT"):
        return host, _number("MASTER_PORT")
    if job := job_name():
        return host, _JOB_PORTS[zlib.crc32(job.encode()) % len(_JOB_PORTS)]
    return host, _DEFAULT_PORT


def _parse(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"connect: `address` is {address!r}, but must look like 'host:29500'")


def _first_host(size: int) -> str:
    launcher = _launcher()
    if launcher is not None:
        if os.environ.get(launcher.local_size) == str(size):
            return "127.0.0.1"
        nodes = os.environ.get("SLURM_STEP_NODELIST")
        if nodes and os.environ.get("SLURM_PROCID") == os.environ[launcher.rank]:
            if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
                return "127.0.0.1"
            # "gpu[03-08,11],big" begins with gpu03.
            return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
    raise ValueError(
        "connect: the ranks do not know where to meet; set MASTER_ADDR to rank 0's host, "
        "or pass `address='host:port'`"
    )

"""What torchrun, mpirun and Slurm tell a process of its job."""

import contextlib
import os
import re
import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from ringlet._options import warn_once

_DEFAULT_PORT = 29500
_NO_STORE = "the ranks do not know where to meet; set MASTER_ADDR to rank 0's host"
_JOB_PORTS = range(20000, 29000)
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
"""From here on a step's id marks a shell, such as salloc's, and not the tasks of an srun."""


def _variables(*names: str) -> Callable[[], str | None]:
    return lambda: ".".join(filter(None, map(os.environ.get, names))) or None


def _hydra_job() -> str | None:
    """MPICH sets no variable for it. But each host's ranks descend from a proxy, whose arguments
    give the port at which their one mpiexec listens."""
    if uuid := os.environ.get("I_MPI_HYDRA_UUID"):
        return uuid
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
            if found := re.search(r"hydra_pmi_proxy\0(?:.*\0)?--control-port\0([^\0]+)", command):
                return found[1]
            if command.partition("\0")[0].endswith("mpiexec.gforker"):
                return f"gforker-{pid}"
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


@dataclass(frozen=True)
class _Launcher:
    """The names of its variables, and how to find its name for the job."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    job: Callable[[], str | None]

    def __str__(self) -> str:
        return " ".join(f"{name}={os.environ[name]}" for name in (self.rank, self.size))

    def place(self) -> tuple[str, str]:
        return os.environ[self.rank], os.environ[self.size]


_TORCH = _Launcher(
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", _variables("TORCHELASTIC_RUN_ID")
)
_OPEN_MPI = _Launcher(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    _variables("PMIX_NAMESPACE"),
)
_HYDRA = _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", _hydra_job)
_SLURM = _Launcher(
    "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "", _variables("SLURM_JOB_ID", "SLURM_STEP_ID")
)


def _launchers() -> list[_Launcher]:
    """The innermost comes first: Slurm may start mpirun, and either may start torchrun."""
    # An sbatch script has a task's variables too, though it is alone.
    step = os.environ.get("SLURM_STEP_ID", "")
    is_task = step.isdecimal() and int(step) < _SLURM_SPECIAL_STEPS
    known = [_TORCH, _OPEN_MPI, _HYDRA] + [_SLURM] * is_task
    return [x for x in known if x.rank in os.environ and x.size in os.environ and any(x.place())]


def _number(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except ValueError:
        raise ValueError(f"{variable} is {os.environ[variable]!r}, not a number") from None


def find_rank(rank: int | None, size: int | None, caller: str = "connect") -> tuple[int, int]:
    """The rank and the size: as given, or else the launcher's."""
    if rank is None or size is None:
        launcher = next(iter(_launchers()), None)
        if launcher is None:
            batch = " (sbatch and salloc start no tasks)" * (_SLURM.rank in os.environ)
            raise ValueError(
                f"{caller}: no launcher has set this process's rank and size{batch}; start it with "
                "torchrun, srun or mpirun, or pass `rank` and `size`"
            )
        rank = _number(launcher.rank) if rank is None else rank
        size = _number(launcher.size) if size is None else size
        warn_of_leftovers(rank, size)
    if not 0 <= rank < size:
        raise ValueError(f"{caller}: `rank` is {rank}, but must be from 0 to below `size`, {size}")
    return rank, size


@dataclass(frozen=True)
class Launch:
    """All that a launcher has said of this process."""

    rank: int
    size: int
    local_rank: str | None
    job: str | None
    host: str
    port: int


def find_launch() -> Launch | None:
    if (launcher := next(iter(_launchers()), None)) is None:
        return None
    rank, size = _number(launcher.rank), _number(launcher.size)
    if not 0 <= rank < size:
        raise ValueError(f"{launcher} names no rank: the first must be from 0 to below the second")
    warn_of_leftovers(rank, size)
    store = require_store(size)
    return Launch(rank, size, os.environ.get(launcher.local_rank), job_name(size), *store)


def is_mpi_or_slurm() -> bool:
    """Whether mpiexec or srun has started this process."""
    return any(launcher is not _TORCH for launcher in _launchers())


def require_store(size: int) -> tuple[str, int]:
    """The store's host and port, by the launcher's variables."""
    if (store := _launchers_store(size)) is None:
        raise ValueError(_NO_STORE)
    return store


def warn_of_leftovers(rank: int, size: int) -> None:
    """Warn if this place is from a RANK and a WORLD_SIZE that the real launcher contradicts."""
    match _launchers():
        case [inner, outer, *_] if inner is _TORCH and not _TORCH.job():
            # A lone task, such as a shell from srun, may well start ranks of its own.
            is_contradicted = outer.place() != inner.place() and outer.place()[1] != "1"
            if is_contradicted and inner.place() == (str(rank), str(size)):
                warn_once(
                    f"this process goes by {inner}, but its launcher has set {outer}. If the "
                    "first two are left over from the shell, unset them"
                )


def has_placed(rank: int | None, size: int | None) -> bool:
    """Whether mpiexec or srun, with no torchrun inside it, gave this process that place."""
    return any(x is not _TORCH and x.place() == (str(rank), str(size)) for x in _launchers()[:1])


def job_name(size: int) -> str | None:
    """Tells a job from all others, if one launcher has started all its `size` ranks."""
    names = (x.job() for x in _launchers() if os.environ[x.size] == str(size))
    return next(filter(None, names), None)


def find_store(address: str | None, size: int) -> tuple[str, int]:
    """The store's host and port."""
    if address is not None:
        return _parse(address)
    if (store := _launchers_store(size)) is None:
        raise ValueError(f"connect: {_NO_STORE}, or pass `address='host:port'`")
    return store


def master_address() -> str:
    """Without blanks, quotes or the brackets of an IPv6 address. Empty if it is not set."""
    return os.environ.get("MASTER_ADDR", "").strip(f"{string.whitespace}\"'[]")


def _launchers_store(size: int) -> tuple[str, int] | None:
    if (host := master_address() or _first_host(size)) is None:
        return None
    if "/" in host or "]" in host or host.count(":") == 1:
        raise ValueError(f"MASTER_ADDR is {host!r}, but must be a host with no scheme and no port")
    if os.environ.get("MASTER_PORT"):
        # A rank that is alone may take any port.
        if (port := _number("MASTER_PORT")) not in range(size > 1, 1 << 16):
            raise ValueError(f"MASTER_PORT is {port}, but must be from 1 to 65535")
        return host, port
    if job := job_name(size):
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


def _first_host(size: int) -> str | None:
    if launcher := next(iter(_launchers()), None):
        if os.environ.get(launcher.local_size) == str(size):
            return "127.0.0.1"
        nodes = os.environ.get("SLURM_STEP_NODELIST")
        if nodes and os.environ.get("SLURM_PROCID") == os.environ[launcher.rank]:
            if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
                return "127.0.0.1"
            # "gpu[03-08,11],big" begins with gpu03.
            return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
    return None

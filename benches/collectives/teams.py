"""A team is the ranks of one library. It stays up between jobs, asleep, so that teams can take
turns job by job: a machine's speed drifts, and a ratio is steady only if its terms are close."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path

import forked_rank

from ringlet import _core
from ringlet._bench import timing
from ringlet._launch import forked_ranks

_VARIANTS = ("", "-shared", "-tcp", "-encrypted")
OURS = tuple(api + how for how in _VARIANTS for api in ("ringlet", "communicator"))
MPIS = ("openmpi", "mpich", "intelmpi")
ALL = (*OURS, "gloo", *MPIS, "openmpi-tcp", "null", "free", "bare")

TIMEOUT_SECONDS = 60

# Each keeps its defaults for shared memory and pinning, yields when crowded, and talks on loopback.
# Their listeners bind every interface all the same: Open MPI will not start otherwise.
_OPEN_MPI = (
    "--allow-run-as-root --host localhost:{ranks} --mca pml ob1 "
    "--mca mpi_yield_when_idle {crowded:d} --bind-to {binding}"
)
_MPIEXEC_OPTIONS = {
    "openmpi": f"{_OPEN_MPI} --mca btl self,sm",
    "openmpi-tcp": f"{_OPEN_MPI} --mca btl self,tcp --mca btl_tcp_if_include lo",
    "mpich": "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -genv UCX_NET_DEVICES lo "
    "-genv FI_PROVIDER tcp -genv FI_TCP_IFACE lo "
    "-genv MPIR_CVAR_CH4_PROGRESS_THROTTLE {crowded:d}",
    "intelmpi": "-bootstrap fork -hosts 127.0.0.1 -localhost 127.0.0.1 -genv I_MPI_FABRICS shm "
    "-genv I_MPI_THREAD_YIELD {crowded:d}",
}


class TeamError(Exception):
    """A team did not start, gave a wrong answer, or gave none."""


def is_crowded(ranks):
    return ranks > _core.usable_cores()


def program_of(team, tools):
    """The program under `tools` that a team needs, if any."""
    if team in _MPIEXEC_OPTIONS:
        return tools / team.removesuffix("-tcp") / "bin/mpiexec"
    return tools / "bare/release/bare" if team == "bare" else None


@contextlib.contextmanager
def started(team, ranks, tools):
    """Yields a function from a job to its seconds."""
    program = program_of(team, tools)
    if team == "bare":
        yield partial(_run_bare, program)
        return
    with contextlib.ExitStack() as stack:
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/jobs"
        listener = stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        if program:
            launcher = stack.enter_context(_mpi_ranks(team, ranks, program, address))
            is_alive = lambda: launcher.poll() is None  # noqa: E731
        else:
            with socket.create_server(("127.0.0.1", 0)) as for_store:
                main = partial(forked_rank.be_rank, team, address, for_store)
                processes = stack.enter_context(forked_ranks(ranks, main))
            is_alive = lambda: all(process.is_alive() for process in processes)  # noqa: E731
        connections = []
        for _ in range(ranks):
            peer = stack.enter_context(_accept(listener, is_alive))
            # Teams forked later hold copies, so closing alone would not tell the rank.
            stack.callback(peer.shutdown, socket.SHUT_RDWR)
            connections.append(stack.enter_context(Connection(os.dup(peer.fileno()))))
        yield partial(_ask, connections)


def _accept(listener, is_alive):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not wait([listener], 0.1):
        if not is_alive() or time.monotonic() > deadline:
            raise TeamError("its ranks did not start")
    return listener.accept()[0]


def mpi_python(team, ranks, mpiexec):
    """The command that starts an MPI's Python on each rank, and its environment."""
    crowded = is_crowded(ranks)
    # Two usable cores may be one core's threads.
    binding = "none" if crowded else "core:overload-allowed"
    options = _MPIEXEC_OPTIONS[team].format(ranks=ranks, crowded=crowded, binding=binding).split()
    path = f"{mpiexec.parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "OPENBLAS_NUM_THREADS": "1"}
    return [mpiexec, *options, "-n", str(ranks), mpiexec.with_name("python")], environment


@contextlib.contextmanager
def _mpi_ranks(team, ranks, mpiexec, address):
    command, environment = mpi_python(team, ranks, mpiexec)
    command += [Path(__file__).with_name("mpi_rank.py"), timing.__file__, address]
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as launcher:
        try:
            yield launcher
        finally:
            for stop in (launcher.terminate, launcher.kill):
                try:
                    launcher.wait(5)
                except subprocess.TimeoutExpired:
                    stop()


def _ask(connections, work, size, dtype):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    waiting, answers = list(connections), []
    try:
        for connection in connections:
            connection.send_bytes(json.dumps([work, size, dtype]).encode())
        while waiting:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise TeamError(f"no answer in {TIMEOUT_SECONDS} s")
            waiting.remove(ready[0])
            answers.append(json.loads(ready[0].recv_bytes()))
            if isinstance(answers[-1], str):
                raise TeamError(answers[-1])
    except (EOFError, ConnectionError):
        raise TeamError("a rank has died") from None
    return max(answers)


def _run_bare(program, work, size, dtype):
    try:
        output = subprocess.check_output([program, str(size)], timeout=TIMEOUT_SECONDS)
    except subprocess.SubprocessError as error:
        raise TeamError(error) from None
    return float(output)

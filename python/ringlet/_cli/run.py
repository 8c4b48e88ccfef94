"""`ringlet run`: keeps the seats of a job's ranks filled. It needs no torch."""

import argparse
import contextlib
import ctypes
import os
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from ringlet import _core, _launchers
from ringlet._elastic.job_store import JobStore, Leader, Outcome
from ringlet._store import hosting

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP)
_TICK = 0.02
_STORE_INTERVAL = 0.5
_FAILURE_GRACE = 5.0
"""How long the other ranks have to hear of a failure and exit, before they get SIGTERM."""
_STOP_GRACE = 30.0
"""How long ranks have after a signal to stop, before they get SIGKILL."""
_PR_SET_PDEATHSIG = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument(
        "-n",
        "--nproc",
        type=int,
        metavar="N",
        help="start N ranks on this host (default: the one that the launcher's variables describe)",
    )
    parser.add_argument(
        "--max-restarts",
        type=int,
        default=3,
        metavar="N",
        help="how often each rank is started again after a kill (default: %(default)s)",
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    # Otherwise argparse would take a `--` from the script's arguments, and refuse one like `--m`.
    parser.add_argument("words", metavar="SCRIPT", nargs=argparse.PARSER, help="and its arguments")
    parser.allow_abbrev = False


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if the job has finished."""
    script, *rest = arguments.words[arguments.words[0] == "--" :]
    command = [sys.executable, *["-m"] * arguments.module, script, *rest]
    try:
        if not arguments.module and not Path(script).exists():
            raise ValueError(f"there is no script {script!r}")
        if arguments.max_restarts < 0 or (arguments.nproc is not None and arguments.nproc < 1):
            raise ValueError("-n must be at least 1, and --max-restarts at least 0")
        store, rank = _prepare(arguments.nproc)
    except (OSError, RuntimeError, ValueError) as error:
        _say(str(error))
        return 2
    ranks = range(arguments.nproc) if arguments.nproc else [rank]
    seats = [_Seat(rank, command, arguments.max_restarts, bool(arguments.nproc)) for rank in ranks]
    status = _Supervisor(seats, store).run()
    if store.server and not arguments.nproc:
        # The other supervisors have yet to read how the job ended.
        time.sleep(3 * _STORE_INTERVAL)
    return status


def _prepare(size: int | None) -> tuple[JobStore, int]:
    """Serves the store if that falls to this process, and sets torchrun's variables."""
    if size is not None:
        # It stays up through the JobStore, which asks for the same port.
        server = hosting.serve("127.0.0.1", 0, shared=True)
        os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        os.environ.update(RANK="0", WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR=server.host, MASTER_PORT=str(server.port))
        os.environ.update(TORCHELASTIC_RUN_ID=secrets.token_hex(8))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _core.usable_cores() // size)))
    if (launch := _launchers.find_launch()) is None:
        raise ValueError(
            "no launcher has set this process's rank; pass -n, or use torchrun or srun"
        )
    store = JobStore(launch)
    # A store that is not up may yet come. One that refuses this process would refuse its ranks.
    with contextlib.suppress(OSError):
        store.outcome()
    os.environ.update(RANK=str(launch.rank), WORLD_SIZE=str(launch.size))
    os.environ.update(MASTER_ADDR=launch.host, MASTER_PORT=str(launch.port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", LOCAL_RANK=launch.local_rank or "0")
    return store, launch.rank


def _say(line: str) -> None:
    print(f"ringlet run: {line}", file=sys.stderr, flush=True)


class _Seat:
    """A rank's process. It leads a process group, so that what it starts ends with it."""

    def __init__(self, rank: int, command: Sequence[str], restarts: int, sets_rank: bool) -> None:
        self.rank, self.restarts, self._command = rank, restarts, command
        self._variables = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if sets_rank else {}
        self._process: subprocess.Popen[bytes] | None = None
        self.status = 0

    @property
    def is_filled(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

        def end_with_parent() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)

        environment = os.environ | self._variables
        self._process = subprocess.Popen(
            self._command, env=environment, start_new_session=True, preexec_fn=end_with_parent
        )

    def send(self, number: int) -> None:
        if self._process is not None:
            os.killpg(self._process.pid, number)

    def has_just_ended(self) -> bool:
        # Until it is reaped, no other process can have its id.
        how = os.WEXITED | os.WNOHANG | os.WNOWAIT
        if self._process is None or os.waitid(os.P_PID, self._process.pid, how) is None:
            return False
        self.empty()
        return True

    def empty(self) -> None:
        self.send(signal.SIGKILL)
        if self._process is not None:
            self.status, self._process = self._process.wait(), None


class _Supervisor:
    def __init__(self, seats: list[_Seat], store: JobStore) -> None:
        self._seats, self._store = seats, store
        self._signals: list[int] = []
        self._outcome: Outcome | None = None
        self._failure = 0
        self._due: dict[int, float] = {}
        """When all ranks get each signal."""

    def run(self) -> int:
        for number in (*_STOP_SIGNALS, *_OTHER_SIGNALS):
            # As under nohup.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        try:
            earlier_leader = self._leader()
            for seat in self._seats:
                seat.start()
            read_at = time.monotonic()
            while any(seat.is_filled for seat in self._seats):
                time.sleep(_TICK)
                if time.monotonic() - read_at >= _STORE_INTERVAL:
                    self._read_outcome()
                    read_at = time.monotonic()
                self._pass_signals_on()
                for seat in filter(_Seat.has_just_ended, self._seats):
                    self._see_to(seat)
        finally:
            for seat in self._seats:
                seat.empty()
        return self._status(is_elastic=self._leader() not in (None, earlier_leader))

    def _leader(self) -> Leader | None:
        with contextlib.suppress(OSError):
            return self._store.leader()
        return None

    def _read_outcome(self) -> None:
        with contextlib.suppress(OSError):
            self._outcome = self._outcome or self._store.outcome()
        if self._outcome is not None and self._outcome.error:
            self._stop(0, _FAILURE_GRACE)
        elif self._outcome is not None:
            for seat in self._seats:
                # It is stopped, hung or still starting, and the job has finished without it.
                if seat.rank not in self._outcome.seats:
                    seat.empty()

    def _stop(self, status: int, delay: float) -> None:
        self._failure = self._failure or status
        if not self._due:
            now = time.monotonic()
            self._due = {signal.SIGKILL: now + delay + _STOP_GRACE}
            if delay:
                self._due |= {signal.SIGTERM: now + delay, signal.SIGCONT: now + delay}

    def _pass_signals_on(self) -> None:
        numbers, self._signals[:] = self._signals[:], []
        for number in set(numbers).intersection(_STOP_SIGNALS):
            self._stop(128 + number, 0)
            numbers.append(signal.SIGCONT)
        for number, moment in self._due.items():
            if moment <= time.monotonic():
                numbers.append(number)
                self._due[number] = float("inf")
        for number in numbers:
            if number == signal.SIGTSTP:
                self._suspend()
            else:
                self._send(number)

    def _send(self, number: int) -> None:
        for seat in self._seats:
            seat.send(number)

    def _suspend(self) -> None:
        """Until SIGCONT. The ranks have no terminal, and would ignore a SIGTSTP."""
        self._send(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        self._send(signal.SIGCONT)

    def _see_to(self, seat: _Seat) -> None:
        if seat.status > 0:
            if not self._failure:
                _say(f"rank {seat.rank} has failed, with status {seat.status}")
            self._stop(seat.status, _FAILURE_GRACE)
        elif seat.status < 0 and not self._due:
            self._read_outcome()
            event = f"rank {seat.rank} was killed ({signal.strsignal(-seat.status)})"
            if self._outcome is not None:
                _say(f"{event} after the job had ended")
            elif self._has_group_lost_a_rank(seat):
                _say(f"{event}, and cannot start again without the ranks that have exited")
            elif seat.restarts == 0:
                _say(f"{event}, and has no restarts left (--max-restarts)")
            else:
                _say(f"{event}; starting it again")
                seat.restarts -= 1
                seat.start()

    def _has_group_lost_a_rank(self, killed: _Seat) -> bool:
        """Only an elastic job can meet again without all its ranks."""
        if all(seat.is_filled or seat.status for seat in self._seats if seat is not killed):
            return False
        with contextlib.suppress(OSError):
            return self._store.leader() is None and self._store.has_other_users()
        return False

    def _status(self, *, is_elastic: bool) -> int:
        self._read_outcome()
        outcome = self._outcome
        if self._failure or (outcome and outcome.error):
            return self._failure or 1
        needed = [seat for seat in self._seats if outcome is None or seat.rank in outcome.seats]
        if (killed := next((seat for seat in needed if seat.status), None)) is not None:
            return 128 - killed.status
        if is_elastic and outcome is None:
            _say("the script has exited, but its job has not finished")
            return 1
        return 0

"""`ringlet run`, with scripts that need no torch but for the last few."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest

from harness import eventually, is_gone, state_of
from ports import vacant_port

PRELUDE = """
import os, pathlib, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
with open(f"starts{rank}", "a") as file:
    print(os.getpid(), file=file)
starts = len(pathlib.Path(f"starts{rank}").read_text().split())
"""
RUN = [sys.executable, "-m", "ringlet", "run"]


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(code, *words, arguments=(), launcher=(), **variables):
            (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(code))
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            command = [*launcher, *RUN, *words, "script.py", *arguments]
            process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def finish(process):
    output = process.communicate(timeout=120)[0]
    return process.returncode, output


def pids(path):
    eventually(lambda: path.exists() and path.read_text().endswith("\n"))
    return [int(pid) for pid in path.read_text().split()]


def test_ranks_meet_through_its_store_and_get_their_arguments(start):
    code = """
        import numpy, ringlet
        with ringlet.connect() as group:
            group.all_reduce(total := numpy.array([int(os.environ["LOCAL_RANK"])]))
        os.write(1, f"{total} {sys.argv[1:]}\\n".encode())
    """
    arguments = ["--", "-n", "a b", "--help", "--m", "--"]
    status, output = finish(start(code, "-n", "3", arguments=arguments))
    assert (status, output) == (0, f"[3] {arguments}\n" * 3)


def test_two_dashes_may_come_before_the_script(start):
    assert finish(start("print(sys.argv)", "-n", "1", "--")) == (0, "['script.py']\n")


@pytest.mark.parametrize(("restarts", "expected"), [(2, 0), (1, 128 + signal.SIGKILL)])
def test_a_killed_rank_is_started_again_so_often(start, tmp_path, restarts, expected):
    code = "if rank == 1 and starts < 3: os.kill(os.getpid(), signal.SIGKILL)"
    status, output = finish(start(code, "-n", "2", "--max-restarts", str(restarts)))
    assert status == expected, output
    assert [len(pids(tmp_path / f"starts{rank}")) for rank in (0, 1)] == [1, restarts + 1]


def test_a_rank_is_not_started_again_once_its_plain_group_cannot_meet(start, tmp_path):
    code = """
        import ringlet
        with ringlet.connect() as group:
            other = group.all_gather_object(os.getpid())[1]
        while rank == 0 and os.path.exists(f"/proc/{other}"):
            time.sleep(0.01)
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    """
    status, output = finish(start(code, "-n", "2"))
    assert (status, len(pids(tmp_path / "starts0"))) == (128 + signal.SIGKILL, 1)
    assert "without the ranks that have exited" in output


def test_ctrl_z_stops_the_ranks_too(start, tmp_path):
    process = start("while not os.path.exists('go on'): time.sleep(0.01)", "-n", "2")
    everyone = [process.pid, *pids(tmp_path / "starts0"), *pids(tmp_path / "starts1")]
    process.send_signal(signal.SIGTSTP)
    eventually(lambda: set(map(state_of, everyone)) == {"T"})
    (tmp_path / "go on").touch()
    process.send_signal(signal.SIGCONT)
    assert finish(process) == (0, "")


def test_a_failure_is_not_restarted_and_ends_the_others(start, tmp_path):
    status, output = finish(start("sys.exit(3) if rank else time.sleep(600)", "-n", "2"))
    assert status == 3
    assert "rank 1 has failed" in output
    assert len(pids(tmp_path / "starts1")) == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signals_are_passed_on_and_nothing_is_left(start, tmp_path, number):
    code = """
        def note(number, _):
            pathlib.Path(f"got{rank}-{number}").touch()
            if number != signal.SIGUSR1:
                sys.exit(0)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, note)
        deaf = "trap '' TERM INT USR1; echo $$ > child$RANK; exec cat"
        child = subprocess.Popen(["sh", "-c", deaf], stdin=subprocess.PIPE)
        time.sleep(600)
    """
    process = start(code, "-n", "2")
    started = [
        pid for name in ("child", "starts") for r in "01" for pid in pids(tmp_path / (name + r))
    ]
    process.send_signal(signal.SIGUSR1)
    eventually(lambda: len(list(tmp_path.glob("got*"))) == 2)
    process.send_signal(number)
    status, _ = finish(process)
    eventually(lambda: all(map(is_gone, started)))
    if number != signal.SIGKILL:
        assert status == 128 + number
        assert len(list(tmp_path.glob(f"got*-{number:d}"))) == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "pass -n"), (["-n", "0"], "at least 1"), (["-n", "1", "no.py"], "no.py")],
)
def test_bad_arguments_are_named(start, words, cause):
    status, output = finish(start("", *words))
    assert status == 2
    assert cause in output


ELASTIC = """
    import torch, torch.distributed as dist, ringlet

    def train(run):
        for step in run.steps(10**9):
            time.sleep(0.01)
            dist.all_reduce(most := torch.tensor(starts), dist.ReduceOp.MAX)
            count.add_(1)
            if (rank, starts, step) == (0, 1, 5):
                os.kill(os.getpid(), signal.SIGKILL)
            if most == int(sys.argv[1]) and step > 10:
                return step + 1

    count = torch.tensor(0)
    assert ringlet.run_elastic(train, {"count": count}) == count
    os.write(1, f"finished with {dist.get_world_size()}\\n".encode())
"""


def test_a_script_that_exits_before_its_job_has_finished_is_a_failure(start):
    code = "import ringlet; ringlet.run_elastic(lambda run: (time.sleep(0.2), sys.exit(0)))"
    status, output = finish(start(code, "-n", "1"))
    assert (status, output) == (
        1,
        "ringlet run: the script has exited, but its job has not finished\n",
    )


def test_under_torchrun_a_replacement_joins(start):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--standalone", "--local-addr", "127.0.0.1", "--no-python"]
    status, output = finish(start(ELASTIC, arguments=["2"], launcher=torchrun))
    assert (status, output.count("finished with 2")) == (0, 2), output


def test_under_srun_a_replacement_that_comes_too_late_is_no_failure(start):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "7"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(vacant_port())}
    tasks = [start(ELASTIC, arguments=["1"], SLURM_PROCID=rank, **job) for rank in "01"]
    (first, restarted), (second, finished) = map(finish, tasks)
    assert (first, second) == (0, 0), restarted + finished
    assert "starting it again" in restarted
    assert "finished with 1" in finished

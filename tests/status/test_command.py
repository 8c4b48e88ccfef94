"""Who may ask, how the answer is shown, and the trace."""

import json
import os
import pwd
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringlet
from ringlet._inspect import text
from ringlet._inspect.jobs import find_jobs
from status.job import Job

STATUS = [sys.executable, "-m", "ringlet", "status"]


def idle(rank):
    pass


def test_it_needs_no_torch_and_finds_every_job():
    with Job([None] * 2, idle) as one, Job([None] * 3, idle) as other:
        code = (
            "import sys, ringlet._cli as c; c.main(['status']); assert 'torch' not in sys.modules"
        )
        output = subprocess.check_output([sys.executable, "-c", code], text=True)
        for job in (one, other):
            assert f"== the job of {len(job.hosts)} ranks with pid {job.pid(0)}\n" in output
        # This process is the launcher of both.
        ask = [*STATUS, "--json", "--pid", str(os.getpid())]
        refused = subprocess.run(ask, capture_output=True, text=True)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "choose with --pid" in refused.stderr


def test_json_tells_of_a_side_group_that_is_stuck(tmp_path):
    def work(rank):
        if rank < 2:
            side = ringlet.process_group(dist.FileStore(str(tmp_path / "store")), rank, 2)
            time.sleep(600) if rank else side.barrier().wait()

    with Job([None] * 3, work) as job:
        assert len(job.verdict([1], held_up=1)["ranks"]) == 2


def test_watch_asks_until_the_job_has_ended():
    with Job([None] * 2, idle) as job:
        command = [*STATUS, "--watch", "--json", "--pid", str(job.pid(0))]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
            first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
            job.close()
            assert watch.wait(30) == 0
    assert first["time"] < second["time"]


def test_watch_ends_quietly_when_its_reader_has():
    with Job([None], idle) as job:
        command = [*STATUS, "--watch", "--pid", str(job.pid(0))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
            watch.stdout.close()
            assert (watch.wait(30), watch.stderr.read()) == (128 + signal.SIGPIPE, b"")


def test_a_host_whose_ranks_are_all_stopped_says_so():
    with Job([None], idle) as job:
        os.kill(job.pid(0), signal.SIGSTOP)
        status, _, errors = job.command()
    assert status == 1
    assert f"(pid {job.pid(0)}) is stopped" in errors


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_sees_nothing():
    def be_another():
        with find_jobs(job.pid(0)) as [found]:
            name = next(iter(found.sockets)).getpeername()
        os.seteuid(pwd.getpwnam("nobody").pw_uid)
        # The job refuses, and does not count on the command to.
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(name)
            assert connection.recv(1) == b""

    with Job([None] * 2, idle) as job:
        status, output, errors = job.command(prepare=be_another)
    assert (status, output) == (1, "")
    assert "in no job of yours" in errors


def test_text_from_the_job_cannot_drive_the_terminal():
    def work(rank):
        if rank == 0:
            exec(
                compile("import time; time.sleep(600)", "\x1b]0;a\x07\x9b2J\n\u202e\xe9.py", "exec")
            )
        dist.barrier()

    with Job([None] * 2, work) as job:
        answer = job.verdict([0], held_up=1)
        shown = job.text()
        ask, narrow = [*STATUS, "--pid", str(job.pid(0))], {"PYTHONIOENCODING": "ascii"}
        assert b"2J" in subprocess.check_output(ask, env=os.environ | narrow)
    answer["ranks"][0]["host"] = answer["error"] = answer["ranks"][1]["call"]["group"] = "\x1b[2J\r"
    for output in (shown, text.render(answer)):
        assert "2J" in output
        assert all(line.isprintable() for line in output.split("\n"))


def test_a_thousand_ranks_fit_on_a_screen():
    def rank(number):
        call = {"name": "all_reduce", "seq": 8, "group": "0", "device": "cpu", "seconds": 41}
        at = f"train.py:{number % 50} in main"
        row = {"rank": number, "host": f"node{number // 8}", "pid": number, "at": at}
        return row | {
            "state": "running" if number == 777 else "waiting",
            "call": None if number == 777 else call,
        }

    answer = {"verdict": [["one"]], "error": None, "culprits": [777], "stragglers": []}
    lines = text.render(answer | {"ranks": [rank(n) for n in range(1000)]}).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 120
    assert any(line.split()[:4] == ["777", "node97", "777", "running"] for line in lines[2:])


def test_a_trace_sets_waiting_apart_from_moving_data(hosts, tmp_path):
    def work(rank):
        for _ in range(3):
            time.sleep(0.3 * (rank == 1))
            dist.all_reduce(torch.ones(100_000), async_op=True).wait()
        time.sleep(0.3 * (rank == 0))
        if rank in (0, 2):
            dist.send(torch.ones(1), 2) if rank == 0 else dist.recv(torch.ones(1), 0)

    with Job(hosts, work) as job:
        assert not any(map(job.result, range(4)))
        job.text("--trace", path := tmp_path / "trace.json", on=3)
        status, _, errors = job.command("--trace", tmp_path / "no" / "folder")
        assert (status, "folder" in errors) == (1, True)
    events = [it for it in json.loads(Path(path).read_text())["traceEvents"] if it["ph"] == "X"]
    assert {event["pid"] for event in events} == {0, 1, 2, 3}

    def slices(rank, name):
        return [it for it in events if (it["pid"], it["name"]) == (rank, name)]

    for rank in (0, 2, 3):
        calls = slices(rank, "all_reduce")
        assert [call["args"]["seq"] for call in calls] == [1, 2, 3, 4]
        # On one clock, no rank ends a collective before the last has begun it.
        for own, late in zip(calls, slices(1, "all_reduce"), strict=True):
            assert own["ts"] + own["dur"] > late["ts"] - 5_000
        waits = [it["args"]["for rank"] for it in slices(rank, "waiting") if it["dur"] > 150_000]
        assert waits[-3 - (rank == 2) :] == [1, 1, 1] + [0] * (rank == 2)
        assert len(slices(rank, "moving data")) >= 3

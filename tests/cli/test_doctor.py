import contextlib
import os
import re
import signal
import socket

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import run_processes
from ringlet._cli import doctor, main
from ringlet._doctor import job, reach


def facts_in(output):
    return dict(re.findall(r"^(\S.*?)  +(.*)$", output, re.MULTILINE))


def test_a_healthy_machine(command):
    settings = {"RINGLET_SLOT_SIZE": "64 KiB", "RINGLET_SOCKET_IFNAME": "lo"}
    settings["RINGLET_SECRET"] = 3 * "hunter2"
    status, output, _ = command(
        "doctor", RINGLET_STORE_TOKEN="hunter2", RINGLET_TRANSPROT="tcp", **settings
    )
    facts = facts_in(output)
    assert status == 0
    assert (facts["ringlet"], facts["torch"]) == (ringlet.__version__, torch.__version__)
    assert facts["backend"] == "torch finds it"
    assert facts["address"] == "127.0.0.1 (the interface that was asked for, lo)"
    assert facts["RINGLET_SLOT_SIZE"] == "65536"
    assert facts["self-test"] == "2 ranks passed over shared memory and passed over loopback TCP"
    assert {"vector instructions", "usable cores", "NCCL", "GPUs"} < facts.keys()
    assert re.search("warning: RINGLET_TRANSPROT .* did you mean RINGLET_TRANSPORT", output)
    assert "hunter2" not in output


def test_settings_are_taken_as_people_type_them(monkeypatch):
    typed = {
        "RINGLET_TRANSPORT": (" TCP ", "tcp"),
        "RINGLET_SOCKET_IFNAME": ("lo ", "lo"),
        "RINGLET_PORT_RANGE": (" 30000 - 30100", "30000-30100"),
        "RINGLET_HOST_TIMEOUT": ("0.5 Min\r", "30s"),
        "RINGLET_SLOT_SIZE": (" 1m ", "1048576"),
        "RINGLET_WARN_AFTER": (" ", "60s"),
        "RINGLET_REPLACE_GLOO": ("FALSE ", "FALSE "),
        "RINGLET_STORE_MAX_BYTES": ("4 MiB", "4 MiB"),
    }
    for name, (text, _) in typed.items():
        monkeypatch.setenv(name, text)
    (found,) = run_processes(1, lambda _: doctor.examine())
    assert found.problems == []
    assert {name: found.facts[name] for name in typed} == {k: v for k, (_, v) in typed.items()}


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("RINGLET_TRANSPORT", "udp", "auto or tcp"),
        ("RINGLET_REPLACE_GLOO", "maybe", "true, yes or on"),
        ("RINGLET_STORE_MAX_BYTES", "lots", "64K or 4 MiB"),
        ("RINGLET_SOCKET_IFNAME", "nonesuch", "lo (127.0.0.1)"),
    ],
)
def test_a_bad_setting_is_a_problem(command, name, value, remedy):
    status, output, _ = command("doctor", **{name: value})
    (problem,) = re.findall("^problem: .*", output, re.MULTILINE)
    assert status == 1
    assert name in problem
    assert remedy in problem


def test_a_wrong_answer_is_a_problem(command, monkeypatch):
    monkeypatch.setattr(dist, "broadcast", lambda *_: None)
    status, output, errors = command("doctor", RINGLET_SOCKET_IFNAME="lo")
    assert status == 1
    assert "problem: the self-test failed over shared memory" in output
    assert "broadcast of 8 bytes of float32 gave a wrong answer on rank 1" in errors


def test_ctrl_c_gives_no_traceback(command, monkeypatch):
    monkeypatch.setattr(doctor, "examine", lambda: signal.default_int_handler(signal.SIGINT, None))
    assert command("doctor") == (130, "", "")


def test_under_torchrun(torchrun):
    output = torchrun("doctor")
    assert facts_in(output)["self-test"] == "2 ranks passed"
    assert output.count("No problem was found.") == 1


@pytest.fixture
def cluster(capfd, monkeypatch, tmp_path):
    """Runs the doctor on four ranks and three hosts, after `prepare(rank)` on each."""

    def meet(url, timeout):
        yield dist.FileStore(f"{tmp_path}/store", -1), int(os.environ["RANK"]), 4

    def run(prepare):
        def be_rank(rank):
            host = "0012"[rank]
            os.environ.update(RANK=str(rank), WORLD_SIZE="4", MASTER_ADDR="127.0.0.1")
            os.environ.update(GROUP_RANK=host, _RINGLET_TEST_HOST=host, RINGLET_SOCKET_IFNAME="lo")
            socket.gethostname = lambda: f"host{host}"
            prepare(rank)
            return main(["doctor"])

        return run_processes(4, be_rank), capfd.readouterr().out

    monkeypatch.setattr(job, "rendezvous", meet)
    return run


def test_hosts_that_differ_are_shown(cluster):
    statuses, output = cluster(lambda rank: rank == 3 and os.environ.update(RINGLET_WARN_AFTER="5"))
    facts = facts_in(output)
    assert statuses == [0] * 4
    assert facts["host0 (ranks 0, 1)"] == facts["host1 (rank 2)"] == "as above"
    assert facts["host2 (rank 3)"] == "RINGLET_WARN_AFTER: 5s"
    assert facts["self-test"] == "4 ranks passed"


def test_each_pair_that_cannot_talk_is_named(cluster):
    @contextlib.contextmanager
    def refusing(ip):
        with socket.socket() as bound:
            bound.bind((ip, 0))
            yield reach.Listener(*bound.getsockname(), "token")

    statuses, output = cluster(lambda rank: rank == 2 and setattr(reach, "answering", refusing))
    pairs = re.findall(r"(host\d) \(.*\) cannot reach (host\d) .* at 127.0.0.1:\d+", output)
    assert statuses == [1] * 4
    assert pairs == [("host0", "host1"), ("host2", "host1")]


def test_one_ranks_bad_setting_stops_all_and_is_named(cluster):
    statuses, output = cluster(lambda rank: rank == 1 and os.environ.update(RINGLET_TRANSPORT="x"))
    assert statuses == [1] * 4
    assert 'problem: rank 1: settings: RINGLET_TRANSPORT is "x"' in output

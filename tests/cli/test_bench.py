import json

import numpy as np
import pytest

from harness import die
from ringlet._bench import timing
from ringlet._bench.torch_library import TorchLibrary

ALL = ",".join(timing.COLLECTIVES)


def test_json_has_every_collective_and_size(command):
    words = ("-n", "3", "--collectives", ALL, "--sizes", "96 KiB,8", "--dtype", "bfloat16")
    status, output, progress = command("bench", *words, "--json")
    assert status == 0
    assert "[11/11] barrier" in progress
    report = json.loads(output)
    assert (report["ranks"], report["dtype"]) == (3, "bfloat16")
    rows = {(row["collective"], row["bytes"]): row for row in report["results"]}
    assert {("all_reduce", 8), ("all_gather", 6), ("barrier", 0)} < rows.keys()
    for collective, factor in [("all_reduce", 4 / 3), ("all_to_all", 2 / 3), ("broadcast", 1)]:
        row = rows[collective, 96 << 10]
        assert row["algorithm_bandwidth"] == pytest.approx(row["bytes"] / row["seconds"])
        assert row["bus_bandwidth"] == pytest.approx(factor * row["algorithm_bandwidth"])


def test_table_beside_gloo_under_torchrun(torchrun, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    output = torchrun("bench", "--sizes", "4k", "--collectives", "AllReduce", "--compare", "gloo")
    heading, _, row = (line for line in output.splitlines() if line.startswith("|"))
    assert "float32, 2 ranks" in output
    assert "gloo time (us)" in heading
    assert row.split("|")[1].strip() == "4 KiB"


def test_plot(command, tmp_path):
    pytest.importorskip("matplotlib")
    status, _, _ = command("bench", "-n", "1", "--sizes", "8,1K", "--plot", f"{tmp_path}/a.svg")
    assert status == 0
    assert "all_reduce, float32, 1 rank" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("words", "variables", "complaint"),
    [
        ("--sizes 8,big", {}, "such as 4096, 64K or 4 MiB"),
        ("--collectives scan", {}, '"scan", but must be all_reduce'),
        ("--dtype half", {}, "must be float32, float64"),
        ("--sizes ,", {}, "such as 4096"),
        ("-n 0", {}, "1 or more"),
        ("--plot figure.doc", {}, "--plot"),
        ("--compare gloo", {"RINGLET_REPLACE_GLOO": "1"}, "compared with itself"),
        ("-n 2", {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, "leave out -n"),
        ("", {"RINGLET_TRANSPORT": "udp"}, "auto or tcp"),
    ],
)
def test_bad_input_is_refused_before_measuring(command, words, variables, complaint):
    status, output, errors = command("bench", *words.split(), **variables)
    assert (status, output) == (2, "")
    assert complaint in errors


@pytest.mark.parametrize("collective", timing.COLLECTIVES[:-1])
def test_one_wrong_element_on_one_rank_fails_the_run(command, monkeypatch, collective):
    bind = TorchLibrary.bind

    def bind_faulty(self, collective, output, *rest):
        call = bind(self, collective, output, *rest)
        return lambda: (call(), self.rank == 1 and np.put(output, -1, 50))

    monkeypatch.setattr(TorchLibrary, "bind", bind_faulty)
    status, output, errors = command("bench", "--collectives", collective, "--sizes", "40K")
    assert (status, output) == (1, "")
    assert "gave a wrong answer on rank 1" in errors


def test_a_rank_that_dies_ends_the_run(command, monkeypatch):
    def bind(self, *_):
        return self.barrier if self.rank == 0 else die()

    monkeypatch.setattr(TorchLibrary, "bind", bind)
    status, _, errors = command("bench")
    assert status == 1
    assert "rank 1" in errors


def test_a_disturbed_batch_does_not_fix_the_number_of_calls(monkeypatch):
    class Machine:
        """A call takes a microsecond, but for a stall in each of the first three batches."""

        now, stalls = 0.0, 3
        barrier, maximum = tuple, float

        def call(self):
            self.now += 1e-6 + (self.stalls >= 0)
            self.stalls -= 1

    machine = Machine()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: machine.now)
    assert timing.time_calls(machine, machine.call) == pytest.approx(1e-6)

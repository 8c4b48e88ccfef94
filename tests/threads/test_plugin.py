"""`@pytest.mark.ranks`, in a run of pytest of its own."""

import subprocess
import sys

import pytest

SUITE = """
import sys
import unittest

import pytest

seen = []


def test_nothing_heavy_is_loaded():
    assert not {"torch", "ringlet._core"} & sys.modules.keys()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("letter", "ab")
def test_sizes(rank, world_size, letter, tmp_path):
    import torch.distributed as dist

    assert (dist.get_rank(), dist.get_world_size()) == (rank, world_size)
    seen.append(f"{letter}{world_size}{rank}")


@pytest.mark.ranks(2)
class TestClass:
    def test_without_arguments(self):
        seen.append("class")


def test_all_ran():
    assert sorted(seen) == "a20 a21 a30 a31 a32 b20 b21 b30 b31 b32 class class".split()


@pytest.mark.ranks(3)
def test_fails(rank):
    assert rank != 1


@pytest.mark.ranks(2)
def test_skips():
    pytest.skip()


@pytest.mark.ranks(2, timeout=0.2)
def test_hangs(rank):
    import torch

    torch.distributed.recv(torch.ones(1), 1 - rank)


@pytest.fixture
def shard(rank):
    return rank


@pytest.mark.ranks(2)
def test_fixture_of_a_rank(shard): ...


def test_unmarked(rank): ...


@pytest.mark.ranks(2)
class Old(unittest.TestCase):
    def test_method(self): ...
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "test_suite.py").write_text(SUITE)
    (folder / "test_usage.py").write_text("import pytest\n@pytest.mark.ranks()\ndef test(): ...")
    flags = ["-v", "--strict-markers", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "expected",
    [
        "test_nothing_heavy_is_loaded PASSED",
        "test_all_ran PASSED",
        "test_fails[ranks=3] FAILED",
        "assert 1 != 1",
        "raised on rank 1 of 3",
        "test_skips[ranks=2] SKIPPED",
        "did not end within 0.2s",
        "fixture 'shard' is made once for all ranks",
        "fixture 'rank' not found",
        "cannot run a coroutine or a unittest method",
        "write `ranks(4)`",
        "2 failed, 7 passed, 1 skipped",
    ],
)
def test_the_report_has(report, expected):
    assert expected in report

"""Runs torch's own `distributed_test`, from the installed wheel, on ringlet.

    python tests/torch_suite/run.py [gloo] [TEST ...]

The tests believe that they test Gloo, and RINGLET_REPLACE_GLOO gives them ringlet. One that fails
or skips is run again on the real Gloo, and counts against ringlet if it passes there. So there is
no list to keep in step with torch. With `gloo`, every test runs on Gloo alone.
"""

import collections
import importlib
import os
import sys
import tempfile
import time
import unittest
import warnings
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import ringlet
from ringlet import _autoload

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import run_processes

RANKS = 3
FEWEST_PASSES = 110
"""Fewer means that this runner has lost its grip on the suite."""
ASSERTS_THE_NAME = "test_ddp_logging_data_cpu"

os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1")
os.environ.update(GLOO_SOCKET_IFNAME="lo", RINGLET_SOCKET_IFNAME="lo")
common = importlib.import_module("torch.testing._internal.common_distributed")
# The subgroup tests ask for eight ranks, and use three.
common.skip_if_small_worldsize = lambda test: test
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
# These look for profiler events that are named after Gloo.
suite.PROFILING_SUPPORTED_BACKENDS.clear()
suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()
# Once here, and not in each of some hundreds of ranks.
for module in ("ringlet._torch.registration", "torch._dynamo", "torch.distributed.tensor"):
    importlib.import_module(module)

SKIP_CODES = {skip.exit_code for skip in common.TEST_SKIPS.values()}


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    pass


def run_rank(name, backend, rank, folder):
    """Whether the test ran to its end."""
    with open(f"{folder}/log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    warnings.simplefilter("ignore")
    if backend == "ringlet":
        os.environ["RINGLET_REPLACE_GLOO"] = "1"
        _autoload.on_torch_import()
    case = Case(name)
    case.rank, case.file_name = rank, f"{folder}/store"
    seconds = suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout)
    dist.init_process_group("gloo", case.init_method, timedelta(seconds=seconds), RANKS, rank)
    if backend == "ringlet":
        assert ringlet.status().rank == rank
    case._barrier()
    try:
        getattr(case, name)()
    except unittest.SkipTest:
        return False
    except SystemExit as stop:
        if stop.code not in SKIP_CODES:
            raise
        return False
    case._barrier()
    dist.destroy_process_group()
    return True


def run_test(name, backend):
    """The outcome, and what there is to say about it."""
    test = getattr(Case, name)
    if getattr(test, "__unittest_skip__", False) or hasattr(test, "_skipped_reason"):
        return "not for the CPU", ""
    common.initialize_temp_directories()
    try:
        with tempfile.TemporaryDirectory() as folder:
            try:
                ran = run_processes(RANKS, lambda rank: run_rank(name, backend, rank, folder))
            except AssertionError as error:
                return "failed", f"{error}\n{Path(folder, 'log').read_text()}"
        return "passed" if all(ran) else "skipped", ""
    finally:
        common.cleanup_temp_dir()


def judge(name):
    if name == ASSERTS_THE_NAME:
        return "asserts Gloo's name", ""
    outcome, details = run_test(name, "ringlet")
    if outcome in ("failed", "skipped"):
        if run_test(name, "gloo")[0] == "passed":
            return "BEHIND GLOO", f"{outcome}\n{details}"
        return f"{outcome}, and does not pass on Gloo", ""
    return outcome, details


def main(arguments):
    chosen = [name for name in arguments if name != "gloo"]
    tally, began = collections.Counter(), time.monotonic()
    for name in chosen or unittest.defaultTestLoader.getTestCaseNames(Case):
        start = time.monotonic()
        outcome, details = run_test(name, "gloo") if "gloo" in arguments else judge(name)
        tally[outcome] += 1
        if outcome != "not for the CPU":
            print(f"{time.monotonic() - start:5.1f} s  {name}: {outcome} {details}", flush=True)
    print(*(f"{count:4} {outcome}" for outcome, count in tally.most_common()), sep="\n")
    print(f"in {time.monotonic() - began:.0f} s")
    return tally["BEHIND GLOO"] > 0 or tally["passed"] < (len(chosen) or FEWEST_PASSES)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

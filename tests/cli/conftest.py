import os
import subprocess
import sys

import pytest

from harness import run_processes
from ringlet._cli import main


@pytest.fixture
def command(capfd):
    """Runs `ringlet WORDS` in a fork, and returns its status, output and errors."""

    def run(*words, **variables):
        def child(_):
            os.environ.update(variables)
            try:
                return main(words)
            except SystemExit as stop:
                return stop.code

        (status,) = run_processes(1, child)
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def torchrun():
    """Runs `ringlet WORDS` on two ranks under torchrun, and returns its output."""

    def run(*words):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        local = ["--standalone", "--local-addr", "127.0.0.1"]
        return subprocess.check_output([*launcher, *local, "-m", "ringlet", *words], text=True)

    return run

"""Runs a function of a Communicator on ranks that are placed as `harness.PLACEMENTS` has it."""

import os

import pytest

import ringlet
import ringlet._torch.pickling  # now, as pytest's rewriting is not safe on several threads
from harness import PLACEMENTS, run_processes
from ports import vacant_address
from ringlet import _core

everywhere = pytest.mark.parametrize("placement", PLACEMENTS)
by_either_transport = pytest.mark.parametrize("placement", ["shm", "tcp"])


def on_ranks(size, placement="shm", **how):
    """A decorator that runs the function at once."""

    def run(function):
        address = vacant_address()

        def connected(**where):
            with ringlet.connect(**where, timeout=60) as comm:
                function(comm)

        def main(rank):
            os.environ.update(RINGLET_SOCKET_IFNAME="lo", **PLACEMENTS[placement](rank))
            if placement == "threads":
                ringlet.run_threads(size, lambda _: connected())
            else:
                connected(rank=rank, size=size, address=address)

        run_processes(1 if placement == "threads" else size, main, **how)

    return run


def claimed_for_a_gpu(array):
    """Enough for a call that is refused before its memory is touched."""
    layout = {"dtype": array.dtype.name, "itemsize": array.itemsize, "shape": array.shape}
    return _core.View(array, address=array.ctypes.data, strides=(), gpu=0, **layout)


def set_timeout(comm, seconds):
    """After set-up, which may be slow on a loaded machine."""
    comm._comm.set_timeout(seconds)

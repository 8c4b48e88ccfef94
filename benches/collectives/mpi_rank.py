"""An MPI rank: `mpi_rank.py TIMING.py SOCKET`, in an environment with mpi4py and NumPy."""

import importlib.util
import sys
from functools import partial

import mpi4py
import numpy as np
from worker import serve

# Thread support would put a lock in every call.
mpi4py.rc.thread_level = "single"
from mpi4py import MPI  # noqa: E402


class MpiLibrary:
    empty = staticmethod(np.empty)

    def __init__(self, timing):
        self._timing = timing
        self._world = MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self.barrier = self._world.Barrier

    def bind(self, collective, output, input, dtype):
        world = self._world
        if collective == "round_trip":
            return self._timing.round_trip(self.rank, world.Send, world.Recv, output, input)
        start, in_place = world.Iallreduce, MPI.IN_PLACE
        return {
            "async_all_reduce": lambda: start(in_place, output).Wait(),
            "all_reduce": partial(world.Allreduce, MPI.IN_PLACE, output),
            "reduce_scatter": partial(world.Reduce_scatter_block, input, output),
            "all_gather": partial(world.Allgather, input, output),
            "broadcast": partial(world.Bcast, output, 0),
            "all_to_all": partial(world.Alltoall, input, output),
            "barrier": world.Barrier,
        }[collective]

    def maximum(self, value):
        array = np.array([value], np.float64)
        self._world.Allreduce(MPI.IN_PLACE, array, MPI.MAX)
        return array.item()


def load(path):
    spec = importlib.util.spec_from_file_location("timing", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    timing_path, address = sys.argv[1:]
    timing = load(timing_path)
    serve(address, partial(timing.measure, MpiLibrary(timing)))

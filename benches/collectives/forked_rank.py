"""The ranks that are forked from the benchmark itself: ringlet's and Gloo's."""

import os
from functools import partial

import numpy as np
import torch.distributed as dist
import workloads
from worker import serve

import ringlet
from ringlet._bench import timing
from ringlet._bench.torch_library import TorchLibrary


class ArrayLibrary:
    """A `timing.Library` over a `ringlet.Communicator`."""

    def __init__(self, communicator, empty):
        self._communicator, self.empty = communicator, empty
        self.rank, self.size = communicator.rank, communicator.size
        self.barrier = communicator.barrier

    def bind(self, collective, output, input, dtype):
        if collective == "round_trip":
            send, recv = self._communicator.send, self._communicator.recv
            return timing.round_trip(self.rank, send, recv, output, input)
        if collective == "async_all_reduce":
            start = self._communicator.all_reduce
            return lambda: start(output, async_op=True).wait()
        arguments = {"all_reduce": (output,), "broadcast": (output, 0), "barrier": ()}
        method = getattr(self._communicator, collective)
        return partial(method, *arguments.get(collective, (output, input)))

    def maximum(self, value):
        array = np.array([value], np.float64)
        self._communicator.all_reduce(array, "max")
        return array.item()


class NullGroup(dist.ProcessGroup):
    """Does nothing, so a call to it costs what torch itself adds to any backend's."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)

    def allreduce(self, tensors, opts):
        return None

    def getBackendName(self):
        return "null"


def _time_null(library, work, size, dtype):
    buffer = np.zeros(size, np.uint8)
    return timing.time_calls(library, library.bind(work, buffer, buffer, dtype))


def _time_free(library, work, size, dtype):
    return getattr(workloads, work)(library, communicates=False)


def _run(library, work, size, dtype):
    if work in timing.COLLECTIVES + timing.OTHER_CALLS:
        return timing.measure(library, work, size, dtype)
    return getattr(workloads, work)(library)


def be_rank(team, address, listener, rendezvous):
    """The ranks meet through a TCPStore, as under torchrun: a FileStore polls, and would slow
    Gloo's `new_group`."""
    rank, size = rendezvous["rank"], rendezvous["world_size"]
    host, port = listener.getsockname()
    own = {"master_listen_fd": listener.detach()} if rank == 0 else {}
    store = dist.TCPStore(host, port, None, rank == 0, **own)
    backend, _, variant = team.partition("-")
    os.environ["RINGLET_TRANSPORT"] = "tcp" if variant in ("tcp", "encrypted") else "auto"
    if variant == "encrypted":
        os.environ["RINGLET_SECRET"] = "for a benchmark on loopback"
    os.environ["DDP_DISABLE_COMM_MEM"] = "0" if variant == "shared" else "1"
    empty = ringlet.empty if variant == "shared" else np.empty
    if backend == "communicator":
        with ringlet.connect(rank=rank, size=size, address=f"{host}:{port}") as communicator:
            serve(address, partial(_run, ArrayLibrary(communicator, empty)))
        return 0
    if backend == "null":
        dist.Backend.register_backend("null", NullGroup, devices=["cpu"])
    backend = "ringlet" if team == "free" else backend
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    run = {"null": _time_null, "free": _time_free}.get(team, _run)
    serve(address, partial(run, TorchLibrary(empty=empty)))
    return 0

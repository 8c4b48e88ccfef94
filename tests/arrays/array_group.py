"""A ProcessGroup that only forwards to a Communicator, so that torch's tests can be run on it."""

import contextlib
import functools
import os

import torch.distributed as dist

import ringlet
from harness import World, run_processes
from ports import vacant_address
from ringlet._torch import compat
from ringlet._torch.frontend import make_error


def plain(tensor):
    """The same memory as a NumPy array, or through DLPack where NumPy has no such type."""
    if isinstance(tensor, list):
        return [plain(each) for each in tensor]
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return tensor


def op_of(opts):
    return opts.reduceOp.op.name.lower()


@contextlib.contextmanager
def errors_as_torchs():
    try:
        yield
    except ringlet.Error as error:
        raise make_error(type(error).__name__, str(error), error.ranks) from None


class Work(dist.Work):
    def __init__(self, work):
        super().__init__()
        self.work = work

    def wait(self, timeout=None):
        with errors_as_torchs():
            self.work and self.work.wait(timeout or None)
        return True

    def is_completed(self):
        return self.work is None or self.work.is_completed()

    def is_success(self):
        return self.is_completed() and self.wait()

    def _source_rank(self):
        return self.work.source_rank()


class ArrayGroup(dist.ProcessGroup):
    def __init__(self, comm):
        super().__init__(comm.rank, comm.size)
        self.comm = comm

    def call(self, method, opts, *args):
        with errors_as_torchs():
            return Work(getattr(self.comm, method)(*args, async_op=opts is None or opts.asyncOp))

    def allreduce(self, tensors, opts):
        return self.call("all_reduce", opts, *plain(tensors), op_of(opts))

    def reduce(self, tensors, opts):
        return self.call("reduce", opts, *plain(tensors), opts.rootRank, op_of(opts))

    def broadcast(self, tensors, opts):
        return self.call("broadcast", opts, *plain(tensors), opts.rootRank)

    def allgather(self, outputs, inputs, opts):
        return self.call("all_gather", opts, *plain(outputs + inputs))

    def all_gather_single(self, output, input, opts):
        return self.allgather([output], [input], opts)

    def gather(self, outputs, inputs, opts):
        return self.call("gather", opts, *plain(outputs) or [None], *plain(inputs), opts.rootRank)

    def scatter(self, outputs, inputs, opts):
        return self.call("scatter", opts, *plain(outputs), *plain(inputs) or [None], opts.rootRank)

    def reduce_scatter(self, outputs, inputs, opts):
        return self.call("reduce_scatter", opts, *plain(outputs + inputs), op_of(opts))

    def reduce_scatter_single(self, output, input, opts):
        return self.reduce_scatter([output], [input], opts)

    def alltoall(self, outputs, inputs, opts):
        return self.call("all_to_all", opts, plain(outputs), plain(inputs))

    def all_to_all_single(self, output, input, output_rows, input_rows, opts):
        sides = ((plain(output), output_rows), (plain(input), input_rows))
        return self.call("all_to_all", opts, *(side if side[1] else side[0] for side in sides))

    def send(self, tensors, peer, tag):
        return self.call("send", None, *plain(tensors), peer, tag)

    def recv(self, tensors, peer, tag):
        return self.call("recv", None, *plain(tensors), peer, tag)

    def recv_anysource(self, tensors, tag):
        return self.recv(tensors, None, tag)

    def barrier(self, opts):
        return self.call("barrier", opts)

    def set_timeout(self, timeout):
        self.comm._comm.set_timeout(timeout.total_seconds())

    def _get_backend(self, device):
        return None

    def _set_group_name(self, name):
        self.label = name

    def _set_group_desc(self, description):
        pass

    group_name = property(lambda self: self.label)


for _old, _new in compat.OLDER_SPELLINGS.items():
    if _new in vars(ArrayGroup):
        setattr(ArrayGroup, _old, vars(ArrayGroup)[_new])


def new_group(torchs_new_group, ranks):
    comm = dist.group.WORLD.comm
    return torchs_new_group(ranks, pg_options=comm.split(0 if comm.rank in ranks else None))


class ArrayWorld(World):
    """Processes that meet through `ringlet.connect`."""

    has_premul_sum = False

    def run(self, size, function, *, timeout=60, env=None, options=None, **how):
        address = vacant_address()

        def main(rank):
            os.environ.update(self.environment(rank) | (env or {}))
            dist.Backend.register_backend(
                "arrays", lambda _, comm: ArrayGroup(comm), extended_api=True, devices=["cpu"]
            )
            dist.new_group = functools.partial(new_group, dist.new_group)
            where = {"rank": rank, "size": size, "address": address}
            with ringlet.connect(**where, timeout=timeout, options=options) as comm:
                dist.init_process_group(
                    "arrays", store=dist.HashStore(), rank=rank, world_size=size, pg_options=comm
                )
                return function(rank)

        return run_processes(size, main, **how)

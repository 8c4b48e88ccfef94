"""A call keeps its memory until it ends, whatever becomes of the tensor, and no longer."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import eventually

pytestmark = pytest.mark.host_memory("it watches the very storage that the call uses")

# Too long for a send to end before its receive is posted.
COUNT = 100_000


def assign(tensor):
    tensor.data = torch.zeros(1)


def shrink_and_assign(tensor):
    tensor.resize_(0)
    tensor.data = torch.zeros(1)


CHANGES = [assign, torch.Tensor.set_, lambda t: t.set_(torch.zeros(1)), shrink_and_assign]

# What starts a call on a rank's tensors, and what rank 1 then finds in its own.
CALLS = {
    "all_reduce": (lambda _, a, b: dist.all_reduce(a, async_op=True), (3, 2)),
    "broadcast": (lambda _, a, b: dist.broadcast(a, 0, async_op=True), (1, 2)),
    "list": (lambda _, a, b: dist.reduce_scatter(a, [a, b], async_op=True), (3, 2)),
    "send": (lambda rank, a, b: dist.irecv(a, 0) if rank else dist.isend(a, 1), (1, 2)),
    "recv": (lambda rank, a, b: dist.isend(a, 0) if rank else dist.irecv(a, 1), (2, 2)),
}


def while_pending(rank, start, meanwhile):
    """Rank 1 starts its call only after rank 0 has started its own and done `meanwhile`."""
    if rank == 1:
        dist.recv(torch.empty(1), 0, tag=1)
    work = start()
    if rank == 0:
        meanwhile()
        dist.send(torch.empty(1), 1, tag=1)
    work.wait()


def test_a_tensor_may_be_given_other_memory_while_a_call_uses_it(world):
    def check(rank, name, change):
        start, expected = CALLS[name]
        tensors = [torch.full((COUNT,), rank + 1.0) for _ in range(2)]
        used = tensors if name == "list" else tensors[:1]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in used]
        decoys = []

        def meanwhile():
            for tensor in used:
                change(tensor)
            assert all(storage() is not None for storage in storages), name
            decoys.extend(torch.full((COUNT,), -1.0) for _ in used)

        while_pending(rank, lambda: start(rank, *tensors), meanwhile)
        if rank == 1:
            assert tuple(tensor.unique().item() for tensor in tensors) == expected, name
            return
        assert all(decoy.unique().item() == -1 for decoy in decoys), name
        assert not any(tensor.any() for tensor in used), name
        return storages

    def main(rank):
        held = [check(rank, name, change) for name in CALLS for change in CHANGES]
        dist.barrier()
        if rank == 0:
            eventually(lambda: all(storage() is None for each in held for storage in each))

    world.run(2, main)


def test_the_result_goes_to_the_memory_that_the_tensor_had(world):
    def main(rank):
        tensor = torch.full((COUNT,), rank + 1.0)
        before = tensor.detach()
        while_pending(rank, lambda: dist.all_reduce(tensor, async_op=True), tensor.set_)
        return before.unique().tolist()

    assert world.run(2, main) == [[3], [3]]


def test_a_factor_may_be_given_other_memory_too(world):
    def main(rank):
        tensor, factor = torch.ones(4), torch.tensor([rank + 2.0])
        op = dist._make_nccl_premul_sum(factor)
        while_pending(rank, lambda: dist.all_reduce(tensor, op, async_op=True), factor.set_)
        return tensor.unique().tolist()

    assert world.run(2, main) == [[5], [5]]


def test_an_array_cannot_be_resized_while_a_call_uses_it():
    tried = threading.Event()

    def main(rank):
        comm = ringlet.connect()
        numbers, raw = np.full(10, rank + 1), bytearray([rank + 1])
        numbers.resize(5)
        if rank == 1:
            assert tried.wait(60)
        works = [comm.all_reduce(numbers, async_op=True), comm.all_reduce(raw, async_op=True)]
        if rank == 0:
            with pytest.raises(ValueError, match="cannot resize"):
                numbers.resize(COUNT)
            with pytest.raises(BufferError):
                raw.extend(bytes(COUNT))
            tried.set()
        for work in works:
            work.wait()
        return {*numbers, *raw}

    assert ringlet.run_threads(2, main) == [{3}, {3}]


def test_dropped_tensors_live_until_the_call_ends_and_no_longer(world):
    def main(rank):
        tensor = torch.full((4_000_000,), rank + 1.0)
        memory = weakref.ref(tensor.untyped_storage())
        time.sleep(0.2 * rank)
        dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            del tensor
            gc.collect()
            torch.full((4_000_000,), torch.nan)
        dist.barrier()
        dist.barrier()
        assert memory() is None if rank == 0 else tensor.unique().tolist() == [3]

    world.run(2, main)

"""`ringlet.empty`: what it returns, what it holds, and that peers use its memory where it lies."""

import copy
import gc
import os
import pickle
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import reference
import ringlet
import training
from harness import FORK, World, run_processes
from machines.memory import heap_bytes, is_shared, resident
from reference import all_gather_single, reduce_scatter_single

MIB = 1 << 20


def in_a_process(test):
    run_processes(1, lambda _: test())


@pytest.mark.parametrize("shape", [5, (), (0, 3), [2, 3], torch.Size([4, 1]), np.int64(7)], ids=str)
def test_it_is_like_the_empty_of_the_dtypes_library(shape):
    def test():
        for dtype in reference.DTYPES:
            tensor, usual = ringlet.empty(shape, dtype), torch.empty(shape, dtype=dtype)
            assert (type(tensor), tensor.dtype, tensor._base) == (torch.Tensor, dtype, None)
            assert (tensor.shape, tensor.stride()) == (usual.shape, usual.stride())
        for dtype in (np.float32, "int8", bool, np.dtype("c16"), [("a", "i4"), ("b", "f8")]):
            array, usual = ringlet.empty(shape, dtype=dtype), np.empty(shape, dtype)
            assert (type(array), array.dtype, array.shape) == (np.ndarray, usual.dtype, usual.shape)
            assert array.flags.writeable
            assert array.flags.c_contiguous

    in_a_process(test)


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "words"),
    [
        (-1, "f4", ValueError, "`shape` is -1, but no extent may be negative"),
        ((2, 1.5), torch.int8, TypeError, "`shape` is (2, 1.5), but must be integers"),
        ("12", "f4", TypeError, "must be integers"),
        (3, "bfloat17", TypeError, "must be torch's or NumPy's"),
        (3, object, TypeError, "pointers mean nothing"),
        (1 << 50, torch.uint8, MemoryError, "the machine has less memory"),
        ((1 << 40, 1 << 40), "f8", MemoryError, "the machine has less memory"),
    ],
)
def test_bad_arguments_are_refused(shape, dtype, error, words):
    with pytest.raises(error, match=re.escape(words)):
        ringlet.empty(shape, dtype)


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_FSIZE"])
def test_a_limit_is_named_and_smaller_tensors_still_work(limit):
    def test():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(
            getattr(resource, limit), (used * (limit == "RLIMIT_AS") + 200 * MIB, -1)
        )
        with pytest.raises(MemoryError, match="ulimit"):
            ringlet.empty(500 * MIB, torch.uint8)
        assert ringlet.empty(MIB, torch.int32).fill_(1).sum() == MIB

    in_a_process(test)


def test_arrays_need_no_torch():
    code = "import ringlet, sys; ringlet.empty(3, 'f4')[:] = 1; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_it_trains_saves_and_copies_as_any_tensor():
    def test():
        with torch.device("meta"):
            weight = torch.nn.Parameter(ringlet.empty((3, 2), torch.float32).fill_(2))
        weight.square().sum().backward()
        assert weight.grad.tolist() == [[4, 4]] * 3
        for other in pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight):
            assert torch.equal(other, weight)
            assert not is_shared(other)
        assert is_shared(weight)

    in_a_process(test)


def test_memory_goes_back_and_descriptors_do_not_grow_though_peers_have_mapped_it():
    def main(rank):
        descriptors = []
        for count, size in (1, MIB), (3000, 20_000), (3, 100 * MIB):
            tensors = [ringlet.empty(size, torch.uint8).fill_(1) for _ in range(count)]
            views = [tensor[1:] for tensor in tensors]
            del tensors
            for view in views[::100] + views[-1:]:
                dist.all_reduce(view)
            assert heap_bytes() >= count * size
            assert views[-1].min() >= 2
            del views, view
            gc.collect()
            assert heap_bytes() <= 9 * MIB
            descriptors.append(len(os.listdir("/proc/self/fd")))
        # Two nodes may dial each other at once.
        assert descriptors[-1] <= descriptors[0] + 1

    World().run(2, main)


def test_a_forked_child_reads_even_what_its_parent_has_freed_and_writes_only_its_own():
    def test():
        kept, dropped = (ringlet.empty(20 * MIB, np.uint8) for _ in range(2))
        kept[:], dropped[:] = 1, 2
        freed = FORK.Event()
        if (child := os.fork()) == 0:
            own = ringlet.empty(20 * MIB, np.uint8)
            own[:] = 3
            is_right = freed.wait(60) and (kept == 1).all() and (dropped == 2).all()
            kept[:] = 5
            del kept
            os._exit(int(not is_right))
        del dropped
        ringlet.empty(20 * MIB, np.uint8)[:] = 4
        freed.set()
        assert os.waitpid(child, 0)[1] == 0
        assert (kept == 1).all()
        ringlet.empty(1, np.uint8)
        assert heap_bytes() <= 21 * MIB

    in_a_process(test)


def test_ranks_that_are_forked_after_it_was_made_each_have_their_own():
    def test():
        tensor = ringlet.empty(MIB, torch.int32)

        def main(rank):
            tensor.fill_(rank + 1)
            dist.barrier()
            dist.all_reduce(tensor)
            assert (tensor == 3).all()

        World().run(2, main)

    in_a_process(test)


@pytest.mark.parametrize("placement", ["shm", "threads"])
def test_calls_on_them_or_on_views_of_them_pass_nothing_through_slots(placement):
    def main(rank):
        # Not aligned alike, and in a heap that has to grow.
        whole = ringlet.empty(30 * MIB, torch.float32)[1 + 5 * rank :][: 3 * MIB].view(3, MIB)
        other = torch.zeros(3, MIB)
        dist.all_reduce(whole.fill_(rank + 1))
        dist.reduce(whole, 1)
        assert (whole == [6, 18, 6][rank]).all()
        dist.broadcast(whole, 1)
        reduce_scatter_single(whole[rank], whole.view(-1))
        all_gather_single(whole, whole[rank])
        dist.all_to_all_single(other, whole)
        assert (other == 54).all()
        dist.gather(whole[0].fill_(rank), list(other) if rank == 2 else None, 2)
        dist.scatter(other[0], list(whole) if rank == 0 else None, 0)
        send = dist.isend(whole, (rank + 1) % 3)
        dist.recv(other, (rank - 1) % 3)
        send.wait()
        assert (other[0] == (rank - 1) % 3).all()
        assert (other[1:] == 54).all()
        assert resident("memfd:ringlet ") < 200 << 10

    World(placement).run(3, main, env={"RINGLET_KERNEL_COPY": "off"})


def test_the_bits_are_those_of_private_tensors_and_nothing_beside_a_view_is_touched():
    def main(rank):
        for dtype in torch.float32, torch.bfloat16:
            values = torch.randn(300_001, generator=torch.Generator().manual_seed(rank)).to(dtype)
            private = values.clone()
            dist.all_reduce(private, dist.ReduceOp.AVG)
            for sharing in [0, 1, 2], [1]:
                empty = ringlet.empty if rank in sharing else torch.empty
                memory = empty(302_000, dtype=dtype).fill_(7)
                view = memory[333 * rank :][: len(values)].copy_(values)
                dist.all_reduce(view, dist.ReduceOp.AVG)
                assert reference.same_bits(view, private)
                view.fill_(7)
                assert (memory == 7).all()

    World().run(3, main)


@pytest.mark.parametrize("switch", ["0", "1"])
def test_ddp_takes_its_buckets_from_there_if_told_to(switch):
    def main(rank):
        model = training.make_model()
        replica = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        training.train(replica, rank, 2)
        training.assert_same_weights(model, training.train(training.make_model()))
        is_told = switch == "0" and torch.__version__ >= "2.16"
        assert {is_shared(parameter.grad) for parameter in model.parameters()} == {is_told}

    World().run(2, main, env={"DDP_DISABLE_COMM_MEM": switch, "RINGLET_SLOT_SIZE": "256"})


def test_fsdp2_takes_its_buffers_from_there_if_told_to():
    def main(rank):
        model = fully_shard(training.make_model(), mesh=dist.init_device_mesh("cpu", (2,)))
        model.set_allocate_memory_from_process_group_for_comm(True)
        training.train(model, rank, 2)
        training.assert_same_weights(model, training.train(training.make_model()))
        assert heap_bytes() > 0

    World().run(2, main, env={"RINGLET_SLOT_SIZE": "256"})

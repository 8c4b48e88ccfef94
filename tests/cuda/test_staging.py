"""CUDA tensors that go through the host: in a group that asked for Gloo, or on a shared GPU."""

import time
import weakref

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import eventually, logged_warnings, run_processes
from reference import premul_sum
from rigs.steps import data, die_once_all_have_come, stay_until_rank_0_is_done, total, warm_up
from versions import needs_replacement, needs_torch

REPLACE_GLOO = {"RINGLET_REPLACE_GLOO": "1"}


def test_ranks_that_share_a_gpu_need_no_nccl_and_are_told_once(on_stand_in):
    @on_stand_in(3, shared=True)
    def _(rig):
        tensor = rig.put(data(rig.rank, 3, 4).t())
        with logged_warnings() as warnings:
            if rig.rank < 2:
                (dist.send, dist.recv)[rig.rank](tensor, 1 - rig.rank)
            dist.all_reduce(tensor)
        assert rig.get(tensor).equal((2 * data(0, 3, 4) + data(2, 3, 4)).t())
        assert ["share a GPU" in line for line in warnings] == [True] * (rig.rank == 0)
        assert rig.fake.count("ncclGetUniqueId") == rig.fake.count("communicators") == 0


def test_ranks_that_are_threads_may_share_a_gpu(make_fake_rig):
    def main(_):
        rig = make_fake_rig(0, 3)

        def on_rank(rank):
            dist.all_reduce(tensor := rig.put(data(rank, 4)))
            return rig.get(tensor).equal(total(rig, 4))

        return ringlet.run_threads(3, on_rank), rig.fake.take_violations()

    assert run_processes(1, main) == [([True] * 3, [])]


def test_a_subgroup_with_a_gpu_each_uses_nccl(on_stand_in):
    @on_stand_in(3)
    def _(rig):
        rig.fake.inject("board", min(rig.rank, 1))
        apart, tensor = dist.new_group([0, 1]), rig.put(torch.ones(2))
        dist.all_reduce(tensor)
        if rig.rank < 2:
            dist.all_reduce(tensor, group=apart)
        assert rig.get(tensor).tolist() == [6 if rig.rank < 2 else 3] * 2
        assert rig.fake.count("ncclAllReduce") == (rig.rank < 2)


@needs_replacement
def test_a_gloo_group_leaves_the_gpu_alone_until_it_is_given_a_cuda_tensor(on_stand_in):
    @on_stand_in(3, bound=True, env=REPLACE_GLOO)
    def _(rig):
        asked = ["communicators", "ncclCommSplit", "ncclAllReduce", "cuEventRecord", "streams"]
        before = [*map(rig.fake.count, asked)]
        group = dist.new_group([0, 1], backend="gloo")
        if rig.rank < 2:
            dist.barrier(group)
            dist.barrier(group, device_ids=[0])
            assert [*map(rig.fake.count, asked)] == before
            dist.all_reduce(tensor := rig.put(torch.ones(2)), group=group)
            assert rig.get(tensor).tolist() == [2, 2]
            assert [*map(rig.fake.count, asked[:3])] == before[:3]


@needs_replacement
def test_as_with_gloo_ranks_may_differ_in_device_and_each_may_use_several(on_stand_in):
    @on_stand_in(2, backend="gloo", env=REPLACE_GLOO)
    def _(rig):
        for gpu in range(2):
            rig.device, values = torch.device("cuda", gpu), data(rig.rank, 5, dtype=torch.int16)
            tensor = rig.put(values) if rig.rank else values
            dist.all_reduce(tensor, dist.ReduceOp.BXOR)
            expected = data(0, 5, dtype=torch.int16) ^ data(1, 5, dtype=torch.int16)
            assert (rig.get(tensor) if rig.rank else tensor).equal(expected)


@needs_torch("2.16", "a ProcessGroupGloo that is constructed stays Gloo")
def test_a_gloo_backend_that_is_constructed_stages_too(on_stand_in):
    @on_stand_in(2, backend="gloo", env=REPLACE_GLOO)
    def _(rig):
        backend = dist.ProcessGroupGloo(dist.PrefixStore("own", rig.store), rig.rank, 2)
        backend.allreduce([tensor := rig.put(data(rig.rank, 4))]).wait()
        assert rig.get(tensor).equal(total(rig, 4))
        assert rig.fake.count("communicators") == 0


def test_an_async_call_waits_for_its_stream_and_the_host_goes_on(on_gpus):
    @on_gpus(2, shared=True)
    def _(rig):
        warm_up(rig)
        source, tensor = rig.put(data(rig.rank, 4)), rig.put(torch.zeros(4))
        factor, two = rig.put(torch.zeros(1)), rig.put(torch.tensor([2.0]))
        with rig.on(rig.new_stream()):
            with rig.held():
                rig.copy(tensor, source)
                rig.copy(factor, two)
                work = dist.all_reduce(tensor, premul_sum(factor), async_op=True)
                time.sleep(0.05)
                assert not work.is_completed()
            eventually(work.is_completed)
        assert rig.get(tensor).equal(2 * total(rig, 4))


def test_later_inputs_are_copied_while_an_earlier_call_runs(on_stand_in):
    @on_stand_in(2, shared=True)
    def _(rig):
        warm_up(rig)
        tensors = [rig.put(data(rig.rank, 4)) for _ in range(3)]
        if rig.rank == 1:
            rig.store.wait(["copied"])
        copies = rig.fake.count("cuMemcpyAsync")
        works = [dist.all_reduce(tensor, async_op=True) for tensor in [*tensors, tensors[0]]]
        if rig.rank == 0:
            # But not that of the last, which is the first one's output.
            assert rig.fake.count("cuMemcpyAsync") == copies + 3
            rig.store.set("copied", "")
        works[-1].wait()
        assert torch.stack([*map(rig.get, tensors)]).equal(
            total(rig, 4) * torch.tensor([[2], [1], [1]])
        )


def test_memory_is_let_go_and_pinned_memory_is_used_again(on_stand_in):
    @on_stand_in(2, shared=True)
    def _(rig):
        for _ in range(10):
            tensor = rig.put(torch.ones(4))
            alive = weakref.ref(tensor.untyped_storage())
            dist.all_reduce(tensor, async_op=True)
            del tensor
            eventually(lambda alive=alive: ringlet.status() and alive() is None)
        assert rig.fake.count("cuMemHostRegister_v2") <= 2
        dist.all_reduce(tensor := rig.put(torch.ones(4)))
        alive = weakref.ref(tensor.untyped_storage())
        del tensor
        assert alive() is None


def test_a_fault_is_raised_by_the_call_and_leaves_its_tensor_as_it_was(on_gpus):
    @on_gpus(2, shared=True, killed=[1])
    def _(rig):
        warm_up(rig)
        die_once_all_have_come(rig)
        with pytest.raises(ringlet.PeerLostError):
            dist.all_reduce(tensor := rig.put(data(0, 4)))
        assert rig.get(tensor).equal(data(0, 4))


def test_a_stream_that_is_stuck_times_out(on_gpus):
    @on_gpus(2, shared=True)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(torch.ones(4))
        if rig.rank == 0:
            rig.set_timeout(0.2)
            with rig.held(), pytest.raises(ringlet.Error, match="CUDA stream has not come"):
                dist.all_reduce(tensor)
        stay_until_rank_0_is_done(rig)


def test_a_capture_is_refused(on_stand_in):
    @on_stand_in(2, shared=True)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(torch.ones(4))
        with rig.capture(), pytest.raises(ValueError, match="CUDA graph cannot hold"):
            dist.all_reduce(tensor)
        dist.all_reduce(tensor)
        assert rig.get(tensor).tolist() == [2] * 4

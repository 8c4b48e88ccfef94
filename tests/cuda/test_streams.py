"""Order: what waits for what. A stream is held up, so that a missing wait gives a wrong value."""

import gc
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from reference import all_gather_single
from rigs.steps import data, total, warm_up


@pytest.mark.parametrize("async_op", [False, True])
def test_a_call_is_ordered_on_the_current_stream_and_the_host_goes_on(on_gpus, async_op):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        for stream in [rig.default_stream, rig.new_stream()]:
            with rig.on(stream):
                source = rig.put(data(rig.rank, 4))
                tensor, seen = rig.put(torch.zeros(4)), rig.put(torch.zeros(4))
                with rig.held():
                    rig.copy(tensor, source)
                    work = dist.all_reduce(tensor, async_op=async_op)
                    if async_op:
                        assert work.result()[0] is tensor
                        assert work.wait()
                        assert not work.is_completed()
                    rig.copy(seen, tensor)
                assert rig.get(seen).equal(total(rig, 4))
                assert not async_op or (work.is_completed() and work.is_success())


def test_an_async_call_leaves_the_stream_free_until_wait(on_gpus):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        tensor, seen, other = rig.put(data(rig.rank, 4)), rig.put(torch.zeros(4)), rig.new_stream()
        if rig.rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            assert rig.get(seen).tolist() == [0.0] * 4
            with rig.on(other):
                work.wait()
                rig.copy(seen, tensor)
            with pytest.raises(RuntimeError, match="Timed out"):
                work.wait(timedelta(milliseconds=20))
            dist.barrier()
            with rig.on(other):
                assert rig.get(seen).equal(total(rig, 4))
            assert work.wait(timedelta(seconds=30))
            assert work.exception() is None
        else:
            dist.barrier()
            dist.all_reduce(tensor)


@pytest.mark.parametrize("size", [1, 2])
def test_calls_run_in_the_order_issued(on_gpus, size):
    @on_gpus(size)
    def _(rig):
        warm_up(rig)
        double = dist._make_nccl_premul_sum(2.0)
        tensor = rig.put(torch.ones(2, 2).t())
        dist.all_reduce(tensor, double)
        rig.synchronize()
        with rig.on(rig.new_stream()), rig.held():
            for _ in range(3):
                dist.all_reduce(tensor, double, async_op=True)
            with rig.on(rig.default_stream):
                dist.all_reduce(tensor, double)
        assert rig.get(tensor).flatten().tolist() == [(2.0 * size) ** 5] * 4


def test_tensors_live_until_the_gpu_is_done_and_no_longer(on_gpus):
    @on_gpus(2)
    def _(rig):
        out = rig.put(torch.zeros(8))
        all_gather_single(out, rig.put(torch.zeros(4)))
        if rig.rank == 1:
            dist.barrier()
        part = rig.put(data(rig.rank, 4))
        alive = weakref.ref(part.untyped_storage())
        all_gather_single(out, part, async_op=True)
        del part
        gc.collect()
        junk = [rig.put(torch.full((4,), -1.0)) for _ in range(8)]
        if rig.rank == 0:
            assert alive() is not None
            dist.barrier()
        dist.barrier(device_ids=[rig.device.index])
        assert rig.get(out).equal(torch.cat([data(0, 4), data(1, 4)]))
        dist.all_reduce(junk[0])
        assert alive() is None

        # After wait() the allocator may have the memory back, although the GPU is far behind.
        part = rig.put(data(rig.rank + 2, 4))
        alive = weakref.ref(part.untyped_storage())
        with rig.held():
            work = all_gather_single(out, part, async_op=True)
            del part
            work.wait()
            assert alive() is None
        assert rig.get(out).equal(torch.cat([data(2, 4), data(3, 4)]))


def test_a_future_gives_the_outputs_in_stream_order(on_gpus):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        tensor, seen = rig.put(data(rig.rank, 4)), rig.put(torch.zeros(4))
        with rig.held():
            future = dist.all_reduce(tensor, async_op=True).get_future()
            assert future.done()
            # torch orders the waiter after a callback only for the tensors that it returns.
            future.then(lambda done: rig.copy(seen, done.value()[0]) or seen).wait()
        assert rig.get(seen).equal(total(rig, 4))


def test_the_future_of_a_blocking_call_waits_for_the_default_stream(on_gpus):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        tensor, seen = rig.put(data(rig.rank, 4)), rig.put(torch.zeros(4))
        options, other = dist.AllreduceCoalescedOptions(), rig.new_stream()
        options.asyncOp = False
        with rig.held():
            future = dist.group.WORLD.allreduce_coalesced([tensor], options).get_future()
            with rig.on(other):
                future.wait()
                rig.copy(seen, tensor)
        with rig.on(other):
            assert rig.get(seen).equal(total(rig, 4))


def test_destroy_gives_a_call_whose_future_was_taken_its_whole_timeout(on_gpus):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        tensor = rig.put(data(rig.rank, 4))
        # Longer than destroy waits for a call that nothing waits for.
        time.sleep(6 * rig.rank)
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        dist.destroy_process_group()
        assert rig.get(tensor).equal(total(rig, 4))


@pytest.mark.parametrize("shared", [False, True], ids=["nccl", "staged"])
@pytest.mark.parametrize("how", ["wait", "synchronize", "block_current_stream", "future"])
def test_each_way_to_wait_orders_the_stream(on_gpus, how, shared):
    @on_gpus(2, shared=shared)
    def _(rig):
        warm_up(rig)
        tensor, seen = rig.put(data(rig.rank, 1 << 10)), rig.put(torch.zeros(1 << 10))
        time.sleep(0.1 * rig.rank)
        work = dist.all_reduce(tensor, async_op=True)
        with rig.on(rig.new_stream()):
            work.get_future().wait() if how == "future" else getattr(work, how)()
            rig.copy(seen, tensor)
            assert rig.get(seen).equal(total(rig, 1 << 10))


def test_a_barrier_on_the_gpu_waits_for_every_ranks_stream(on_gpus):
    @on_gpus(2)
    def _(rig):
        on_gpu = {"device_ids": [rig.device.index]}
        dist.barrier(**on_gpu)
        if rig.rank == 0:
            work = dist.barrier(**on_gpu, async_op=True)
            dist.barrier()
            time.sleep(0.05)
            assert not work.is_completed()
            dist.barrier()
        else:
            with rig.held():
                work = dist.barrier(**on_gpu, async_op=True)
                dist.barrier()
                dist.barrier()
        work.wait()
        assert work.is_completed()


def test_a_rank_may_leave_while_anothers_gpu_is_behind(on_gpus):
    @on_gpus(2)
    def _(rig):
        tensor = rig.put(data(rig.rank, 4))
        dist.broadcast(tensor, 0)
        rig.copy(tensor, rig.put(data(rig.rank + 2, 4)))
        rig.synchronize()
        if rig.rank == 0:
            dist.broadcast(tensor, 0)
            dist.destroy_process_group()
            return
        with rig.held():
            work = dist.broadcast(tensor, 0, async_op=True)
            time.sleep(0.3)
        work.wait(timedelta(seconds=rig.timeout_seconds))
        assert rig.get(tensor).equal(data(2, 4))


def test_graph_capture(on_gpus):
    @on_gpus(2)
    def _(rig):
        source, tensor = rig.put(torch.zeros(4)), rig.put(torch.zeros(4))
        outs = [rig.put(torch.zeros(4)) for _ in range(2)]

        def step():
            rig.copy(tensor, source)
            dist.all_reduce(tensor)
            dist.all_reduce(tensor.view(2, 2).t(), async_op=True).wait()
            dist.all_gather(outs, tensor, async_op=True).wait()

        step()
        rig.synchronize()
        # The watchdog goes on asking after this one, which must not break the capture.
        earlier = dist.all_reduce(rig.put(torch.zeros(4)), async_op=True)
        with rig.capture() as graph:
            step()
            earlier.is_completed()
            time.sleep(0.05)
        earlier.wait()
        for seed in [10, 20]:
            rig.copy(source, rig.put(data(seed + rig.rank, 4)))
            graph.replay()
            right = 2 * (data(seed, 4) + data(seed + 1, 4))
            assert all(rig.get(out).equal(right) for out in outs)
        dist.all_reduce(tensor)
        assert rig.get(tensor).equal(2 * right)

"""torch's profiler, flight recorder and debug modes see ringlet's calls, and change no result."""

import collections
import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel as DDP

import ringlet
from reference import all_gather_single, reduce_scatter_single
from training import assert_same_weights, make_model, train
from versions import needs_dispatcher, needs_torch

needs_hooks = needs_torch("2.14", "a group has no hooks for torch's observers")


def one_of_each(rank):
    def mine(*shape):
        return torch.full(shape or (1,), rank + 1.0)

    def check(tensor, expected):
        assert tensor.tolist() == expected

    dist.all_reduce(tensor := mine())
    check(tensor, [3])
    dist.broadcast(tensor := mine(), 1)
    check(tensor, [2])
    dist.reduce(tensor := mine(), 1)
    check(tensor, [3 if rank else 1])
    dist.all_gather(list((tensor := mine(2)).split(1)), mine())
    check(tensor, [1, 2])
    all_gather_single(tensor := mine(2), mine())
    check(tensor, [1, 2])
    tensor = mine(2)
    dist.gather(mine(), list(tensor.split(1)) if rank else None, 1)
    check(tensor, [1, 1 + rank])
    dist.scatter(tensor := mine(), [mine() * 5, mine()] if rank else None, 1)
    check(tensor, [2 if rank else 10])
    dist.reduce_scatter(tensor := mine(), [mine(), mine()])
    check(tensor, [3])
    reduce_scatter_single(tensor := mine(), mine(2))
    check(tensor, [3])
    dist.all_to_all(list((tensor := mine(2)).split(1)), [mine(), mine()])
    check(tensor, [1, 2])
    dist.all_to_all_single(tensor := mine(2), mine(2))
    check(tensor, [1, 2])
    tensor = mine()
    dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
    check(tensor, [2])
    dist.barrier()


def the_rarer_forms(rank):
    group, one = dist.group.WORLD, torch.ones(1)
    works = [
        group.allreduce_coalesced([one.clone()]),
        group.allgather_coalesced([[one.clone()], [one.clone()]], [one]),
        group.allgather_into_tensor_coalesced([torch.empty(2)], [one]),
        group.reduce_scatter_tensor_coalesced([one.clone()], [torch.ones(2)]),
        group.alltoall_base(torch.empty(2), torch.ones(2), [], []),
        group.gather_single(torch.empty(0 if rank else 2), one),
        group.allreduce(one.to_sparse()),
    ]
    assert all(work.wait() for work in works)


@needs_dispatcher
def test_the_profiler_shows_each_collective(world):
    def main(rank):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            one_of_each(rank)
            the_rarer_forms(rank)
        names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
        assert [name.removeprefix("c10d::").strip("_") for name in names[:13]] == [
            *("allreduce", "broadcast", "reduce", "allgather", "allgather_base", "gather"),
            *("scatter", "reduce_scatter", "reduce_scatter_base", "alltoall", "alltoall_base"),
            *("send" if rank else "recv", "barrier"),
        ]
        assert len(names) == (20 if torch.__version__ >= "2.16" else 19), names

    world.run(2, main)


def test_a_work_is_whole_under_the_profiler(world):
    def main(rank):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.wait()
            assert work.is_completed()
            assert work.result()[0].item() == work.get_future().wait()[0].item() == 2
            if rank:
                dist.send(torch.ones(1), 0)
            else:
                assert dist.recv(torch.ones(1)) == 1
            with pytest.raises(ringlet.MismatchError):
                dist.all_reduce(torch.ones(1 + rank), async_op=True).wait()

    world.run(2, main)


@needs_hooks
def test_the_flight_recorder_records_when_asked(world):
    def main(rank):
        one_of_each(rank)
        which = {"backend": "ringlet"} if torch.__version__ >= "2.16" else {}
        trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(**which))
        names = collections.Counter(
            # torch 2.14 writes c10d:allreduce for ringlet:all_reduce.
            entry["profiling_name"].split(":")[1].replace("_", "")
            for entry in trace["entries"]
        )
        assert names.total() == 13, names
        assert names["allreduce"] == names["broadcast"] == 1, names
        assert trace["entries"][0]["input_sizes"] == [[1]]

    world.run(2, main, env={"TORCH_FR_BUFFER_SIZE": "100"})


@needs_hooks
def test_the_nan_check_runs_when_asked(world):
    def main(rank):
        one_of_each(rank)
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([torch.nan]))

    world.run(2, main, env={"TORCH_DIST_NAN_CHECK": "1"})


@needs_dispatcher
def test_a_dispatch_mode_sees_the_calls(world):
    def main(rank):
        with CommDebugMode() as mode:
            dist.all_reduce(tensor := torch.ones(1))
        assert (mode.get_total_counts(), tensor.item()) == (1, 2)

    world.run(2, main)


def test_distributed_debug_detail(world):
    def main(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group()
        model = DDP(make_model(), process_group=group)
        assert_same_weights(
            train(model, rank, 2, steps=range(12)), train(make_model(), steps=range(12))
        )
        one_of_each(rank)
        with pytest.raises(ringlet.MismatchError):
            dist.all_reduce(torch.ones(1 + rank), group=group)

    world.run(2, main, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})

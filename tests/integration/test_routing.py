"""Each tensor goes to the backend of its device. Gloo stands in for the other backend."""

import sys
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

import ringlet
from harness import World, eventually, run_processes
from training import assert_same_weights, make_model, train
from versions import needs_cpu_split

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
OURS_ON_CPU = [
    *("ringlet", "cpu:ringlet", "cpu:ringlet,cuda:ringlet", "cuda:ringlet,cpu:ringlet"),
    *("cpu:ringlet,cuda:gloo", "cuda:gloo,cpu:ringlet"),
]
GLOO_ON_CPU = ["cpu:gloo,cuda:ringlet", "cuda:ringlet,cpu:gloo"]


def world_of(backend):
    return World(backend=backend, env={"GLOO_SOCKET_IFNAME": "lo"})


def calls(group=None):
    return {name: total.calls for name, total in ringlet.status(group).totals.items()}


@pytest.mark.parametrize("backend", OURS_ON_CPU)
def test_cpu_tensors_go_to_ringlet_and_get_a_whole_work(backend):
    def main(rank):
        for group in (dist.group.WORLD, dist.new_group()):
            tensor = torch.ones(2, dtype=torch.uint16)
            work = dist.all_reduce(tensor, group=group, async_op=True)
            assert work.result()[0].tolist() == [2, 2]
            assert work.is_completed()
            dist.barrier(group)
            assert calls(group) == {"all_reduce": 1, "barrier": 1}
            if "gloo" in backend:
                assert isinstance(group._get_backend(CUDA), dist.ProcessGroupGloo)
        assert_same_weights(train(DDP(make_model()), rank, 2), train(make_model()))

    world_of(backend).run(2, main)


@pytest.mark.parametrize("backend", GLOO_ON_CPU)
def test_cpu_tensors_go_to_the_other_backend(backend):
    def main(rank):
        for group in (dist.group.WORLD, dist.new_group()):
            tensors = [torch.ones(2) for _ in range(50)]
            works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]
            works.append(group.allreduce(tensor=tensors[0].new_ones(1)))
            assert all(work.wait() for work in works)
            assert torch.stack(tensors).unique().tolist() == [2]
            message = torch.tensor([rank + 5])
            dist.send(message, 0, group) if rank else dist.recv(message, group=group)
            assert message.item() == 6
            dist.all_gather_object(names := [None, None], f"rank {rank}", group)
            assert names == ["rank 0", "rank 1"]
            dist.barrier(group)
            assert calls(group) == {}
        assert_same_weights(train(DDP(make_model()), rank, 2), train(make_model()))
        assert calls() == {}

    world_of(backend).run(2, main)


@needs_cpu_split
@pytest.mark.parametrize("backend", ["cpu:ringlet,cuda:gloo", "cpu:gloo,cuda:ringlet"])
def test_a_split_keeps_the_routes_that_it_asks_for(backend):
    def main(rank):
        for kept in (backend, *backend.split(",")[:1]):
            group = dist.split_group(split_ranks=[[0, 2], [1]], backend=kept)
            assert {device.type for device in group._device_types} == {
                route.split(":")[0] for route in kept.split(",")
            }
            dist.all_reduce(tensor := torch.tensor([rank + 1]), group=group)
            assert tensor.item() == (2 if rank == 1 else 4)
            if "ringlet" in kept:
                assert calls(group) == ({"all_reduce": 1} if "cpu:ringlet" in kept else {})

    world_of(backend).run(3, main)


def test_barrier_goes_by_its_options_then_the_bound_device_then_the_cpu():
    class Spy:
        def barrier(self, opts):
            return "the other backend"

    def main(rank):
        group = dist.group.WORLD
        others, group._others = group._others, Spy()

        def taker(**settings):
            opts = dist.BarrierOptions()
            for name, value in settings.items():
                setattr(opts, name, value)
            outcome = group.barrier(opts)
            return outcome if isinstance(outcome, str) else outcome.wait() and "ringlet"

        assert taker() == taker(device=CPU) == "ringlet"
        assert taker(device=CUDA) == taker(device_ids=[0]) == "the other backend"
        group.bound_device_id = torch.device("cuda", 0)
        assert (taker(), taker(device=CPU)) == ("the other backend", "ringlet")
        assert calls() == {"barrier": 3}
        group._others = others

    world_of("cpu:ringlet,cuda:gloo").run(2, main)


@pytest.mark.parametrize("backend", ["ringlet", "cpu:ringlet,cuda:gloo", "cpu:gloo,cuda:ringlet"])
def test_a_call_that_mixes_devices_is_refused_and_the_group_lives(backend):
    def main(rank):
        here, elsewhere = torch.ones(1), torch.ones(1, device="meta")
        with pytest.raises(ValueError, match="meta"):
            dist.all_gather([here.clone(), elsewhere], here)
        with pytest.raises(ValueError, match="meta"):
            dist.group.WORLD.allreduce_coalesced([here, elsewhere])
        dist.all_reduce(here)
        assert here.item() == 2

    world_of(backend).run(2, main)


def test_a_device_with_no_backend_is_refused():
    def main(rank):
        with pytest.raises(ValueError, match="no backend for cpu"):
            dist.all_reduce(torch.ones(1))

    world_of("cuda:ringlet").run(2, main)


def test_a_batch_whose_block_raised_keeps_nothing_of_later_calls():
    def main(rank):
        with pytest.raises(KeyError), dist._coalescing_manager(device=CPU):
            raise KeyError
        dist.broadcast(tensor := torch.ones(1), 0, async_op=True).wait()
        link = weakref.ref(tensor)
        del tensor
        dist.barrier(async_op=True).wait()
        eventually(lambda: link() is None)
        with dist._coalescing_manager(device=CPU):
            pass
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == 2

    world_of("ringlet").run(2, main)


def test_groups_that_cannot_be_made_say_why():
    def main(rank):
        dist.Backend.register_backend("third", lambda *_: None, devices=["cuda"])
        complaints = {"xpu:ringlet": "serves cpu and cuda", "cpu:ringlet,cuda:third": "of its own"}
        for backend, complaint in complaints.items():
            with pytest.raises(ValueError, match=complaint):
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    run_processes(1, main)


def test_a_job_on_the_cpu_never_touches_cuda():
    touched = []

    def watch(frame, event, function):
        caller = frame.f_back.f_globals["__name__"] if event == "call" and frame.f_back else ""
        if caller.startswith("ringlet") and frame.f_globals["__name__"].startswith("torch.cuda"):
            touched.append(frame.f_code.co_name)

    def gpu_libraries():
        paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
        return {path for path in paths if "libcuda." in path or "libnccl." in path}

    def main(rank):
        before = gpu_libraries()
        sys.setprofile(watch)
        store = dist.HashStore()
        dist.init_process_group("ringlet", store=store, rank=0, world_size=1)
        train(DDP(make_model(), process_group=dist.new_group()))
        dist.barrier()
        dist.broadcast_object_list(["anything"], 0)
        dist.group.WORLD.set_timeout(timedelta(seconds=5))
        dist.destroy_process_group()
        sys.setprofile(None)
        assert (touched, gpu_libraries()) == ([], before)
        assert not torch.cuda.is_initialized()

    run_processes(1, main)


def test_ringlet_and_gloo_as_subgroups_of_each_other():
    def main(rank, other):
        for ranks in ([0, 1, 2], [1, 2], [1, 2]):
            group = dist.new_group(ranks, backend=other)
            if rank in ranks:
                dist.all_reduce(tensor := torch.tensor([rank + 1]), group=group)
                assert tensor.item() == sum(ranks) + len(ranks)
                if other == "ringlet":
                    assert set(ringlet.status(group).peers) == set(ranks) - {rank}
        dist.barrier()

    world_of("gloo").run(3, lambda rank: main(rank, "ringlet"))
    world_of("ringlet").run(3, lambda rank: main(rank, "gloo"))

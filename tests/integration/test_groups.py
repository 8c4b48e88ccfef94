"""Making, splitting, shrinking, timing and ending groups, through torch's own functions."""

import os
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel as DDP

import ringlet
from harness import FORK, run_processes
from training import assert_same_weights, make_model, train
from versions import needs_cpu_split, needs_dispatcher, needs_torch

BRIEF = timedelta(seconds=0.3)
needs_monitoring = needs_torch("2.14", "`monitored_barrier` accepts only the name gloo")


def members(rank, group=None):
    """What each rank of `group` passed as `rank`, in the group's order."""
    parts = [torch.empty(1, dtype=torch.int64) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, torch.tensor([rank]), group)
    return torch.cat(parts).tolist()


@needs_monitoring
@pytest.mark.parametrize(("wait_all_ranks", "named"), [(False, [1]), (True, [1, 3])])
def test_monitored_barrier_names_who_is_missing(world, wait_all_ranks, named):
    def main(rank):
        group = dist.new_group()
        dist.monitored_barrier(group, timedelta(seconds=30), wait_all_ranks)
        dist.barrier()
        if rank in (0, 2):
            phrase = f"{', '.join(map(str, named))} failed to pass monitoredBarrier"
            with pytest.raises(ringlet.PeerTimeoutError, match=phrase) as caught:
                dist.monitored_barrier(group, timedelta(seconds=2), wait_all_ranks)
            assert caught.value.ranks == [1, 3]
            assert isinstance(caught.value, dist.DistBackendError)
        dist.barrier()

    world.run(4, main)


def test_new_group_in_all_its_forms(world):
    def main(rank):
        pair = dist.new_group([2, 0], group_desc="pair")
        if rank != 1:
            assert (members(rank, pair), pair.group_desc) == ([0, 2], "pair")
            assert c10d._resolve_process_group(pair.group_name) is pair
            local = dist.new_group([0, 2], use_local_synchronization=True)
            assert members(rank, local) == [0, 2]
            dist.destroy_process_group(pair)
            with pytest.raises(ringlet.AbortedError):
                pair.allreduce(torch.ones(1)).wait()
        assert members(rank) == [0, 1, 2]
        assert dist.get_backend() == dist.group.WORLD.name() == "ringlet"

    world.run(3, main)


@needs_cpu_split
def test_split_group(world):
    def main(rank):
        half = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        assert members(rank, half) == dist.get_process_group_ranks(half) == [rank % 2, rank % 2 + 2]
        assert members(rank, dist.split_group(half, [[0], [1]])) == [rank]
        options = ringlet.Options(slot_size="4KiB")
        most = dist.split_group(split_ranks=[[3, 1, 0]], pg_options=options, group_desc="most")
        if rank == 2:
            assert most in (None, dist.GroupMember.NON_GROUP_MEMBER)
            return
        assert members(rank, most) == dist.get_process_group_ranks(most)
        model = train(DDP(make_model(), process_group=most), most.rank(), 3)
        assert_same_weights(model, train(make_model()))

    world.run(4, main)


@needs_cpu_split
def test_split_group_refuses_bad_input_and_the_parent_lives(world):
    def main(rank):
        with pytest.raises(ValueError, match="0 to 1"):
            dist.split_group(split_ranks=[[rank, 7]])
        with pytest.raises(ValueError, match="new_group"):
            dist.split_group(split_ranks=[[0, 1]], pg_options=ringlet.Options(transport="tcp"))
        assert members(rank) == [0, 1]

    world.run(2, main)


@needs_dispatcher
@pytest.mark.parametrize("flags", [0, 1], ids=["default", "abort"])
def test_shrink_group_of_the_world_after_a_death(world, flags):
    def main(rank):
        dist.new_group()
        dist.barrier()
        if rank == 1:
            os._exit(1)
        with pytest.raises(ringlet.PeerLostError):
            dist.barrier()
        dist.shrink_group([1], shrink_flags=flags)
        now = dist.get_rank()
        assert (members(rank), now) == ([0, 2, 3], [0, 2, 3].index(rank))
        assert ringlet.status().rank == now
        assert_same_weights(train(DDP(make_model()), now, 3), train(make_model()))
        if now == 2:
            dist.send(torch.ones(1), 0)
        elif now == 0:
            assert dist.recv(torch.ones(1)) == 2
        work = dist.all_reduce(torch.ones(1), async_op=True)
        assert (work.result()[0].item(), work.is_completed()) == (3, True)
        dist.monitored_barrier()
        assert members(rank, dist.new_group()) == [0, 2, 3]
        pair = dist.new_group([1, 2])
        assert now == 0 or members(rank, pair) == [2, 3]
        if now != 0:
            dist.shrink_group([0])
            assert members(rank) == [2, 3]

    world.run(4, main, may_die=[1])


@needs_dispatcher
def test_shrink_group_of_a_subgroup(world):
    def main(rank):
        group = dist.new_group([0, 1, 2])
        if rank in (0, 2):
            group = dist.shrink_group([1], group)
            assert members(rank, group) == dist.get_process_group_ranks(group) == [0, 2]
            assert list(ringlet.status(group).peers) == [2 - rank]
            dist.destroy_process_group(group)
        assert members(rank) == [0, 1, 2, 3]

    world.run(4, main)


def test_set_timeout(world):
    def main(rank):
        group = dist.new_group()
        if rank == 0:
            dist.set_timeout(BRIEF, group) if hasattr(dist, "set_timeout") else group.set_timeout(
                BRIEF
            )
            assert group._get_backend(torch.device("cpu")).options._timeout == BRIEF
            with pytest.raises(ringlet.PeerTimeoutError) as caught:
                dist.all_reduce(torch.ones(1), group=group)
            assert caught.value.ranks == [1]
        dist.barrier()

    world.run(2, main, timeout=600)


@pytest.mark.parametrize("how", ["method", "function", "everything"])
def test_abort_ends_a_call_on_another_thread(world, how):
    ended = FORK.Event()

    def abort_when_waiting(group):
        while not ringlet.status(group).pending:
            time.sleep(0.01)
        if how == "method":
            group.abort()
        else:
            c10d._abort_process_group(group if how == "function" else None)

    def main(rank):
        group = dist.new_group()
        if rank == 0:
            thread = threading.Thread(target=abort_when_waiting, args=[group])
            thread.start()
            with pytest.raises(ringlet.AbortedError):
                group.allreduce(torch.ones(1)).wait()
            thread.join()
            ended.set()
        assert ended.wait(60)
        with pytest.raises(ringlet.AbortedError) as caught:
            group.allreduce(torch.ones(1)).wait()
        assert caught.value.ranks == [0]

    world.run(2, main, timeout=600)


@needs_torch("2.16", "`device_id` must be a GPU")
def test_device_id_is_kept_and_inherited(tmp_path):
    def main(rank):
        device = torch.device("cpu", 0)
        method = f"file://{tmp_path}/store"
        dist.init_process_group("ringlet", method, rank=rank, world_size=3, device_id=device)
        for group in (dist.group.WORLD, dist.new_group([0, 1]), dist.split_group(None, [[0, 1]])):
            if isinstance(group, dist.ProcessGroup):
                assert group.bound_device_id == device
                assert members(rank, group) == list(range(group.size()))
                dist.barrier(group)
        dist.destroy_process_group()

    run_processes(3, main)


def test_pg_options_set_a_group_and_its_subgroups(world):
    def main(rank):
        groups = [
            None,
            dist.new_group(),
            dist.new_group(pg_options=ringlet.Options(transport="auto")),
        ]
        assert all(members(rank, group) == [0, 1] for group in groups)
        transports = [ringlet.status(group).peers[1 - rank].transport for group in groups]
        assert transports == ["tcp", "tcp", "shm"]
        with pytest.raises(TypeError, match=r"ringlet\.Options"):
            dist.new_group(pg_options={"transport": "tcp"})

    world.run(2, main, options=ringlet.Options(transport="tcp"))

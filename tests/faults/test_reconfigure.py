"""`dist._reconfigure` shrinks, grows and reorders a group in place, with no store."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringlet
from harness import FORK, World, die, run_processes
from routes import ROUTES
from versions import needs_torch

pytestmark = needs_torch("2.16", "torch cannot reconfigure a group")


def run(world, size, function, backend="ringlet", **how):
    """Calls `function(process, handles)`. No two processes share a store."""
    handles, known = FORK.Array("c", 200 * size), FORK.Barrier(size)

    def main(process):
        os.environ.update(world.environment(process))
        arguments = {"rank": process, "world_size": size, "timeout": timedelta(seconds=30)}
        dist.init_process_group(
            backend, store=dist.HashStore(), enable_reconfigure=True, **arguments
        )
        handles[200 * process : 200 * (process + 1)] = (
            dist._get_reconfigure_handle().encode().ljust(200)
        )
        known.wait()
        result = function(process, handles[:].decode().split())
        dist.destroy_process_group()
        return result

    return run_processes(size, main, **how)


def members(process, group=None):
    """The processes of a group in the order of their ranks, alike by every route."""
    found = []
    for route in ROUTES.values():
        with route():
            parts = [torch.zeros(1, dtype=torch.int64) for _ in range(dist.get_world_size(group))]
            dist.all_gather(parts, torch.tensor([process]), group)
        found.append([part.item() for part in parts])
    assert found == found[:1] * len(found)
    assert found[0][dist.get_rank(group)] == process
    return found[0]


def test_a_group_shrinks_grows_and_changes_its_order(world):
    def main(process, handles):
        assert dist._supports_reconfigure()
        with pytest.raises(ringlet.Error, match="_reconfigure"):
            dist.barrier()
        for uuid, order in enumerate([[0, 1, 2], [2, 0], [3, 2, 1, 0], [1]]):
            if process not in order:
                continue
            assert dist._reconfigure(uuid, [handles[p] for p in order]).wait()
            assert members(process) == order
            assert dist.get_process_group_ranks(dist.group.WORLD) == list(range(len(order)))
            backend = dist.group.WORLD._get_backend(torch.device("cpu"))
            assert (backend.rank(), backend.size()) == (order.index(process), len(order))
            model = DistributedDataParallel(torch.nn.Linear(1, 1))
            model(torch.tensor([float(process)])).backward()
            assert model.module.weight.grad.item() == pytest.approx(sum(order) / len(order))
        dist._reconfigure(9, set(handles)).wait()
        return members(process)

    results = run(world, 4, main)
    assert results == results[:1] * 4


def test_survivors_go_on_without_rank_0(world):
    def main(process, handles):
        dist._reconfigure(1, handles).wait()
        if process == 0:
            die()
        with pytest.raises(ringlet.PeerLostError):
            dist.barrier()
        # A dead member is named at once, in any place.
        for uuid, order in [(2, [0, 1, 2]), (3, [1, 2, 0])]:
            with pytest.raises(ringlet.PeerLostError) as caught:
                dist._reconfigure(uuid, [handles[p] for p in order]).wait()
            assert caught.value.ranks == [order.index(0)]
        dist._reconfigure(4, handles[1:]).wait()
        assert members(process) == [1, 2]

    run(world, 3, main, may_die=[0])


def test_a_handle_from_under_another_secret_is_refused_by_all():
    class Secrets(World):
        def environment(self, rank):
            return {"RINGLET_SECRET": f"the secret of side {rank // 2}"}

    def main(process, handles):
        with pytest.raises(ringlet.MismatchError, match="RINGLET_SECRET") as caught:
            dist._reconfigure(1, handles).wait()
        if process < 2:
            dist._reconfigure(2, handles[:2]).wait()
            assert members(process) == [0, 1]
        return caught.value.ranks

    assert run(Secrets(), 3, main) == [[2], [2], [0, 1]]


def test_pending_work_is_cancelled_and_the_rank_that_was_left_out_is_told():
    over, stopped = FORK.Barrier(3), FORK.Value("i")

    def main(process, handles):
        dist._reconfigure(1, handles).wait()
        if process == 2:
            stopped.value = os.getpid()
        over.wait()
        if process == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
            # The others' parts are in shared memory, so it may finish this call before it hears.
            with contextlib.suppress(ringlet.Error):
                dist.all_reduce(values := torch.ones(1))
                assert values.item() == 3
            with pytest.raises(ringlet.Error):
                dist.barrier()
            return
        with contextlib.suppress(ringlet.AbortedError):
            work = None
            work = dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(0.3)
        dist._reconfigure(2, handles[:2]).wait()
        assert work is None or isinstance(work.exception(), ringlet.AbortedError)
        os.kill(stopped.value, signal.SIGCONT)
        assert members(process) == [0, 1]

    run(World(), 3, main)


def test_subgroups_follow_the_new_ranks_and_a_newcomer_can_make_more():
    def main(process, handles):
        if process < 3:
            dist._reconfigure(1, handles[:3]).wait()
            stays, loses = dist.new_group([0, 1]), dist.new_group([1, 2])
        if process == 2:
            return
        dist._reconfigure(2, [handles[p] for p in (1, 3, 0)]).wait()
        if process < 2:
            assert dist.get_process_group_ranks(stays) == [2, 0]
            assert members(process, stays) == [0, 1]
        if process == 1:
            with pytest.raises(ringlet.AbortedError):
                dist.barrier(loses)
        assert members(process, dist.new_group()) == [1, 3, 0]

    run(World(), 4, main)


def test_bad_arguments_change_nothing():
    def main(process, handles):
        dist._reconfigure(1, handles).wait()
        for uuid, given, words in [
            (1, handles, "already used"),
            (2, handles * 2, "duplicate"),
            (2, [handles[1 - process]], "this rank's own"),
            (2, [*handles, "gloo:1"], "not ringlet's"),
        ]:
            with pytest.raises(RuntimeError, match=words) as caught:
                dist._reconfigure(uuid, given)
            assert isinstance(caught.value, ValueError)
        assert members(process) == [0, 1]

    run(World(), 2, main)


def test_a_member_that_does_not_come_or_has_another_list_is_named():
    over = FORK.Barrier(3)

    def main(process, handles):
        if process < 2:
            with pytest.raises(ringlet.PeerTimeoutError) as caught:
                dist._reconfigure(1, handles, timeout=timedelta(seconds=1))
            assert caught.value.ranks == [2]
            assert "`uuid`" in caught.value.__notes__[0]
        over.wait()
        if process == 2:
            with pytest.raises(ringlet.MismatchError, match="same list"):
                dist._reconfigure(1, [handles[0], handles[2]])
        over.wait()

    run(World(), 3, main)


def test_it_must_be_asked_for_and_needs_one_backend():
    def main(_):
        arguments = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        with pytest.raises(ValueError, match="one backend"):
            dist.init_process_group("cpu:ringlet,cuda:gloo", enable_reconfigure=True, **arguments)
        dist.init_process_group("ringlet", **arguments)
        assert not dist._supports_reconfigure()
        with pytest.raises(RuntimeError, match="enable_reconfigure"):
            dist._get_reconfigure_handle()

    run_processes(1, main)

"""However a world of threads ends, the caller learns why, and torch is left as it was."""

import os
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

import ringlet
from harness import World, eventually
from ringlet._threads import torch_state


def total(rank):
    tensor = torch.tensor([rank + 1])
    dist.all_reduce(tensor)
    return tensor.item()


def process_state():
    world = c10d._world
    return {
        "world": (world, type(world), world.default_pg, world.group_count),
        "tables": [dict(getattr(world, table)) for table in torch_state.TABLES],
        "backend": (c10d._backend, c10d._default_pg_init_method),
        "hooks": (sys.excepthook, threading.Thread.start, vars(DeviceMesh).get("_thread_id")),
        "autograd": torch.autograd.is_multithreading_enabled(),
        "threads": [t for t in threading.enumerate() if t.name.startswith("rank ")],
    }


@pytest.fixture(autouse=True)
def _state_is_restored():
    before = process_state()
    yield
    assert process_state() == before


@pytest.mark.parametrize("size", [1, 3, 256])
def test_results_come_in_rank_order(size):
    results = ringlet.run_threads(
        size, lambda r: (dist.get_rank(), dist.get_world_size(), total(r))
    )
    assert results == [(rank, size, size * (size + 1) // 2) for rank in range(size)]


def test_no_descriptor_is_opened_and_nothing_printed(capfd):
    def main(rank):
        pair = dist.new_group([0, 1])
        dist.barrier(pair, async_op=True).wait()
        dist.barrier()
        # One rank looks, since a listing has a descriptor of its own.
        count = len(os.listdir("/proc/self/fd")) if rank == 0 else None
        dist.barrier()
        return count

    before = len(os.listdir("/proc/self/fd"))
    assert ringlet.run_threads(2, main)[0] <= before
    assert capfd.readouterr() == ("", "")


WAITS = {
    "collective": lambda pair: dist.barrier(),
    "asynchronous": lambda pair: dist.barrier(async_op=True).wait(),
    "future": lambda pair: dist.barrier(async_op=True).get_future().wait(),
    "any source": lambda pair: dist.recv(torch.ones(1)),
    "a group without it": lambda pair: dist.recv(torch.ones(1), 1 - dist.get_rank(), pair),
    "a new group": lambda pair: dist.new_group(),
    "a later group": lambda pair: (time.sleep(0.2), dist.new_group([0, 1])),
    "shrink": lambda pair: ringlet.shrink(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_the_caller_gets_the_exception_itself_and_the_others_are_released(wait):
    boom, released = KeyError("boom"), []

    def culprit(rank):
        pair = dist.new_group([0, 1])
        dist.barrier()
        if rank == 2:
            time.sleep(0.05)
            raise boom
        with pytest.raises(RuntimeError, match=r"rank 2.*KeyError"):
            WAITS[wait](pair)
        released.append(rank)

    with pytest.raises(KeyError) as caught:
        ringlet.run_threads(3, culprit)
    assert caught.value is boom
    assert boom.__notes__ == ["raised on rank 2 of 3"]
    assert traceback.extract_tb(boom.__traceback__)[-1].name == "culprit"
    assert sorted(released) == [0, 1]


def test_the_cause_wins_over_its_effect_that_came_first():
    noticed = threading.Event()

    def main(rank):
        try:
            dist.barrier() if rank == 0 else 1 / 0
        finally:
            dist.destroy_process_group()
            noticed.set() if rank == 0 else (noticed.wait(), time.sleep(0.1))

    with pytest.raises(ZeroDivisionError):
        ringlet.run_threads(2, main)


@pytest.mark.parametrize("wait", ["collective", "asynchronous", "a new group"])
def test_a_rank_that_returns_early_is_named(wait):
    with pytest.raises(ringlet.PeerLostError) as caught:
        ringlet.run_threads(3, lambda rank: rank == 1 or WAITS[wait](None))
    assert caught.value.ranks == [1]


def test_the_others_can_shrink_and_go_on_without_it():
    def main(rank):
        if rank == 1:
            return None
        with pytest.raises(ringlet.PeerLostError):
            dist.barrier()
        dist.all_reduce(tensor := torch.tensor([rank]), group=ringlet.shrink())
        return tensor.item()

    assert ringlet.run_threads(4, main) == [5, None, 5, 5]


def test_the_timeout_names_a_rank_that_loops_and_stops_it():
    def spin():
        while True:
            time.sleep(0.001)

    with pytest.raises(ringlet.PeerTimeoutError, match=r"(?s)rank 1 is at.*in spin") as caught:
        ringlet.run_threads(3, lambda rank: spin() if rank == 1 else dist.barrier(), timeout=1)
    assert caught.value.ranks == [1]


def test_the_timeout_names_all_ranks_of_a_deadlock():
    with pytest.raises(ringlet.PeerTimeoutError, match="rank 0 waits for rank 1") as caught:
        ringlet.run_threads(2, lambda rank: dist.recv(torch.ones(1), 1 - rank), timeout=1)
    assert caught.value.ranks == [0, 1]


def test_ctrl_c_ends_all_ranks():
    def main(rank):
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGINT)
        dist.recv(torch.ones(1), 1 - rank)

    with pytest.raises(KeyboardInterrupt):
        ringlet.run_threads(2, main)


@pytest.mark.parametrize("backend", ["ringlet", "gloo"])
def test_a_real_group_is_left_alone_even_by_a_rank_that_wakes_up_late(backend):
    def main(rank):
        before, wake = process_state(), threading.Event()

        def oversleep(inner):
            try:
                wake.wait() if inner == 1 else 1 / 0
            finally:
                dist.destroy_process_group()

        assert ringlet.run_threads(3, total) == [6, 6, 6]
        assert process_state() == before
        with pytest.raises(ZeroDivisionError) as caught:
            ringlet.run_threads(2, oversleep)
        assert "rank 1 could not be stopped" in caught.value.__notes__[1]
        assert total(rank) == 3
        wake.set()
        eventually(lambda: process_state() == before)
        assert c10d._resolve_process_group("0") is dist.group.WORLD
        assert total(rank) == 3

    World(backend=backend, env={"GLOO_SOCKET_IFNAME": "lo"}).run(2, main)


def test_worlds_may_overlap_and_nest():
    def nest(rank):
        return ringlet.run_threads(rank + 2, total)[0], total(rank)

    with ThreadPoolExecutor(3) as pool:
        worlds = list(pool.map(lambda _: ringlet.run_threads(2, nest), range(3)))
    assert worlds == [[(3, 3), (6, 3)]] * 3


@pytest.mark.parametrize(
    ("arguments", "kind", "named"),
    [
        ({"world_size": 0}, ValueError, "`world_size`"),
        ({"world_size": 2.0}, ValueError, "`world_size`"),
        ({"fn": None}, TypeError, "`fn`"),
        ({"timeout": 0}, ValueError, "`timeout`"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, named):
    with pytest.raises(kind, match=named):
        ringlet.run_threads(**{"world_size": 2, "fn": total} | arguments)


def test_torch_keeps_no_other_table_of_groups_in_a_global():
    properties = {k: v for k, v in vars(c10d._World).items() if isinstance(v, property)}
    shared = {name for name, each in properties.items() if hasattr(c10d, f"_{name}")}
    assert shared == {*torch_state.TABLES, "group_count"}

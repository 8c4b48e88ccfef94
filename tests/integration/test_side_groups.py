"""A group's members are those that met through its store, whatever worlds they are in."""

import copy
import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

import ringlet
from harness import FORK, PLACEMENTS, World, die, eventually, run_processes
from versions import HAS_DISPATCHER

TIMEOUT = timedelta(seconds=60)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGLET_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda name="side": dist.FileStore(f"{tmp_path}/{name}", -1)


def by_helper(ranks):
    def make(store, rank, size):
        arguments = size, rank, ranks, "ringlet", store, "side"
        return c10d._new_process_group_helper(*arguments, timeout=TIMEOUT)[0]

    return make


MAKERS = {"ranks": by_helper([0, 1]), "no ranks": by_helper([]), "public": ringlet.process_group}


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor([value]), group=group)
    return tensor.item()


def pair_across_two_worlds(store, make, process, backend="ringlet"):
    """Rank i of the first world pairs with rank 1 - i of the second. Each is a job of its own."""
    world, rank = divmod(process, 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", TORCHELASTIC_RUN_ID=f"job {world}")
    dist.init_process_group(backend, store=store(f"world {world}"), rank=rank, world_size=2)
    return make(store(f"pair {rank ^ world}"), rank, 2)


@pytest.mark.parametrize(
    ("make", "backend"), [*((m, "ringlet") for m in MAKERS), ("ranks", "gloo"), ("public", "gloo")]
)
def test_pairs_across_two_worlds(store, make, backend):
    def main(process):
        group = pair_across_two_worlds(store, MAKERS[make], process, backend)
        return total(10**process, group), total(10**process)

    assert run_processes(4, main) == [(1001, 11), (110, 11), (110, 1100), (1001, 1100)]


@pytest.mark.parametrize("make", MAKERS)
def test_a_lost_member_is_named_by_its_group_and_its_process(store, make):
    pid, dying = FORK.Value("i"), FORK.Barrier(4)

    def main(process):
        group = pair_across_two_worlds(store, MAKERS[make], process)
        dying.wait()
        if process == 3:
            pid.value = os.getpid()
            die()
        message = None
        if process == 0:
            with pytest.raises(ringlet.PeerLostError) as caught:
                total(1, group)
            message = str(caught.value)
            assert total(1, ringlet.shrink(group)) == 1
        return message, process == 2 or total(1)

    (message, in_its_world), *_ = run_processes(4, main, may_die=[3])
    name = "process_group" if make == "public" else "side"
    assert message.startswith(f'group "{name}": ')
    assert f"lost rank 1 (pid {pid.value} on {socket.gethostname()})" in message
    assert in_its_world == 2


def test_a_prefix_of_the_default_store_is_another_store(world):
    def main(rank):
        prefixed = dist.PrefixStore(f"{rank % 2}", c10d._get_default_store())
        return total(10**rank, by_helper([0, 1, 2, 3])(prefixed, 1 - rank // 2, 2))

    assert world.run(4, main) == [101, 1010, 101, 1010]


def test_only_the_default_store_itself_is_spared(world):
    def main(rank):
        default = c10d._get_default_store()
        keys = default.num_keys()
        assert total(1, dist.new_group()) == 2
        assert default.num_keys() == keys
        with pytest.raises(ValueError, match=f"global rank {rank} is not rank {1 - rank} of 2"):
            by_helper([0, 1])(default, 1 - rank, 2)

    world.run(2, main)


def torchs_state():
    tables = "pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag"
    world = c10d._world
    return world.default_pg, world.group_count, [copy.copy(getattr(world, t)) for t in tables]


def every_call(group, rank):
    mine, ranks = torch.tensor([rank + 1.0]), torch.tensor([1.0, 2.0, 3.0])
    assert (group.rank(), group.size(), dist.get_world_size(group)) == (rank, 3, 3)
    assert total(rank + 1, group) == 6
    dist.broadcast(tensor := mine.clone(), group=group, group_src=2)
    assert tensor == 3
    dist.reduce(tensor := mine.clone(), group=group, group_dst=1)
    assert rank != 1 or tensor == 6
    dist.all_gather(parts := list(torch.zeros(3, 1)), mine, group=group)
    assert torch.cat(parts).equal(ranks)
    parts = list(torch.zeros(3, 1)) if rank == 2 else None
    dist.gather(mine, parts, group=group, group_dst=2)
    dist.scatter(tensor := torch.zeros(1), parts, group=group, group_src=2)
    assert tensor == mine
    dist.reduce_scatter(tensor, list(ranks.view(3, 1)), group=group)
    assert tensor == 3 * mine
    dist.all_to_all_single(tensor := torch.zeros(3), mine.repeat(3), group=group)
    assert tensor.equal(ranks)
    dist.barrier(group)
    dist.monitored_barrier(group, TIMEOUT) if HAS_DISPATCHER else group.monitored_barrier(TIMEOUT)

    dist.broadcast_object_list(objects := [rank], group=group, group_src=1)
    assert objects == [1]
    dist.all_gather_object(objects := [None] * 3, rank, group=group)
    assert objects == [0, 1, 2]
    objects = [None] * 3 if rank == 1 else None
    dist.gather_object(rank, objects, group=group, group_dst=1)
    dist.scatter_object_list(own := [None], objects, group=group, group_src=1)
    assert own == [rank]

    before, after = (rank - 1) % 3, (rank + 1) % 3
    for source in (before, None):
        received = dist.irecv(tensor := torch.zeros(1), group=group, group_src=source)
        dist.send(mine, group=group, group_dst=after)
        assert (received.source_rank(), tensor) == (before, before + 1)
    with torch.profiler.profile():
        assert total(1, group) == 3


def gradient_under_ddp(group, rank):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False), process_group=group)
    for _ in range(2):
        model.zero_grad()
        model(torch.tensor([rank + 1.0])).backward()
    return model.module.weight.grad.item()


@pytest.mark.parametrize("placement", ["shm", "tcp", "mixed"])
def test_torch_takes_it_with_no_default_group(store, placement):
    def main(rank):
        os.environ.update(PLACEMENTS[placement](rank))
        before = torchs_state()
        group = ringlet.process_group(store(), rank, 3, timeout="60s")
        every_call(group, rank)
        assert gradient_under_ddp(group, rank) == pytest.approx(2)
        assert ringlet.status(group).peers.keys() == {0, 1, 2} - {rank}
        assert torchs_state() == before
        assert not dist.is_initialized()

    run_processes(3, main)


@pytest.mark.parametrize("placement", ["shm", "threads"])
def test_it_is_numbered_freely_beside_a_default_group_and_outlives_it(store, placement):
    def main(rank):
        before = torchs_state()
        options = ringlet.Options(transport="tcp")
        group = ringlet.process_group(store(), 2 - rank, 3, options=options)
        assert torchs_state() == before
        assert {peer.transport for peer in ringlet.status(group).peers.values()} == {"tcp"}
        dist.broadcast(first := torch.tensor(rank), group=group, group_src=0)
        assert gradient_under_ddp(group, rank) == pytest.approx(2)
        dist.destroy_process_group()
        return first.item(), total(1, group)

    assert World(placement).run(3, main) == [(2, 3)] * 3


def test_what_needs_global_ranks_raises_as_the_manual_says(store):
    def main(rank):
        group, tensor = ringlet.process_group(store(), rank, 2), torch.tensor(rank)
        if rank == 1:
            return dist.send(tensor, group=group, group_dst=0)
        for call in (
            lambda: dist.broadcast(tensor, src=0, group=group),
            lambda: dist.recv(tensor, group=group, group_src=1),
            lambda: dist.P2POp(dist.isend, tensor, group=group, group_peer=1),
            lambda: dist.get_rank(group),
            lambda: dist.monitored_barrier(group),
            lambda: dist.destroy_process_group(group),
        ):
            with pytest.raises(ValueError, match=r"not registered|not (been )?initialized|Invalid"):
                call()
        assert tensor == 1

    run_processes(2, main)


def test_survivors_shrink_it_and_torch_still_knows_nothing(store):
    joined = FORK.Barrier(3)

    def main(rank):
        before = torchs_state()
        group = ringlet.process_group(store(), rank, 3)
        joined.wait()
        if rank == 0:
            die()
        with pytest.raises(ringlet.PeerLostError):
            total(1, group)
        group = ringlet.shrink(group)
        assert torchs_state() == before
        return group.rank(), total(rank, group), gradient_under_ddp(group, rank)

    assert run_processes(3, main, may_die=[0])[1:] == [(0, 3, 2.5), (1, 3, 2.5)]


def test_one_store_serves_group_after_group_with_newcomers_who_are_early(store):
    turn = FORK.Value("i", 1)

    def main(process):
        if process == 0:
            sums = []
            for _ in range(3):
                group = ringlet.process_group(store(), 0, 2)
                turn.value += 1
                sums.append(total(0, group))
            return sums
        eventually(lambda: turn.value >= process, 60)
        return total(process, ringlet.process_group(store(), 1, 2))

    assert run_processes(4, main) == [[1, 2, 3], 1, 2, 3]


def test_shutdown_tells_the_others_and_ends_its_calls(store):
    def main(rank):
        group = ringlet.process_group(store(), rank, 2)
        if rank == 1:
            group.shutdown()
        with pytest.raises([ringlet.PeerLostError, ringlet.AbortedError][rank]):
            total(1, group)

    run_processes(2, main)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"store": "127.0.0.1:29500"}, TypeError, "`store` is a str"),
        ({"rank": 2}, ValueError, "`rank` is 2"),
        ({"rank": -1}, ValueError, "`rank` is -1"),
        ({"size": 0}, ValueError, "`size`, 0"),
        ({"options": {}}, TypeError, "`options` is a dict"),
        ({"timeout": -1}, ValueError, "`timeout`"),
        ({"timeout": 0.2}, ringlet.PeerTimeoutError, "rank 1 never joined"),
    ],
)
def test_what_is_wrong_is_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        ringlet.process_group(**{"store": dist.HashStore(), "rank": 0, "size": 2} | arguments)

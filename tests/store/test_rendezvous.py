"""The ways into a job: `store=`, `ringlet://` and torchrun."""

import gc
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness import eventually
from store.support import HOST, LONG, SHORT, client, in_forks, server_process

BACKENDS = ["gloo", "ringlet"]


def sum_of_ranks(backend, rank, size, **how):
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=LONG, **how)
    del how
    gc.collect()
    total = torch.tensor([rank + 1])
    dist.all_reduce(total, group=dist.new_group())
    dist.barrier()
    dist.destroy_process_group()
    return total.item()


def meet(port, rank, size, timeout=LONG):
    url = f"ringlet://{HOST}:{port}?rank={rank}&world_size={size}"
    return next(dist.rendezvous(url, timeout=timeout))[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_group_forms_through_the_store(backend, port):
    def run(rank):
        return sum_of_ranks(backend, rank, 3, store=client(port, world_size=3, is_master=rank == 0))

    assert in_forks(run, range(3)) == [6] * 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_groups_form_one_after_another_through_the_url(backend, port):
    def run(rank):
        url = f"ringlet://{HOST}:{port}"
        return [sum_of_ranks(backend, rank, 3, init_method=url) for _ in range(4)]

    assert in_forks(run, range(3)) == [[6] * 4] * 3


def test_jobs_on_a_lasting_server_do_not_meet_each_others_remains():
    with server_process() as server:
        with pytest.raises(dist.DistStoreError, match="rank 0 did not come"):
            meet(server.port, 1, 2, SHORT)
        url = f"ringlet://{HOST}:{server.port}"
        for size, total in [(2, 3), (3, 6), (2, 3)]:

            def run(rank, size=size):
                return sum_of_ranks("gloo", rank, size, init_method=url)

            assert in_forks(run, range(size)) == [total] * size


def test_a_rank_that_reached_the_last_groups_server_tries_again(port, threads):
    last = client(port, is_master=True)
    follower = threads.submit(meet, port, 1, 2)
    last.wait(["ringlet/start"])
    del last
    leader = meet(port, 0, 2)
    leader.set("k", "v")
    assert follower.result().get("k") == b"v"


def test_every_rank_learns_who_is_missing(store, threads):
    follower = threads.submit(meet, store.port, 2, 4)
    store.wait(["ringlet/start"])
    leader = threads.submit(meet, store.port, 0, 4, timedelta(seconds=2))
    for rank in (leader, follower):
        with pytest.raises(dist.DistStoreError, match=r"2 of 4 ranks came \(missing: ranks 1, 3\)"):
            rank.result()


@pytest.mark.parametrize(
    ("ranks", "complaint"),
    [
        ([(0, 3), (1, 3), (1, 3)], "two processes both have rank 1, pid .* and pid "),
        ([(0, 2), (1, 3)], r"rank 1 \(pid .*\) has world_size 3, but rank 0 \(pid .*\) has 2"),
    ],
)
def test_ranks_that_contradict_each_other_are_told(store, threads, ranks, complaint):
    for rank in [threads.submit(meet, store.port, *numbers) for numbers in ranks]:
        with pytest.raises(dist.DistStoreError, match=complaint):
            rank.result()


def test_rank_and_size_default_to_the_environment(monkeypatch):
    url = f"ringlet://{HOST}:0"
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ValueError, match="or RANK set"):
        next(dist.rendezvous(url))
    monkeypatch.setenv("RANK", "0")
    assert next(dist.rendezvous(url))[1:] == (0, 1)
    with pytest.raises(ValueError, match="ringlet://HOST:PORT"):
        next(dist.rendezvous(f"ringlet://{HOST}"))


WORKER = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
dist.barrier()
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
if attempt == "0":
    sys.exit(1)
os.write(1, f"attempt {attempt} total {total.item()}\\n".encode())
dist.destroy_process_group()
"""


def test_torchrun_restarts_its_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("RINGLET_STORE_TOKEN", "open sesame")
    (tmp_path / "worker.py").write_text(WORKER)
    options = (
        f"--rdzv-backend ringlet --rdzv-endpoint {HOST}:0 --local-addr {HOST} "
        "--nproc-per-node 2 --max-restarts 1"
    )
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "worker.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["attempt 1 total 2.0"] * 2, result.stderr
    assert result.returncode == 0


def test_a_late_agent_joins_the_next_round_with_a_new_store(port, threads):
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    def agent():
        settings = {"local_addr": HOST, "last_call_timeout": 1, "join_timeout": 60}
        params = RendezvousParameters("ringlet", f"{HOST}:{port}", "job", 1, 2, **settings)
        return registry.get_rendezvous_handler(params)

    def meet_the_other(handler):
        """torch's agents poll once a second, so either can miss the other's last call."""
        while (info := handler.next_rendezvous()).world_size == 1:
            eventually(handler.num_nodes_waiting)
        return info

    first, second = agent(), agent()
    alone = first.next_rendezvous()
    client(alone.bootstrap_store_info.master_port).add("stale", 1)
    late = threads.submit(meet_the_other, second)
    eventually(first.num_nodes_waiting)
    both = [meet_the_other(first), late.result()]
    assert sorted((info.rank, info.world_size) for info in both) == [(0, 2), (1, 2)]
    assert both[0].bootstrap_store_info == both[1].bootstrap_store_info
    assert client(both[0].bootstrap_store_info.master_port).num_keys() == 0
    assert second.shutdown()
    assert first.shutdown()

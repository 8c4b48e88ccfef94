"""`run_elastic` goes on whoever is lost and wherever in a step, and takes ranks back."""

import os
import signal
import time

import pytest
import torch.distributed as dist

from elastic.job import Job
from harness import die, eventually
from hosts.conftest import network  # noqa: F401

LOOPBACK_TCP = {"RINGLET_TRANSPORT": "tcp"}


def at(when, action):
    """A hook that acts once for each of `when`, which holds (seat, step, place)."""

    def hook(job, *now):
        if now in when and job.once(now):
            action()

    return hook


@pytest.mark.parametrize(
    ("victim", "place", "how"),
    [
        (2, "before backward", {}),
        (1, "after the update", {"env": LOOPBACK_TCP}),
        (3, "at the end", {"commit_every": 1}),
        (0, "after the update", {"commit_every": 4, "store": "rank 0"}),
    ],
)
def test_the_final_state_is_that_of_an_undisturbed_run(victim, place, how):
    with Job(4, steps=20, hook=at([(victim, 10, place)], die), **how) as job:
        job.check({0, 1, 2, 3} - {victim})
        assert f"lost rank {victim}" in job.warnings()
        first_without = min(event["step"] for event in job.events() if event["size"] == 3)
        expected = {None: range(11), 1: [10], 4: [8]}[how.get("commit_every")]
        assert first_without in expected


def test_all_but_one_die_at_once_and_the_store_with_them():
    deaths = [(seat, 5, "after the update") for seat in (0, 1, 3)]
    with Job(4, steps=10, hook=at(deaths, die), store="rank 0") as job:
        job.check([2])


@pytest.mark.parametrize("store", ["own", "rank 0"])
def test_a_replacement_gets_the_state_from_a_peer(store):
    with Job(3, store=store) as job:
        for victim in (0, 2):
            job.await_size(3)
            job.kill(victim)
            job.await_size(2)
            job.start(victim)
        job.await_size(3)
        # Only processes that were given the state are left.
        job.kill(1)
        job.await_size(2)
        job.check([0, 2])
        assert "from step 0" not in job.warnings().rpartition("go on")[2]


@pytest.mark.parametrize("stage", ["Voter.vote", "State._transfer", "DefaultGroup.make"])
def test_another_dies_during_the_recovery(stage, monkeypatch):
    from ringlet._elastic import default_group, quorum, state

    name, method = stage.split(".")
    owner = (vars(quorum) | vars(state) | vars(default_group))[name]

    def hook(job, seat, step, place):
        if (seat, step) == (0, 3):
            monkeypatch.setattr(owner, method, lambda *_, **__: die())
        if (seat, step) == (3, 6):
            die()

    with Job(4, steps=12, hook=hook) as job:
        job.check([1, 2])


@pytest.mark.parametrize(("size", "late", "stops"), [(3, 0, False), (3, 2, True), (2, 0, True)])
def test_a_late_rank_is_left_behind_and_comes_back(size, late, stops):
    def hook(job, seat, step, place):
        if (seat, step, place) == (late, 5, "before backward") and job.once("late"):
            if stops:
                os.kill(os.getpid(), signal.SIGSTOP)
            eventually((job.folder / "once wake").exists, 60)

    with Job(size, hook=hook, timeout=1.5) as job:
        eventually((job.folder / "once late").exists)
        job.await_size(size - 1)
        job.once("wake")
        job.signal(late, signal.SIGCONT)
        job.await_size(size)
        job.check()


def test_a_rank_that_wakes_after_the_end_does_not_go_on_alone():
    def hook(job, seat, step, place):
        if (seat, step) == (2, 3):
            eventually((job.folder / "once wake").exists, 60)

    with Job(3, steps=6, hook=hook, timeout=1.5, store="rank 0") as job:
        job.check([0, 1])
        job.once("wake")
        assert job.outcome(2)["error"] == "SystemExit"
        assert "has finished without this process" in job.warnings()


def test_below_min_size_it_waits_and_says_so():
    with Job(3, min_size=2, timeout=1.5, join_timeout=3) as job:
        job.await_size(3)
        job.kill(0, 1)
        eventually(lambda: "1 of the 2 ranks that `min_size` asks for" in job.warnings())
        job.start(1)
        job.await_size(2)
        job.kill(2)
        outcome = job.outcome(1)
        assert outcome["error"] == "PeerTimeoutError"
        assert "min_size" in outcome["text"]
        assert all(event["size"] > 1 for event in job.events())


@pytest.mark.parametrize("placement", [[0, 1, 1], [0, 0, 1, 1]])
def test_one_side_of_a_split_goes_on_and_the_other_returns(network, placement):  # noqa: F811
    net = network(2)
    hosts, size = [net.hosts[host] for host in placement], len(placement)
    with Job(size, hosts=hosts, env={"RINGLET_HOST_TIMEOUT": "4s"}) as job:
        job.await_size(size)
        net.unplug(net.hosts[1])
        job.await_size(2)
        eventually(lambda: "has no majority" in job.warnings())
        # The majority, or on a tie the side that has the store.
        going_on = {event["seat"] for event in job.events() if event["size"] < size}
        assert going_on == ({1, 2} if size == 3 else {0, 1})
        net.plug(net.hosts[1])
        job.await_size(size)
        job.check()


def test_a_name_that_means_loopback_to_the_stores_host_serves_other_hosts(network):  # noqa: F811
    net = network(2)
    job = Job(2, steps=3, hosts=net.hosts, store="rank 0")
    job.address = "node0"
    with job:
        job.check()


def test_a_fault_in_a_subgroup_releases_the_ranks_outside_it():
    groups = {}

    def hook(job, seat, step, place):
        if place == "before backward":
            if dist.group.WORLD not in groups:
                groups[dist.group.WORLD] = dist.new_group([0, 1])
            if (seat, step) == (1, 4):
                die()
            if dist.get_rank() < 2:
                dist.barrier(groups[dist.group.WORLD])

    with Job(4, steps=8, hook=hook) as job:
        job.check([0, 2, 3])


def test_a_step_whose_error_was_caught_is_not_kept():
    def hook(job, seat, step, place):
        if (step, place) == (4, "at the end"):
            group = dist.new_group()
            if seat == 2:
                group.shutdown()
                time.sleep(0.5)
                die()
            try:
                dist.barrier(group)
            except RuntimeError:
                job.trainer.samples += 1

    with Job(3, steps=8, hook=hook, commit_every=1) as job:
        job.check([0, 1])

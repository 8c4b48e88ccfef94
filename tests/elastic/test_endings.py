"""What `run_elastic` refuses, and how a job ends other than by finishing."""

import os
import time
import traceback

import pytest
import torch
import torch.distributed as dist

import ringlet
from elastic.job import Job, launched
from harness import die, eventually


def test_an_exception_ends_the_job_with_its_traceback():
    def broken_hook(job, seat, step, place):
        if (seat, step) == (1, 3):
            raise RuntimeError("a bug of the user's")

    with Job(3, steps=10, hook=broken_hook) as job:
        outcomes = [job.outcome(seat) for seat in range(3)]
    assert outcomes[1]["error"] == "RuntimeError"
    for outcome in outcomes:
        assert "in broken_hook" in outcome["text"]
        assert "a bug of the user's" in outcome["text"]


def test_a_rank_that_waits_to_come_back_hears_of_the_exception():
    def hook(job, seat, step, place):
        if (seat, step) == (2, 3):
            eventually((job.folder / "once wake").exists, 60)
        if (seat, step) == (1, 5):
            raise KeyError("a bug of the user's")

    with Job(3, steps=10, hook=hook, timeout=1.5, store="rank 0") as job:
        assert job.outcome(1)["error"] == "KeyError"
        job.outcome(0)
        job.once("wake")
        assert job.outcome(2)["error"] == "AbortedError"


def test_a_mismatch_is_no_fault_to_ride_out():
    def hook(job, seat, step, place):
        dist.all_reduce(torch.ones(1 + ((seat, step) == (1, 2))))

    with Job(3, steps=10, hook=hook) as job:
        assert "MismatchError" in {job.outcome(seat)["error"] for seat in range(3)}
        assert max(event["step"] for event in job.events()) == 1


def test_a_step_that_always_times_out_ends_the_job():
    def train(run):
        for step in run.steps(5):
            if step == 2:
                dist.recv(torch.ones(1), 1 - dist.get_rank())

    def main(rank):
        with pytest.raises(ringlet.Error) as caught:
            ringlet.run_elastic(train, timeout=0.5, min_size=2, join_timeout=30)
        return f"{caught.value} {getattr(caught.value, '__notes__', '')}"

    assert all("step 2 has timed out 3 times" in text for text in launched(2, main))


def test_it_returns_the_result_and_leaves_a_group_that_works():
    def train(run):
        steps = list(run.steps(3))
        dist.all_reduce(total := torch.tensor(1), group=dist.new_group(backend="gloo"))
        return steps, run.step, int(total)

    def main(rank):
        assert ringlet.run_elastic(train) == ([0, 1, 2], 3, 2)
        assert dist.get_rank() == rank
        dist.barrier(dist.new_group(backend="gloo"))
        dist.destroy_process_group()
        with pytest.raises(ValueError, match="once in a job"):
            ringlet.run_elastic(train)

    launched(2, main)


def test_an_exception_is_not_ridden_out_after_its_rank_has_destroyed_the_group():
    def train(run):
        try:
            for step in run.steps(5):
                assert (dist.get_rank(), step) != (0, 2), "a bug of the user's"
                dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(0.3 * (os.environ["RANK"] == "0"))

    def main(rank):
        with pytest.raises((AssertionError, ringlet.AbortedError), match="a bug of the user's"):
            ringlet.run_elastic(train)

    launched(3, main)


def test_a_rank_that_exits_is_only_lost():
    def hook(job, seat, step, place):
        if (seat, step) == (0, 3):
            raise SystemExit(0)

    with Job(3, steps=6, hook=hook) as job:
        job.check([1, 2])


def test_all_hear_which_entry_a_rank_could_not_load():
    def main(rank):
        groups = [{"params": [torch.zeros(1)]} for _ in range(2 - rank)]
        with pytest.raises(ValueError if rank else ringlet.AbortedError) as caught:
            ringlet.run_elastic(lambda run: dist.barrier(), {"sgd": torch.optim.SGD(groups)})
        assert "`state['sgd']` could not load" in "".join(traceback.format_exception(caught.value))

    launched(2, main)


def test_a_replica_from_before_a_change_is_refused():
    model, replicas = torch.nn.Linear(1, 1), []

    def train(run):
        replicas.append(torch.nn.parallel.DistributedDataParallel(model))
        for step in run.steps(4):
            if (dist.get_rank(), step) == (1, 2):
                die()
            replicas[0](torch.ones(1)).backward()

    def main(rank):
        with pytest.raises(RuntimeError, match="make a new one"):
            ringlet.run_elastic(train, {"model": model})

    launched(2, main, may_die=[1])


def test_it_starts_only_when_all_have_come():
    def main(rank):
        time.sleep(0.2 * rank)
        with pytest.raises(ringlet.PeerTimeoutError) as caught:
            ringlet.run_elastic(pytest.fail, join_timeout=1.5)
        return str(caught.value)

    assert "rank 2 of the launcher's 3 did not come" in launched(3, main, only=2)[0]


@pytest.mark.parametrize("early", [False, True])
def test_sharded_state_is_refused_with_the_reason(early):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Linear(2, 2)

    def train(run):
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        run.steps(1)

    def main(rank):
        if early:
            dist.init_process_group("ringlet")
            fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match=r"state\['model'\].*DTensor.*take its shard"):
            ringlet.run_elastic(train, {"model": model})

    launched(1, main)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"state": {"epoch": 3}}, "cannot be restored in place"),
        ({"state": [torch.ones(1)]}, "pass a dict"),
        ({"min_size": 2}, "the launcher starts 1"),
        ({"min_size": 0}, "at least 1"),
        ({"commit_every": 0.5}, "whole number"),
        ({"timeout": 0}, "positive"),
        ({"train": lambda run: [run.steps(1), run.steps(1)]}, "call it once"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    def main(rank):
        with pytest.raises((TypeError, ValueError), match=words):
            ringlet.run_elastic(**{"train": pytest.fail} | arguments)

    launched(1, main)


def test_it_needs_a_launcher_and_no_default_group():
    def main(rank):
        dist.init_process_group("ringlet")
        with pytest.raises(ValueError, match="remove `init_process_group`"):
            ringlet.run_elastic(pytest.fail)
        del os.environ["RANK"]
        with pytest.raises(ValueError, match="ringlet run -n"):
            ringlet.run_elastic(pytest.fail)

    launched(1, main)


def test_under_a_secret_only_a_replacement_that_has_it_gets_in():
    ours = {"RINGLET_SECRET": "known to every rank", "RINGLET_TRANSPORT": "tcp"}
    with Job(3, env=ours, min_size=2) as job:
        job.await_size(3)
        job.kill(1)
        job.await_size(2)
        for job.env in [{}, {"RINGLET_SECRET": "known to one rank only"}]:
            job.start(1)
            refused = job.outcome(1)
            assert refused["error"] == "MismatchError"
            assert "RINGLET_SECRET" in refused["text"]
        job.env = ours
        job.start(1)
        job.await_size(3)
        job.check()

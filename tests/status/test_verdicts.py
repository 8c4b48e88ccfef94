"""`ringlet status` names the rank that a stuck job waits for, and says what it is doing."""

import ctypes
import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import FORK, World, logged_warnings
from status.job import Job


def load_batch():
    time.sleep(600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def all_but(culprit, action):
    def work(rank):
        action() if rank == culprit else dist.all_reduce(torch.ones(1))

    return work


def test_a_rank_that_is_asleep_in_the_users_code(hosts):
    with Job(hosts, all_but(2, load_batch)) as job:
        answer = job.verdict([2], held_up=3)
        text, culprit = job.text(on=3), answer["ranks"][2]
    place = f"test_verdicts.py:{load_batch.__code__.co_firstlineno + 1} in load_batch"
    headline, doing, *_ = text.splitlines()
    assert re.fullmatch(
        rf"rank 2 \({culprit['host']}, pid {job.pid(2)}\) holds up 3 ranks: "
        r'they have waited \d+\.\d s in all_reduce #2 of group "0"',
        headline,
    )
    assert doing == f"  it is in no call, and is running   {place}"
    assert re.search(r"^0, 1, 3 .* waiting +all_reduce #2 ", text, re.M)
    assert [(it["rank"], it["pid"]) for it in answer["ranks"]] == [
        (r, job.pid(r)) for r in range(4)
    ]
    assert (culprit["call"], culprit["stack"][-1]["function"]) == (None, "load_batch")
    assert (answer["ranks"][0]["call"]["name"], answer["stragglers"]) == ("all_reduce", [])


@pytest.mark.parametrize(
    ("action", "state", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), "stopped", "its process is stopped"),
        (hold_the_gil, "holds the GIL", "its GIL is held"),
    ],
)
def test_a_rank_whose_stack_cannot_be_had_hides_no_other(hosts, action, state, words):
    with Job(hosts, all_but(1, action)) as job:
        # Asked by its pid, and so on its own host.
        answer = job.verdict([1], held_up=3, on=1)
    assert [rank["state"] for rank in answer["ranks"]] == ["waiting", state, "waiting", "waiting"]
    assert [bool(rank["stack"]) for rank in answer["ranks"]] == [True, False, True, True]
    assert words in answer["verdict"][0][1]


@pytest.mark.parametrize("is_needed", [True, False])
def test_a_rank_that_is_dead(hosts, is_needed):
    with Job(hosts, all_but(2, load_batch) if is_needed else lambda rank: None) as job:
        job.processes[2].kill()
        answer = job.answer(lambda it: it["culprits"] == [2] and bool(it["error"]) == is_needed)
    assert answer["ranks"][2]["state"] == "ended"
    assert re.match(r"rank 2 \(.*\) (has ended|holds up)", answer["verdict"][0][0])


def test_a_job_that_has_gone_on_without_a_rank_has_no_culprit():
    def work(rank):
        os.kill(os.getpid(), signal.SIGKILL) if rank == 2 else None
        with pytest.raises(ringlet.PeerLostError):
            dist.barrier()
        dist.barrier(ringlet.shrink())

    with Job([None] * 3, work) as job:
        assert job.result(0) is job.result(1) is None
        answer = job.answer()
    assert (answer["culprits"], answer["error"], answer["ranks"][2]["state"]) == ([], None, "ended")


def test_a_silent_host_is_named_and_asking_does_not_condemn_it(network):
    net, go = network(2), FORK.Event()

    def work(rank):
        go.wait()
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    with Job(net.hosts, work, RINGLET_HOST_TIMEOUT="3s") as job:
        net.unplug(net.hosts[1])
        job.answer(lambda answer: answer["ranks"][1]["state"] == "silent")
        assert "there is no answer from rank 1" in job.text()
        net.plug(net.hosts[1])
        job.answer(lambda answer: answer["ranks"][1]["state"] == "running")
        go.set()
        assert [job.result(rank) for rank in (0, 1)] == [2, 2]


def test_a_chain_of_waits_across_groups_and_messages(hosts):
    def work(rank):
        first, second = dist.new_group([0, 1]), dist.new_group([2, 3])
        match rank:
            case 0:
                dist.barrier(first)
            case 1:
                dist.recv(torch.ones(1), 2)
            case 2:
                dist.all_reduce(torch.ones(1), group=second, async_op=True).wait()
        load_batch()

    with Job(hosts, work) as job:
        [lines] = job.verdict([3], held_up=3)["verdict"]
    assert "holds up 3 ranks" in lines[0]
    assert "load_batch" in lines[1]
    assert re.search(r'rank 1 has waited .* for rank 2 .* in group "0": recv', "\n".join(lines))


def test_a_rank_that_does_not_make_a_group(hosts):
    with Job(hosts, lambda rank: load_batch() if rank == 2 else dist.new_group()) as job:
        [lines] = job.verdict([2], held_up=3)["verdict"]
    assert "rank 2 has not made this group" in lines[-1]


def test_the_error_names_the_members_and_its_verdict_the_rank_behind_them():
    def work(rank):
        pair = dist.new_group([1, 2], timedelta(seconds=60))
        load_batch() if rank == 2 else dist.barrier(pair if rank == 1 else None)

    with Job([None] * 3, work, timeout=1) as job:
        error = job.result(0)
    assert error.ranks == [1, 2]
    assert re.search(r"\n  rank 2 \(.*\) holds up 2 ranks", str(error))


def test_a_deadlock(hosts):
    def work(rank):
        pair = dist.new_group([1, 2])
        if rank == 1:
            dist.broadcast(torch.ones(1), 2, pair)
        if rank == 2:
            dist.recv(torch.ones(1), 1)
        dist.barrier()

    with Job(hosts, work) as job:
        answer = job.verdict([1, 2], held_up=4)
    [(headline, *cycle)] = answer["verdict"]
    assert answer["deadlock"]
    assert headline.startswith("deadlock: ranks 1, 2 wait for each other, which holds up 4 ranks")
    assert re.match(r"rank 1 .* for rank 2 .*: broadcast #1, at test_verdicts.py:\d+", cycle[0])
    assert re.match(r"rank 2 .* for rank 1 .*: recv, at ", cycle[1])


def test_a_deadlock_of_messages_shows_their_tags():
    def work(rank):
        (dist.recv if rank else dist.send)(torch.ones(1 << 16), 1 - rank, tag=5 + rank)

    with Job([None] * 2, work) as job:
        [(_, sender, receiver)] = job.verdict([0, 1], held_up=2)["verdict"]
    assert ": send with tag 5, at " in sender
    assert ": recv with tag 6, at " in receiver


def test_a_straggler_is_named_and_not_the_rank_that_waits_for_it(hosts):
    logged = FORK.Event()

    def work(rank):
        pair = dist.new_group([1, 2])
        with logged_warnings() as lines:
            # Long enough after the first line for a second.
            stop, logged_at = torch.zeros(1), None
            while not stop:
                time.sleep(0.02 + 0.03 * (rank == 2))
                if rank in (1, 2):
                    dist.barrier(pair)
                logged_at = logged_at or (time.monotonic() if lines else None)
                stop += bool(logged_at and time.monotonic() > logged_at + 2.5 and logged.is_set())
                dist.all_reduce(stop)
        return lines

    with Job(hosts, work, RINGLET_WARN_AFTER="4s") as job:
        time.sleep(2)
        answer = job.answer(lambda answer: answer["stragglers"] == [2], on=3)
        logged.set()
        [line] = [line for rank in range(4) for line in job.result(rank)]
    assert answer["culprits"] == []
    assert 0.01 < answer["ranks"][2]["straggles"]["seconds"] < 1
    for text in (line, answer["verdict"][0][0]):
        assert re.match(r"rank 2 .* is a straggler: it comes last by \d+ ms, which has cost", text)


@pytest.mark.parametrize(("placement", "size"), [("mixed", 3), ("threads", 3), ("shm", 20)])
def test_the_warning_and_the_timeout_carry_the_verdict(placement, size):
    def main(rank):
        dist.barrier()
        if rank == size - 1:
            return linger()
        dist.group.WORLD.set_timeout(timedelta(seconds=3.5))
        with logged_warnings() as lines, pytest.raises(ringlet.PeerTimeoutError) as caught:
            dist.barrier()
        assert caught.value.ranks == [size - 1]
        return [*lines, str(caught.value)]

    def linger():
        while not ringlet.status().error:
            time.sleep(0.1)

    texts = World(placement).run(size, main, options=ringlet.Options(warn_after="2s"))[0]
    assert len(texts) > 1
    for text in texts:
        assert re.search(rf"rank {size - 1} \(.*\) holds up {size - 1} ranks", text), text
        assert re.search(r"is running   test_verdicts.py:\d+ in linger", text), text

"""What a rank does under chaos: random calls whose answers are checked, until one fails."""

import os
import random
import time
from dataclasses import dataclass

import numpy as np

import ringlet

COUNTS = [1, 100, 5_000, 300_000]


@dataclass
class Outcome:
    """`error` is the name of the exception, or None if the rank was told to finish."""

    error: str | None = None
    ranks: list | None = None
    text: str = ""
    failed_at: float = 0.0
    survivors: list | None = None
    shrink_seconds: float = 0.0
    leak: str = ""


class WrongValueError(Exception):
    pass


def expect(got, expected):
    if not np.array_equal(got, expected):
        raise WrongValueError(f"{got} in place of {expected}")


def shared(values):
    array = ringlet.empty(values.shape, values.dtype)
    array[...] = values
    return array


def step(group, rng, is_odd):
    """One call. Rank r's part for rank d is `ramp + 100 r + d`. An odd rank passes one too many."""
    rank, size = group.rank, group.size
    count, root = rng.choice(COUNTS) + is_odd, rng.randrange(size)
    ramp = np.arange(count, dtype=np.int32) + rng.randrange(1000)
    ranks = np.arange(size, dtype=np.int32)[:, None]
    place = rng.choice([shared, np.asarray])
    own, whole = place(ramp + 100 * rank), np.zeros((size, count), np.int32)
    total = size * ramp + 100 * int(ranks.sum())
    asynchronous = rng.random() < 0.3

    def call(method, *args):
        if work := method(*args, async_op=asynchronous):
            work.wait()

    match rng.randrange(6):
        case 0:
            call(group.all_reduce, own)
            expect(own, total)
        case 1:
            call(group.broadcast, own, root)
            expect(own, ramp + 100 * root)
        case 2:
            call(group.all_gather, whole, own)
            expect(whole, ramp + 100 * ranks)
        case 3:
            call(group.reduce_scatter, own, place(own + ranks))
            expect(own, total + size * rank)
        case 4:
            call(group.all_to_all, whole, place(own + ranks))
            expect(whole, ramp + 100 * ranks + rank)
        case 5:
            call(group.reduce, own, root)
            expect(own, total if rank == root else ramp + 100 * rank)
    if rng.random() < 0.3:
        sending = group.send(place(ramp + rank), (rank + 1) % size, async_op=True)
        group.recv(own, (rank - 1) % size)
        sending.wait()
        expect(own, ramp + (rank - 1) % size)


def holdings():
    return {name: len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")}


def live(trial, rank, address, started, finish):
    """Be `rank` in `trial`. Releases `started` once connected, and ends once `finish` is set."""
    # The first shared array takes a descriptor for good.
    ringlet.empty(1, np.int32)
    before, outcome = holdings(), Outcome()
    lanes = {"threads": 2 + rank % 2, "slot_size": "32K"} if trial.seed % 3 == 0 else {}
    options = ringlet.Options(host_timeout=trial.host_timeout, **lanes)
    with ringlet.connect(rank=rank, size=trial.size, address=address, options=options) as group:
        group.barrier()
        group._comm.set_timeout(trial.timeout)
        started.release()
        try:
            work_until_told(trial, group, finish)
        except ringlet.Error as error:
            outcome = Outcome(type(error).__name__, error.ranks, str(error), time.monotonic())
            if isinstance(error, ringlet.PeerLostError):
                outcome.survivors = carry_on(group)
                outcome.shrink_seconds = time.monotonic() - outcome.failed_at
    # A thread that has been joined stays listed for a moment.
    deadline = time.monotonic() + 5
    while (after := holdings()) != before and time.monotonic() < deadline:
        time.sleep(0.01)
    outcome.leak = "" if after == before else f"held {before}, and now {after}"
    return outcome


def work_until_told(trial, group, finish):
    rng, told = random.Random(trial.seed), np.zeros(1, np.int32)
    number = 0
    while not told[0]:
        step(group, rng, trial.is_odd(group.rank, number))
        number += 1
        # Leaves the cores to other trials, and varies who comes first.
        time.sleep(random.random() * 0.01)
        told[0] = finish.value
        group.all_reduce(told, "max")


def carry_on(group):
    """The ranks that go on with this one, or None if it may not."""
    try:
        with ringlet.shrink(group) as survivors:
            members = np.zeros(survivors.size, np.int64)
            survivors.all_gather(members, np.array([group.rank]))
            return members.tolist()
    except ringlet.PeerLostError:
        return None

"""A random program, which is the same on every rank since it is drawn from a seed.

Each thread has groups of its own and one list of steps for all ranks. A rank takes its part of
the steps in that order, so no program can deadlock, however the calls are waited for.
"""

import random
from dataclasses import dataclass

HOSTS = 3
USERS = (0, 0, 0, 1001, 1002)
COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_single", "gather", "scatter"),
    *("reduce_scatter", "reduce_scatter_single", "all_to_all", "all_to_all_single", "barrier"),
)


@dataclass(frozen=True)
class Place:
    host: int
    has_own_pids: bool
    user: int


@dataclass(frozen=True)
class Step:
    number: int
    group: int
    call: str
    dtype: str
    op: str
    count: int
    """The most elements in a part. Uneven calls draw each part's from `number`."""
    root: int
    """Of a message, the sender. As `peer`, it is a rank of the group."""
    peer: int
    tag: int


@dataclass(frozen=True)
class Program:
    seed: int
    places: list[Place]
    groups: list[list[int]]
    """The first is the default group."""
    threads: list[list[Step]]
    slot_size: str
    shared: float
    """The share of the tensors that come from `ringlet.empty`."""

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        size, hosts = rng.randint(2, 7), rng.randint(1, HOSTS)
        users = USERS if rng.random() < 0.5 else USERS[:1]
        places = [
            Place(rng.randrange(hosts), rng.random() < 0.4, rng.choice(users)) for _ in range(size)
        ]
        groups = [list(range(size))]
        for _ in range(rng.randint(1, 4)):
            groups.append(sorted(rng.sample(range(size), rng.randint(1, size))))
        threads = [[], []]
        for number in range(rng.randint(10, 40)):
            group = rng.randrange(len(groups))
            threads[group % 2].append(_draw_step(rng, number, group, len(groups[group])))
        slot_size, shared = rng.choice(["", "", "2K", "16K", "64K"]), rng.choice([0, 0.5, 1])
        return cls(seed, places, groups, threads, slot_size, shared)


def _draw_step(rng, number, group, size):
    is_message = size > 1 and rng.random() < 0.35
    root, peer = rng.sample(range(size), 2) if size > 1 else (0, 0)
    # Messages with one tag keep their order. One from any source has a tag to itself.
    call, tag = rng.choice([("message", rng.randrange(2)), ("any_source", 2 + number)])
    return Step(
        number,
        group,
        call if is_message else rng.choice(COLLECTIVES),
        rng.choice(["float32", "float32", "float64", "bfloat16", "int64", "uint8"]),
        rng.choice(["SUM", "SUM", "MIN", "MAX"]),
        int(2 ** rng.uniform(0, rng.choice([6, 12, 17]))) - (rng.random() < 0.05),
        root,
        peer,
        tag,
    )

"""The quorum rule, on seeded histories of kills, restarts, splits and votes that fail midway.

Groups come together at random, since the rule has to hold however they do.
"""

import itertools
import random

import pytest

from ringlet._elastic.quorum import Member, View, Voter


class Store:
    def __init__(self, identity):
        self.identity, self.view, self.ties = identity, None, {}


class Process:
    """Also its voter's witness and detector."""

    def __init__(self, world, seat):
        self.world, self.member = world, Member(seat, f"process {next(world.serials)}")
        self.voter = Voter(self.member, world.size, self, self.have_ended)
        self.identity, self.has_state, self.is_stale = "", False, False

    def store(self):
        world = self.world
        if world.store is None or world.sides[self.member.seat] != world.sides[0]:
            raise ConnectionError("no store")
        self.identity = world.store.identity
        return world.store

    def record(self, view):
        store = self.store()
        if store.view is None or store.view.number <= view.number:
            store.view = view

    def newest_view(self):
        return self.store().view

    def break_tie(self, view, member):
        named = self.store().ties.setdefault(view.id, member)
        return named if self.identity == view.witness else None

    def have_ended(self, members):
        world, side = self.world, self.world.sides[self.member.seat]
        return all(it in world.dead and world.sides[it.seat] == side for it in members)


class World:
    def __init__(self, seed, size):
        self.rng, self.size, self.serials = random.Random(seed), size, itertools.count()
        self.sides, self.dead, self.store = [0] * size, set(), Store("first")
        self.seats = {seat: Process(self, seat) for seat in range(size)}
        self.formed = []

    def some(self, things):
        """Few, about half, or nearly all."""
        share = self.rng.choice([0.1, 0.5, 0.5, 0.9])
        count = min(len(things), max(1, round(share * len(things))))
        return self.rng.sample(sorted(things), count)

    def disturb(self):
        match self.rng.choice(["kill", "restart", "restart", "split", "heal", "store"]):
            case "kill":
                self.dead |= {self.seats.pop(seat).member for seat in self.some(self.seats)}
            case "restart":
                self.restart(self.some(set(range(self.size)) - self.seats.keys()))
            case "split":
                cut = set(self.some(range(self.size)))
                self.sides = [seat in cut for seat in range(self.size)]
            case "heal":
                self.sides = [0] * self.size
            case "store":
                self.store = None if self.store else Store(f"store {next(self.serials)}")

    def restart(self, seats):
        self.seats |= {seat: Process(self, seat) for seat in seats}

    def candidates(self):
        """Disjoint groups, each on one side of any split."""
        for side in set(self.sides):
            here = {seat for seat in self.seats if self.sides[seat] == side}
            first = here if self.rng.random() < 0.5 else set(self.some(here))
            yield from (sorted(seats) for seats in (first, here - first) if seats)

    def vote(self, seats, fails_at=None):
        """Exchange `fails_at` reaches only some ranks, and none that follows reaches any."""
        group = [self.seats[seat] for seat in seats]
        votes = [
            it.voter.vote(rank, has_state=it.has_state, is_stale=it.is_stale)
            for rank, it in enumerate(group)
        ]
        parts, verdicts = [next(vote) for vote in votes], []
        for exchange in itertools.count():
            reached = self.some(range(len(group))) if exchange == fails_at else range(len(group))
            gathered, parts = parts, []
            for rank in reached:
                try:
                    parts.append(votes[rank].send(gathered))
                except StopIteration as end:
                    verdicts.append(end.value)
            if verdicts or exchange == fails_at:
                break
        if verdicts and isinstance(view := verdicts[0], View):
            self.note(view, group)
            # The state moves once all have formed the view, and that may fail too.
            for process in group if len(verdicts) == len(group) else ():
                process.has_state |= fails_at is None or self.rng.random() < 0.5
        return verdicts

    def note(self, view, group):
        if self.formed:
            last, members = self.formed[-1], set(view.members)
            assert members & set(last.members) or set(last.members) <= self.dead, "two jobs"
            assert view.number > last.number or set(last.members) <= self.dead
        self.formed.append(view)
        # To be left behind takes a timeout, or the like.
        for process in self.seats.values():
            process.is_stale = True
        for process in group:
            process.is_stale = self.rng.random() < 0.02 / len(group)


def check_a_history(seed, size, rounds):
    world = World(seed, size)
    assert isinstance(world.vote(range(size))[0], View)
    for _ in range(rounds):
        world.disturb()
        for seats in list(world.candidates()):
            world.vote(seats, world.rng.choice([None, None, None, None, 3, 4, 5, 6, 7]))
    count = len(world.formed)
    # Once all is mended the job goes on.
    world.sides, world.store = [0] * size, world.store or Store("last")
    world.restart(set(range(size)) - world.seats.keys())
    verdicts = world.vote(range(size))
    assert verdicts == [world.formed[-1]] * size
    return count


@pytest.mark.parametrize("size", [2, 3, 4, 6])
def test_no_history_gives_two_jobs(size):
    assert sum(check_a_history(seed, size, rounds=30) for seed in range(400)) > 1000


def test_no_history_of_a_thousand_ranks_does():
    assert sum(check_a_history(seed, 1000, rounds=25) for seed in range(4)) > 10


@pytest.mark.parametrize(("store", "winners"), [(True, 1), (False, 0)])
def test_of_two_halves_the_store_lets_one_go_on(store, winners):
    world = World(0, 4)
    world.vote(range(4))
    world.store = world.store if store else Store("restarted")
    verdicts = [world.vote(half)[0] for half in ([2, 3], [0, 1])]
    assert sum(isinstance(verdict, View) for verdict in verdicts) == winners


def test_a_view_is_numbered_after_those_that_only_the_store_knows_of():
    world = World(0, 3)
    world.vote(range(3))
    world.seats[1].store()
    world.seats[1].record(second := world.vote([1, 2])[0])
    world.dead |= {world.seats.pop(seat).member for seat in (1, 2)}
    assert world.vote([0])[0].number > second.number


@pytest.mark.parametrize("is_stale", [False, True])
def test_the_last_survivor_needs_the_store_only_if_it_may_have_been_left_behind(is_stale):
    world = World(0, 4)
    world.vote(range(4))
    world.dead |= {world.seats.pop(seat).member for seat in (0, 1, 2)}
    world.store, world.seats[3].is_stale = None, is_stale
    assert isinstance(world.vote([3])[0], str if is_stale else View)

"""Whether a group of processes may go on as the job. It owns no socket or clock.

This is dynamic voting. However a group came together, it may go on only with a quorum of the newest
view that any of its ranks saw formed, and of every later one that any of them attempted.

Steps: all report the views that they know; rank 0 fetches those that it lacks, and decides. The
  members of those views record the new one as attempted; then the store does, and then any
  newcomers; after a barrier all record it as formed.
Cost: five exchanges, or seven with newcomers, in which only rank 0 reads what the others say.
Safe: a view forms only after all its members have recorded the attempt, and any two quorums of a
  view share a member. So whoever follows a view knows of every other that may have. Where a quorum
  is less than half, since the rest have ended, the store stands in for what they knew: it has
  recorded every view that let a newcomer in.
"""

import secrets
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ringlet._core import name_ranks

UNRECORDED = "the job's store has gone, and nobody is let in without it"
"""A refusal after which those who were members may try again, without the newcomers."""


class Member(NamedTuple):
    seat: int
    """The rank that its launcher gave it."""
    handle: str


@dataclass(frozen=True)
class View:
    """The job's members from one change to the next, in the order of their ranks."""

    number: int
    id: str
    witness: str
    """The identity of the store that may break a tie among them."""
    members: tuple[Member, ...]


class Witness(Protocol):
    """The job's store. Its methods raise OSError if it does not answer."""

    identity: str
    """As of its last answer. A store that is restarted has another."""

    def record(self, view: View) -> None:
        """Unless it has a newer one."""

    def newest_view(self) -> View | None: ...

    def break_tie(self, view: View, member: Member) -> Member | None:
        """The first member that was named for `view`, if this store is its witness."""


class Detector(Protocol):
    def __call__(self, members: Sequence[Member]) -> bool:
        """Whether the processes of all are known to have ended."""


class _Report(NamedTuple):
    member: Member
    formed: tuple[int, str] | None
    attempts: list[tuple[int, str]]
    has_state: bool
    is_stale: bool


class _Proposal(NamedTuple):
    view: View
    newcomers: set[Member]
    """Those that are in none of the views that it follows."""


class Voter:
    """One process's part, for as long as it lives."""

    def __init__(self, me: Member, seats: int, witness: Witness, have_ended: Detector) -> None:
        self._me, self._seats, self._witness, self._have_ended = me, seats, witness, have_ended
        self.formed: View | None = None
        self._attempts: list[View] = []

    def vote(
        self, rank: int, *, has_state: bool, is_stale: bool
    ) -> Generator[Any, list[Any], View | str]:
        """Yields this rank's part of each all-gather. Returns the new view, or why there is none.

        `is_stale` says that the others may have left this process behind without its knowing.
        """
        known = {view.id: view for view in (self.formed, *self._attempts) if view}
        formed = (self.formed.number, self.formed.id) if self.formed else None
        attempts = [(view.number, view.id) for view in self._attempts]
        reports = yield _Report(self._me, formed, attempts, has_state, is_stale and bool(known))
        holders = (yield _holders(reports) if rank == 0 else None)[0]
        parts = yield [known[view] for view, holder in holders.items() if holder == rank]
        views = [view for part in parts for view in part] if rank == 0 else []
        proposal: _Proposal | str = (yield self._decide(reports, views) if rank == 0 else None)[0]
        if isinstance(proposal, str):
            return proposal
        view, newcomers = proposal
        if self._me not in newcomers:
            self._attempts.append(view)
        yield None
        if newcomers:
            if not (yield rank == 0 and self._record(view))[0]:
                self._attempts = [attempt for attempt in self._attempts if attempt is not view]
                return UNRECORDED
            if self._me in newcomers:
                self._attempts.append(view)
            yield None
        self.formed, self._attempts = view, []
        return view

    def _record(self, view: View) -> bool:
        try:
            self._witness.record(view)
        except OSError:
            return False
        return True

    def _decide(self, reports: list[_Report], views: list[View]) -> _Proposal | str:
        members = tuple(report.member for report in reports)
        here = set(members)
        vacant = sorted(set(range(self._seats)) - {member.seat for member in members})
        # One of the absent may hold the state, which a start from step 0 would replace.
        if vacant and not any(report.has_state for report in reports):
            return f"no rank here has the job's state, and the launcher's {name_ranks(vacant)} may"
        # With every seat here, no process is left to be a job that these know nothing of.
        needs_store = bool(vacant) and any(report.is_stale for report in reports)
        earlier = list(views)
        try:
            for view in views:
                if not self._has_quorum(here, view, needs_store, earlier):
                    absent = name_ranks([member.seat for member in set(view.members) - here])
                    return f"it has no majority without the launcher's {absent}, perhaps alive"
            # A store may have served an earlier job.
            earlier += [] if views else filter(None, [self._witness.newest_view()])
        except OSError as error:
            return f"it has no majority, and the store cannot stand in: {error}"
        number = max((view.number for view in earlier), default=0) + 1
        proposed = View(number, secrets.token_hex(8), self._witness.identity, members)
        return _Proposal(proposed, here.difference(*(view.members for view in views)))

    def _has_quorum(
        self, here: set[Member], view: View, needs_store: bool, seen: list[View]
    ) -> bool:
        """Adds to `seen` the views that it learns of."""
        present = [member for member in view.members if member in here]
        absent = [member for member in view.members if member not in here]
        if len(present) > len(absent):
            return True
        if self._have_ended(absent):
            return self._has_no_successor(here, view, needs_store, seen)
        return len(present) == len(absent) and self._witness.break_tie(view, present[0]) in here

    def _has_no_successor(
        self, here: set[Member], view: View, needs_store: bool, seen: list[View]
    ) -> bool:
        """Before they ended, the others may have gone on and let newcomers in."""
        try:
            newest = self._witness.newest_view()
        except OSError:
            if needs_store:
                raise
            return True
        if newest is not None and newest.number >= view.number and newest.id != view.id:
            seen.append(newest)
            return self._has_quorum(here, newest, needs_store, seen)
        return not needs_store or self._witness.identity == view.witness


def _holders(reports: list[_Report]) -> dict[str, int]:
    """For each view that counts, the first rank that knows it."""
    newest = max((report.formed for report in reports if report.formed), default=(0, ""))
    holders: dict[str, int] = {}
    for rank, report in enumerate(reports):
        later = [attempt for attempt in report.attempts if attempt[0] > newest[0]]
        for _, view in later + [newest] * (report.formed == newest):
            holders.setdefault(view, rank)
    return holders

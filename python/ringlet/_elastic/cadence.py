"""When the ranks check in with each other between steps, and whose turn it is to commit.

One rank at a time makes the copy, so the job waits for one copy and not for several that compete
for the memory's bandwidth. If that rank dies, the copy before it is another's.
"""

import time
from typing import NamedTuple

import numpy as np

from ringlet import _core

_COMMIT_SHARE = 0.025
"""Of the job's time."""
_CHECK_INTERVAL = 0.05
"""Steps that are shorter than this do not each have a check."""


class Check(NamedTuple):
    has_newcomers: bool
    is_turn_to_commit: bool


class Cadence:
    """For one view. All ranks decide alike, from the largest of what they have measured."""

    def __init__(self, comm: _core.Communicator, view: int) -> None:
        self._group, self._rank, self._size = _core.ArrayApi(comm), comm.rank, comm.size
        self._turn = view
        self._stride = self._steps_left = 1
        self._checked_at = self._committed_at = time.monotonic()
        self.commit_time = 0.0
        """The rank whose turn it was sets this."""

    def is_check_due(self) -> bool:
        """Call it once a step."""
        self._steps_left -= 1
        return self._steps_left == 0

    def check(self, has_newcomers: bool, is_accumulating: bool) -> Check:
        now = time.monotonic()
        times = now - self._checked_at, now - self._committed_at, self.commit_time
        own = has_newcomers, is_accumulating, *times
        self._group.all_reduce(largest := np.array(own, np.float64), "max")
        has_newcomers, is_accumulating, since_check, since_commit, commit_time = largest.tolist()
        if is_accumulating:
            self._steps_left = 1
            return Check(False, False)
        fitting = int(self._stride * _CHECK_INTERVAL / max(since_check, 1e-9))
        self._stride = self._steps_left = max(1, min(fitting, 2 * self._stride))
        self._checked_at = time.monotonic()
        if commit_time > _COMMIT_SHARE * since_commit:
            return Check(bool(has_newcomers), False)
        self._turn += 1
        self._committed_at, self.commit_time = self._checked_at, 0.0
        return Check(bool(has_newcomers), self._turn % self._size == self._rank)

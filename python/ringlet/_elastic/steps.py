"""What `train` is given, and what happens between two of its steps."""

import operator
import time
from collections.abc import Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ringlet._elastic.cadence import Cadence
from ringlet._elastic.gradients import Gradients
from ringlet._elastic.membership import Membership
from ringlet._elastic.state import Position, State


class MembersChanged(BaseException):
    """Unwinds `train` between two steps. No `except Exception` there can hold it up."""


class ElasticRun:
    """What `train` is given, for as long as the members stay the same."""

    __module__ = "ringlet"

    def __init__(
        self, membership: Membership, state: State, step: int, commit_every: int | None
    ) -> None:
        self._membership, self._state, self._commit_every = membership, state, commit_every
        self._comm, self._view = membership.comm, membership.view.number
        self._step = step
        self._has_begun = self._has_changed = False
        # What `train` makes before its loop, DDP above all, must be as it was the first time.
        self._flags = state.flags()
        state.set_flags(state.initial_flags)
        self._gradients = Gradients(state)
        self._hook = register_optimizer_step_post_hook(self._gradients.note_update)

    @property
    def step(self) -> int:
        """The first step that is not in the state."""
        return self._step

    def steps(self, total: int) -> Iterator[int]:
        """The steps from `step` to below `total`. Each must leave `state` alike on all ranks."""
        total = read_count("total", total, least=0)
        if self._has_begun:
            raise ValueError(
                "`run.steps` counts the whole job, so call it once; take the epoch from the step"
            )
        self._has_begun = True
        self._state.check()
        return self._count_to(total)

    def _count_to(self, total: int) -> Iterator[int]:
        cadence, is_commit_due = Cadence(self._comm, self._view), False
        if self._step:
            self._state.set_flags(self._flags)
        self._gradients.begin()
        while self._step < total:
            yield self._step
            self._step += 1
            is_accumulating = self._gradients.end_step()
            is_commit_due |= bool(self._commit_every and self._step % self._commit_every == 0)
            if self._step == total or (is_commit_due and not is_accumulating):
                self._commit()
                is_commit_due = False
            if self._step < total and cadence.is_check_due():
                self._check(cadence, is_accumulating)

    def _check(self, cadence: Cadence, is_accumulating: bool) -> None:
        self._raise_fault()
        has_newcomers = self._membership.has_newcomers()
        has_newcomers, is_turn_to_commit = cadence.check(has_newcomers, is_accumulating)
        self._membership.note_contact()
        if has_newcomers and self._membership.admit():
            self._state.live = self._sound_position()
            self._has_changed = True
            raise MembersChanged
        if is_turn_to_commit and not self._commit_every:
            cadence.commit_time = self._commit()

    def _commit(self) -> float:
        """Returns what the copy cost. While it had no core, another rank was making progress."""
        clock = time.monotonic if _uses_gpu() else time.thread_time
        position, began = self._sound_position(), clock()
        self._state.commit(position)
        return clock() - began

    def _sound_position(self) -> Position:
        """A call may have failed unseen: on a GPU, or under the user's `except`."""
        if _uses_gpu():
            torch.cuda.synchronize()
        self._raise_fault()
        return Position(self._view, self._step)

    def _raise_fault(self) -> None:
        for fault in self._comm.faults():
            raise fault


def _uses_gpu() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def read_count(name: str, value: int, *, least: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` is {value!r}, but must be a whole number") from None
    if count < least:
        raise ValueError(f"`{name}` is {count}, but must be at least {least}")
    return count

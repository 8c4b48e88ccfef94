"""How processes that are not in the job get in.

A process that admits others opens a list at its handle, and the job's store says where that is. It
is rank 0 of the running job; or, while there is none, a convener whom the waiting processes choose
among themselves. A process enters its name, and polls for the members of the meeting.

None of this has to be right for the job to be: whoever meets must still find a quorum.
"""

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from ringlet import _core
from ringlet._elastic.job_store import JobStore, Outcome, read
from ringlet._elastic.quorum import Member
from ringlet._torch.frontend import make_error
from ringlet._torch.handles import OTHER_SECRET, Handle, OtherSecretError

_T = TypeVar("_T")

_POLL_INTERVAL = 0.05
_RENEWAL_INTERVAL = 2.0
"""A name is struck off if its process does not answer, so a process enters it again and again."""
_SETTLING_TIME = 0.3
"""How long a convener waits for more, if it has enough but not all."""
_ASKED_AT_ONCE = 32
_OWN_ANSWER_TIME = 300.0
# At a process's own handle: the list that it keeps, the one that it is on, and word of the end.
_OPEN, _LISTED, _OUTCOME = "open", "listed", "outcome"


class Invitation(NamedTuple):
    meeting: str
    members: list[Member]


class _List(NamedTuple):
    keeper: str
    name: str


def handle_of(text: str) -> Handle:
    if (handle := Handle.parse(text)) is None:
        raise ValueError("the job's store holds a handle that is not ringlet's; check MASTER_PORT")
    return handle


def ask_each(handles: Sequence[str], ask: Callable[[Handle], _T]) -> list[_T]:
    """Side by side, since each that is silent takes a second."""
    with ThreadPoolExecutor(_ASKED_AT_ONCE, "ringlet-ask") as pool:
        return list(pool.map(ask, map(handle_of, handles)))


class WaitList:
    def __init__(self, me: Member, seats: int, store: JobStore) -> None:
        self._me, self._seats, self._store = me, seats, store
        self._own = handle_of(me.handle).connect(_OWN_ANSWER_TIME)
        self._clients: dict[str, _core.StoreClient] = {}
        self._name = ""
        self._entries: dict[Member, bool] = {}
        """Those on this process's list, and whether each has had the job's state."""
        self._listed: _List | None = None
        self._entered_at = self._changed_at = 0.0
        self.is_job_running = False

    def open(self, name: str) -> None:
        self._name, self._entries = name, {}
        self._own.set(_OPEN, json.dumps((name, self._seats)))
        self._own.check([_OPEN])

    def close(self, name: str | None = None) -> None:
        """With a `name`, only that list, and from any thread."""
        self._own.compare_set(_OPEN, json.dumps((name or self._name, self._seats)), "")
        if name is None:
            self._name = ""

    def has_newcomers(self, members: Sequence[Member]) -> bool:
        self._take_entries()
        return bool(self._entries) and bool(self._seat(members))

    def admit(self, members: Sequence[Member]) -> Invitation | None:
        """`members` with those on the list that still wait, if there are any."""
        candidates = [entry.handle for entry in self._entries]
        answers = zip(self._entries.items(), ask_each(candidates, self._waits), strict=True)
        self._entries = dict(entry for entry, waits in answers if waits)
        newcomers = self._seat(members)
        return Invitation(self._name, sorted([*members, *newcomers])) if newcomers else None

    def invite(self, invitation: Invitation) -> None:
        self._own.set(f"{invitation.meeting}/members", json.dumps(invitation.members))
        self.close()

    def _take_entries(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                seat, handle, has_state = json.loads(self._own.queue_pop(self._name, False))
                if Member(seat, handle) not in self._entries:
                    self._changed_at = _core.clock()
                self._entries[Member(seat, handle)] = has_state

    def _waits(self, handle: Handle) -> bool:
        try:
            return read(handle.connect(), _LISTED) == self._name
        except OSError:
            return False

    def _seat(self, members: Sequence[Member]) -> list[Member]:
        """One entry for each vacant seat: one that has had the state, else the latest."""
        seated = {it.seat: it for it in sorted(self._entries, key=self._entries.__getitem__)}
        return [seated[seat] for seat in seated.keys() - {member.seat for member in members}]

    def announce(self, outcome: Outcome, others: Iterable[Member]) -> None:
        """Tells those who wait, and `others`, since the store may end with this process."""

        def tell(handle: Handle) -> None:
            with contextlib.suppress(OSError):
                handle.connect().compare_set(_OUTCOME, "", json.dumps(outcome))

        if self._name:
            self._take_entries()
        ask_each([member.handle for member in {*self._entries, *others}], tell)

    def announcement(self) -> Outcome | None:
        told = read(self._own, _OUTCOME)
        return Outcome(*json.loads(told)) if told else None

    def poll(self, min_size: int, has_state: bool, last_view: int) -> Invitation | str:
        """One step of a wait, which takes a moment. Returns what it waits for, until it is over."""
        self.is_job_running = False
        try:
            wanted = self._find_list(last_view)
        except OSError as error:
            self._pause()
            return self._invitation(0) or f"it cannot reach the job's store ({error})"
        # A list is closed only after its invitation is out.
        if wanted != self._listed and (invitation := self._invitation(0)):
            return invitation
        if wanted is not None and wanted.keeper == self._me.handle:
            return self._convene(wanted, min_size, has_state)
        if wanted is None:
            self._list_on(None)
        else:
            self.close()
            self._enter(wanted, has_state)
        if self.is_job_running:
            return self._invitation(self._interval()) or "the running job has not let it in"
        return self._invitation(self._interval()) or self._shortfall()

    def leave(self) -> None:
        self._list_on(None)
        self._clients.clear()

    def _find_list(self, last_view: int) -> _List | None:
        # A view that this process has been in is over, whatever its leader believes.
        leader = self._store.leader()
        if leader and leader.number > last_view and (found := self._list_of(leader.handle)):
            self.is_job_running = True
            return found
        convener = self._store.convener()
        if convener and (found := self._list_of(convener)):
            return found
        if not self._name:
            self.open(secrets.token_hex(8))
        self._store.replace_convener(convener, self._me.handle)
        return None

    def _list_of(self, keeper: str) -> _List | None:
        try:
            if keeper not in self._clients:
                self._clients[keeper] = handle_of(keeper).connect()
            name, seats = json.loads(read(self._clients[keeper], _OPEN) or "[null, null]")
        except OtherSecretError as error:
            self._store.note_other_secret()
            raise make_error("MismatchError", f"run_elastic: {error}", [self._me.seat]) from None
        except OSError:
            self._clients.pop(keeper, None)
            return None
        if name and seats != self._seats:
            message = f"this process has world size {self._seats}, but its job has {seats}"
            raise make_error("MismatchError", f"run_elastic: {message}", [self._me.seat])
        return _List(keeper, name) if name else None

    def _list_on(self, wanted: _List | None) -> None:
        if wanted != self._listed:
            self._own.set(_LISTED, wanted.name if wanted else "")
            self._own.check([_LISTED])
            self._listed, self._entered_at = wanted, -_RENEWAL_INTERVAL

    def _enter(self, wanted: _List, has_state: bool) -> None:
        self._list_on(wanted)
        if _core.clock() - self._entered_at >= _RENEWAL_INTERVAL:
            with contextlib.suppress(OSError):
                entry = json.dumps((*self._me, has_state))
                self._clients[wanted.keeper].queue_push(wanted.name, entry)
                self._entered_at = _core.clock()

    def _invitation(self, timeout: float) -> Invitation | None:
        client = self._listed and self._clients.get(self._listed.keeper)
        if self._listed is None or client is None:
            time.sleep(min(timeout, _POLL_INTERVAL))
            return None
        try:
            listed = json.loads(client.get(f"{self._listed.name}/members", timeout))
        except OSError:
            return None
        members = [Member(*member) for member in listed]
        return Invitation(self._listed.name, members) if self._me in members else None

    def _convene(self, own: _List, min_size: int, has_state: bool) -> Invitation | str:
        self._list_on(own)
        self._entries[self._me] = has_state
        self._take_entries()
        if self._suffice(min_size) and (invitation := self.admit([])) and self._suffice(min_size):
            self.invite(invitation)
            return invitation
        seats = {entry.seat for entry in self._entries}
        if any(self._entries.values()):
            shortfall = f"{len(seats)} of the {min_size} ranks that `min_size` asks for are here"
        else:
            missing = _core.name_ranks(list(set(range(self._seats)) - seats))
            shortfall = f"{missing} of the launcher's {self._seats} did not come"
        with contextlib.suppress(OSError):
            if self._store.has_seen_other_secret():
                shortfall += f", and a process was refused for {OTHER_SECRET}"
        self._own.set("shortfall", shortfall)
        self._pause()
        return shortfall

    def _suffice(self, min_size: int) -> bool:
        """Processes that have no state start a job only when all have come."""
        count = len({entry.seat for entry in self._entries})
        has_settled = _core.clock() - self._changed_at >= _SETTLING_TIME
        may_resume = any(self._entries.values()) and count >= min_size and has_settled
        return count == self._seats or may_resume

    def _shortfall(self) -> str:
        client = self._listed and self._clients.get(self._listed.keeper)
        with contextlib.suppress(OSError):
            if client and (shortfall := read(client, "shortfall")):
                return shortfall
        return "too few ranks are here"

    def _interval(self) -> float:
        """The more processes share the store, the less often each asks."""
        return max(2 * _POLL_INTERVAL, self._seats / 1000)

    @staticmethod
    def _pause() -> None:
        time.sleep(_POLL_INTERVAL)

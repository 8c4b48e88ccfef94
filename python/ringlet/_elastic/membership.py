"""One process's place in an elastic job.

A group comes together in one of three ways: survivors shrink theirs, a running job meets its
newcomers, or waiting processes meet each other. Then `quorum` says whether it may go on. A process
whose group may not goes on the wait list.
"""

import contextlib
import threading
import time
from collections.abc import Sequence

from ringlet import _core
from ringlet._elastic.exchange import all_gather_objects
from ringlet._elastic.job_store import JobStore, Outcome
from ringlet._elastic.quorum import UNRECORDED, Member, View, Voter
from ringlet._elastic.wait_list import Invitation, WaitList, ask_each, handle_of
from ringlet._errors import Error, PeerLostError, PeerTimeoutError
from ringlet._launchers import Launch
from ringlet._options import logger
from ringlet._torch.frontend import make_error
from ringlet._torch.handles import Handle, HandleServer, form_group

FAULTS = (PeerLostError, PeerTimeoutError)
"""What a job rides out."""

_LAST_CALL = 1.0
"""How long a shrink waits for ranks that have had a whole timeout already."""
_LEAST_MEETING_TIME = 5.0
_PUBLISH_INTERVAL = 0.5
_QUIET_WAIT = 10.0
"""How long a process that has just started waits before it says so."""


class JobEndedError(Exception):
    """The job has ended without this process."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class Membership(contextlib.ExitStack):
    view: View
    comm: _core.Communicator
    """For the job's own calls. Both are there while `is_member` holds."""

    def __init__(self, launch: Launch, min_size: int, timeout: float, join_timeout: float) -> None:
        super().__init__()
        self._min_size, self._timeout, self._join_timeout = min_size, timeout, join_timeout
        self._store, self._server = JobStore(launch), HandleServer(launch.host)
        self.me = Member(launch.rank, self._server.handle.text)
        self._voter = Voter(self.me, launch.size, self._store, self._have_ended)
        self._wait_list = WaitList(self.me, launch.size, self._store)
        self._candidate: _core.Communicator | None = None
        self._invitation: Invitation | None = None
        self.is_member = self._is_survivor = self._has_finished = False
        self._heard_at = time.monotonic()
        self._ended: set[Member] = set()
        self._former: dict[int, Member] = {}
        self._led: tuple[View, _core.Communicator] | None = None
        self._wake, self._is_closed = threading.Event(), False
        self._publisher = threading.Thread(target=self._publish, name="ringlet-leader", daemon=True)
        self._publisher.start()
        self.callback(self._close)

    def form(self, *, has_state: bool) -> None:
        """Returns when this process is in a view that may go on."""
        self._is_survivor, self.is_member = self.is_member, False
        wait = _Wait(self._join_timeout)
        while not self.is_member:
            if self._invitation is None and self._candidate is None:
                self._invitation = self._await_invitation(wait, has_state)
            refusal = self._assemble() or self._vote(has_state)
            if refusal:
                self._replace_candidate(None)
                wait.note_refusal(refusal)
            if not self.is_member:
                wait.check("no group lasts", is_job_running=False)

    def _await_invitation(self, wait: "_Wait", has_state: bool) -> Invitation:
        last_view = self._voter.formed.number if self._voter.formed else 0
        try:
            while True:
                self._check_outcome(asks_store=True)
                found = self._wait_list.poll(self._min_size, has_state, last_view)
                if isinstance(found, Invitation):
                    return found
                wait.check(found, is_job_running=self._wait_list.is_job_running)
        finally:
            self._wait_list.leave()

    def _assemble(self) -> str | None:
        """Makes the next candidate, or says why this process is in none."""
        old, invitation, self._invitation = self._candidate, self._invitation, None
        self._is_survivor = old is not None and self._is_survivor
        if invitation is not None:
            if old is not None and old.rank == 0:
                self._wait_list.invite(invitation)
            try:
                self._replace_candidate(self._meet(invitation))
                return None
            except Error as error:
                if old is None:
                    return str(error)
                logger.warning(f"run_elastic: a newcomer could not join: {error}")
        assert old is not None
        self._wait_list.close()
        is_late = any(isinstance(fault, PeerTimeoutError) for fault in old.faults())
        timeout = min(_LAST_CALL, self._timeout) if is_late else self._timeout
        try:
            self._replace_candidate(old.shrink(False, timeout, exclude_late=True))
        except FAULTS:
            return "the others have left it behind"
        return None

    def _meet(self, invitation: Invitation) -> _core.Communicator:
        handles = [handle_of(member.handle) for member in invitation.members]
        timeout = max(self._timeout, _LEAST_MEETING_TIME)
        comm = form_group(self._server.handle, handles, invitation.meeting, "elastic", timeout)
        comm.set_timeout(self._timeout)
        return comm

    def _vote(self, has_state: bool) -> str | None:
        """Says why the candidate may not go on. After a fault it stays, to be shrunk."""
        comm, formed = self._candidate, self._voter.formed
        assert comm is not None
        # A majority goes on without the store, which may be slow to answer.
        self._check_outcome(asks_store=bool(formed and 2 * comm.size <= len(formed.members)))
        is_stale = time.monotonic() - self._heard_at > self._timeout
        vote = self._voter.vote(comm.rank, has_state=has_state, is_stale=is_stale)
        # Rank 0 may have to ask hosts that are silent.
        comm.set_timeout(max(self._timeout, _LEAST_MEETING_TIME))
        try:
            part = next(vote)
            while True:
                part = vote.send(all_gather_objects(comm, part))
        except FAULTS:
            return None
        except StopIteration as end:
            verdict: View | str = end.value
        finally:
            comm.set_timeout(self._timeout)
        if isinstance(verdict, View):
            return self._enter(verdict, comm)
        return None if verdict == UNRECORDED and self._is_survivor else verdict

    def _enter(self, view: View, comm: _core.Communicator) -> str | None:
        self.view, self.comm = view, comm
        self.note_contact()
        self._former |= {member.seat: member for member in view.members}
        self._ended.clear()
        self.is_member = len(view.members) >= self._min_size
        if comm.rank == 0 and self.is_member:
            self._wait_list.open(view.id)
        self._led = (view, comm) if comm.rank == 0 else None
        self._wake.set()
        if self.is_member:
            return None
        return (
            f"{len(view.members)} of the {self._min_size} ranks that `min_size` asks for are left"
        )

    def _replace_candidate(self, comm: _core.Communicator | None) -> None:
        old, self._candidate = self._candidate, comm
        if old is not None:
            old.close()

    def _have_ended(self, members: Sequence[Member]) -> bool:
        unknown = [member for member in members if member not in self._ended]
        # The first is enough to tell of a silent host, however many ranks it has.
        for batch in (unknown[:1], unknown[1:]):
            answers = ask_each([member.handle for member in batch], Handle.has_ended)
            self._ended.update(it for it, ended in zip(batch, answers, strict=True) if ended)
            if not all(answers):
                return False
        return True

    def _check_outcome(self, *, asks_store: bool) -> None:
        outcome = self._wait_list.announcement()
        with contextlib.suppress(OSError):
            outcome = outcome or (self._store.outcome() if asks_store else None)
        if outcome is not None:
            raise JobEndedError(outcome)

    def note_contact(self) -> None:
        """All members have just taken part in a call. By real time, which a stop does not halt."""
        self._heard_at = time.monotonic()

    def has_newcomers(self) -> bool:
        return self.comm.rank == 0 and self._wait_list.has_newcomers(self.view.members)

    def admit(self) -> bool:
        """All members call it. If it is true, the next `form` meets the newcomers."""
        own = self._wait_list.admit(self.view.members) if self.comm.rank == 0 else None
        self._invitation = all_gather_objects(self.comm, own)[0]
        return self._invitation is not None

    def break_up(self) -> None:
        """After a fault, releases every rank that waits for this one in any group."""
        self._invitation = None
        self.comm.fail_all()

    def finish(self) -> HandleServer:
        """Call it once all members are known to have returned. The caller keeps the server."""
        self._has_finished = True
        try:
            _core.ArrayApi(self.comm).barrier()
        except FAULTS:
            # Some may not know that all have returned, and would go on.
            self._end(None, tells_members=True)
        else:
            self._end(None, tells_members=False)
        return self._server

    def fail(self, why: str, *, is_first: bool) -> None:
        """Ends the job. A member whose groups had broken already hears of it at its handle."""
        self.comm.fail_all(why)
        if is_first or self.comm.rank == 0:
            self._end(why, tells_members=is_first)

    def _end(self, error: str | None, *, tells_members: bool) -> None:
        outcome = Outcome(self.view.id, [member.seat for member in self.view.members], error)
        with contextlib.suppress(OSError):
            self._store.end(outcome)
        known = set(self._former.values())
        if tells_members and not self._wait_list.announcement():
            self._wait_list.announce(outcome, known)
        elif self.comm.rank == 0:
            self._wait_list.announce(outcome, known - set(self.view.members))

    def _publish(self) -> None:
        """Keeps the store told of the view that this process leads, even a store that is new."""
        while not self._is_closed:
            self._wake.wait(_PUBLISH_INTERVAL if self._led else None)
            self._wake.clear()
            if (led := self._led) is None or self._is_closed:
                continue
            view, comm = led
            with contextlib.suppress(OSError):
                # The main thread may be the one that is late.
                if comm.error():
                    self._wait_list.close(view.id)
                self._store.publish(view)

    def _close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._publisher.join()
        self._replace_candidate(None)
        self._store.close()
        if not self._has_finished:
            self._server.close()


class _Wait:
    """The time that a process spends outside the job. It stands while the job runs without it."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._waited = timeout, 0.0
        self._began = self._checked = _core.clock()
        self._refusal = ""
        self._has_spoken = False

    def note_refusal(self, refusal: str) -> None:
        """Why the last group that it was in did not go on."""
        self._refusal = f"{refusal}; now "
        self._say(refusal)

    def check(self, reason: str, *, is_job_running: bool) -> None:
        now = _core.clock()
        self._waited += 0 if is_job_running else now - self._checked
        self._checked = now
        if self._waited >= self._timeout:
            message = (
                f"run_elastic: Timed out after {self._timeout:g}s outside a job: {self._refusal}"
                f"{reason}. Start the missing ranks, or raise `join_timeout=`"
            )
            raise make_error("PeerTimeoutError", message, [])
        if now - self._began >= _QUIET_WAIT:
            self._say(reason)

    def _say(self, reason: str) -> None:
        if not self._has_spoken:
            self._has_spoken = True
            logger.warning(f"run_elastic: this rank waits for up to {self._timeout:g}s: {reason}")

"""`ringlet.run_elastic`."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from ringlet import _core, _launchers
from ringlet._elastic.default_group import DefaultGroup
from ringlet._elastic.job_store import Outcome
from ringlet._elastic.membership import FAULTS, JobEndedError, Membership
from ringlet._elastic.state import State
from ringlet._elastic.steps import ElasticRun, MembersChanged, read_count
from ringlet._errors import AbortedError, Error, PeerTimeoutError
from ringlet._options import Duration, logger
from ringlet._threads import identity
from ringlet._torch.frontend import make_error

_T = TypeVar("_T")

_JOIN_TIMEOUTS = 10
_MOST_STALLS = 3
"""A step that times out this often is the program's fault, and not a rank's."""
_SHOWN_FRAMES = 12

_finished: set[_launchers.Launch] = set()


def run_elastic(
    train: Callable[[ElasticRun], _T],
    state: Mapping[str, Any] | None = None,
    *,
    min_size: int = 1,
    timeout: Duration = 60,
    commit_every: int | None = None,
    join_timeout: Duration | None = None,
) -> _T:
    """Call `train(run)` in a default group, and again whenever its members change.

    Every process that the launcher has started calls this. It returns what `train` did, once that
    has returned on all members, and leaves the last default group in place.

    Args:
        train: Takes its steps from `run.steps(n)`, and makes all that depends on the group.
        state: Tensors, and objects with `state_dict` and `load_state_dict`, that are alike on all
            ranks between steps. In the end they hold every step exactly once.
        min_size: With fewer ranks than this, the job waits for more.
        timeout: A rank that is this late is left behind, and comes back as a newcomer.
        commit_every: The steps between two copies of `state`. By default they are spaced to take
            under 3% of the time.
        join_timeout: How long a process waits while no job runs; by default ten times `timeout`.
    """
    if not callable(train):
        raise TypeError(f"`train` is {train!r}, but must be a function that takes the run")
    limit = _positive("timeout", timeout)
    join_limit = _JOIN_TIMEOUTS * limit
    if join_timeout is not None:
        join_limit = _positive("join_timeout", join_timeout)
    min_size = read_count("min_size", min_size, least=1)
    if commit_every is not None:
        commit_every = read_count("commit_every", commit_every, least=1)
    kept = State({} if state is None else state)
    if identity.current() or (launch := _launchers.find_launch()) is None:
        raise ValueError(
            "run_elastic: no launcher has started this process as a rank; use "
            "`ringlet run -n 4 SCRIPT`, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
        )
    if min_size > launch.size:
        raise ValueError(f"`min_size` is {min_size}, but the launcher starts {launch.size} ranks")
    if launch in _finished:
        raise ValueError(
            "run_elastic can be called once in a job, since a replacement begins at the first "
            "call; put all phases in `train`, and tell them apart by the step"
        )
    group = DefaultGroup()
    with Membership(launch, min_size, limit, join_limit) as membership:
        try:
            result = _Job(train, kept, commit_every, membership, group).run()
        except BaseException:
            group.destroy()
            raise
    _finished.add(launch)
    return result


class _Job(Generic[_T]):
    def __init__(
        self,
        train: Callable[[ElasticRun], _T],
        state: State,
        commit_every: int | None,
        membership: Membership,
        group: DefaultGroup,
    ) -> None:
        self._train, self._state, self._commit_every = train, state, commit_every
        self._membership, self._group = membership, group
        self._run: ElasticRun | None = None
        self._result: dict[str, _T] = {}
        """What `train` returned, by the view's id, while the state is as it left it."""
        self._fault: Error | None = None
        self._stalled_at, self._stalls = -1, 0

    def run(self) -> _T:
        while True:
            try:
                self._membership.form(has_state=self._state.is_the_jobs)
            except JobEndedError as ended:
                return self._conclude(ended.outcome)
            try:
                self._run_view()
            except MembersChanged:
                pass
            except SystemExit:
                # As from a handler for SIGTERM. To the others this rank is simply lost.
                raise
            except BaseException as error:
                self._recover_or_end(error)
            else:
                self._group.hand_over(self._membership.finish())
                return self._result[self._membership.view.id]
            if not self._result:
                self._group.destroy()

    def _run_view(self) -> None:
        comm, view = self._membership.comm, self._membership.view
        self._result, self._run = {}, None
        self._group.destroy()
        step = self._state.synchronize(comm, view.number)
        self._group.make(comm, view)
        if comm.rank == 0 and (step or self._fault):
            seats = _core.name_ranks([member.seat for member in view.members])
            cause = f", after this: {str(self._fault).splitlines()[0]}" if self._fault else ""
            logger.warning(f"run_elastic: step {step} goes on with the launcher's {seats}{cause}")
        self._fault, self._state.live = None, None
        self._run = run = ElasticRun(self._membership, self._state, step, self._commit_every)
        with run._hook:
            result = self._train(run)
        if run._has_changed:
            raise MembersChanged
        run._sound_position()
        self._result = {view.id: result}
        _core.ArrayApi(comm).barrier()

    def _recover_or_end(self, error: BaseException) -> None:
        faults = self._membership.comm.faults()
        if self._run is None and isinstance(error, FAULTS):
            faults.append(error)
        if not (all(isinstance(it, FAULTS) for it in faults) and _follows_from(error, faults)):
            aborts = [fault for fault in faults if isinstance(fault, AbortedError)]
            is_anothers = _follows_from(error, aborts)
            why = str(aborts[0]) if is_anothers else _describe(error)
            self._membership.fail(why, is_first=not is_anothers)
            if is_anothers and isinstance(error, FAULTS):
                # That rank's exit was seen before its reason.
                raise aborts[0] from error
            raise error
        self._fault = faults[0]
        self._membership.break_up()
        if self._run is not None and isinstance(self._fault, PeerTimeoutError):
            self._count_stall(self._run.step, error)

    def _count_stall(self, step: int, error: BaseException) -> None:
        self._stalls = self._stalls + 1 if step == self._stalled_at else 1
        self._stalled_at = step
        if self._stalls == _MOST_STALLS:
            error.add_note(
                f"run_elastic: step {step} has timed out {_MOST_STALLS} times in a row. If a rank "
                "has long work of its own there, raise `timeout=`"
            )
            self._membership.fail(_describe(error), is_first=True)
            raise error

    def _conclude(self, outcome: Outcome) -> _T:
        if outcome.error is not None:
            message = f"run_elastic: another rank has ended the job: {outcome.error}"
            raise make_error("AbortedError", message, []) from None
        if outcome.view in self._result:
            return self._result[outcome.view]
        # To return would hand the caller a state that is not the final one.
        logger.warning("run_elastic: the job has finished without this process, which exits")
        raise SystemExit(0) from None


def _follows_from(error: BaseException | None, faults: Sequence[Error]) -> bool:
    """Through a future torch keeps only the text of an error."""
    seen = set()
    while isinstance(error, Exception) and id(error) not in seen:
        if any(isinstance(error, FAULTS) or str(fault) in str(error) for fault in faults):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def _describe(error: BaseException) -> str:
    """With its traceback, since the launcher may end this rank before it has printed its own."""
    lines = traceback.format_exception(error, limit=-_SHOWN_FRAMES, chain=False)
    return f"it raised this:\n{''.join(lines)}"[:10_000]


def _positive(name: str, duration: Duration) -> float:
    if not 0 < (seconds := _core.seconds(duration)) < 1e9:
        raise ValueError(f"`{name}` is {duration!r}, but must be a positive time with an end")
    return seconds

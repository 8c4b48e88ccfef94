"""`monitored_barrier`. Every barrier names who is missing; this one does so in torch's words,
which programs match on."""

from datetime import timedelta

from ringlet import _core
from ringlet._errors import PeerLostError, PeerTimeoutError
from ringlet._torch.operations import BARRIER

_NAMED_RANKS = 32


def monitored_barrier(
    comm: _core.Communicator, timeout: timedelta | None, wait_all_ranks: bool
) -> None:
    limit = comm.timeout if timeout is None or timeout < timedelta(0) else timeout.total_seconds()
    try:
        comm.submit(BARRIER, timeout=limit)
    except (PeerTimeoutError, PeerLostError) as error:
        missing = error.ranks if wait_all_ranks else error.ranks[:1]
        noun = "Ranks" if wait_all_ranks else "Rank"
        names = [*map(str, missing[:_NAMED_RANKS]), *["..."] * (len(missing) > _NAMED_RANKS)]
        summary = f"{noun} {', '.join(names)} failed to pass monitoredBarrier"
        summary += f" in {limit * 1000:.0f} ms"
        ranks = comm.global_ranks
        me = ranks[comm.rank]
        if limit == 0:
            summary = f"Rank {me} timed out in monitoredBarrier: {summary}"
        elif comm.rank != 0 and me not in error.ranks:
            summary = (
                f"Rank {me} successfully reached monitoredBarrier, but received errors while "
                f"waiting for send/recv from rank {ranks[0]} and the others: {summary}"
            )
        raise type(error)(f"{summary}\n{error}", error.ranks) from None

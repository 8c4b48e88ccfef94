"""One rank's view of a group: who is slow, what is pending, what broke."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ringlet._errors import Error
from ringlet._format import format_size, format_table
from ringlet._member import Member, comm_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@dataclass(frozen=True)
class Peer:
    transport: str
    """`"shm"` or `"tcp"`."""
    waited: float
    """Seconds that this rank has spent asleep, waiting for it."""


@dataclass(frozen=True)
class Call:
    name: str
    seq: int | None
    """Its number among the group's collectives; None for a send or a receive."""
    dtype: str
    nbytes: int
    peer: int | None
    """Its root or its other end."""

    def __str__(self) -> str:
        number = "" if self.seq is None else f" #{self.seq}"
        data = "" if self.name == "barrier" else f", {format_size(self.nbytes)} of {self.dtype}"
        role = "peer" if self.seq is None else "root"
        return f"{self.name}{number}{data}" + ("" if self.peer is None else f", {role} {self.peer}")


@dataclass(frozen=True)
class Total:
    calls: int
    nbytes: int


@dataclass(frozen=True)
class Status:
    """What `status` returns. All ranks in it are global ranks."""

    __module__ = "ringlet"

    group: str
    rank: int
    peers: dict[int, Peer]
    waiting_for: dict[int, float]
    """The ranks that a call is waiting for now, and for how many seconds it has."""
    pending: list[Call]
    recent: list[Call]
    totals: dict[str, Total]
    error: Error | None
    """The first cause, once the group is broken."""

    def __str__(self) -> str:
        now = {rank: f"{seconds:.1f} s" for rank, seconds in self.waiting_for.items()}
        peers = [
            (str(rank), peer.transport, f"{peer.waited:.3f} s", now.get(rank, ""))
            for rank, peer in self.peers.items()
        ]
        totals = [(k, str(t.calls), format_size(t.nbytes)) for k, t in self.totals.items()]
        sections = [
            f"group {self.group!r}, seen from rank {self.rank}",
            format_table(("peer", "transport", "waited", "waiting now"), peers),
            format_table(("call", "count", "bytes"), totals),
            format_table(("pending",), [(str(call),) for call in self.pending]),
            format_table(("last calls",), [(str(call),) for call in self.recent]),
            f"{type(self.error).__name__}: {self.error}" if self.error else "",
        ]
        return "\n\n".join(filter(None, sections))


def status(group: "ProcessGroup | Member | None" = None) -> Status:
    """Describe `group`, by default torch's, as this rank sees it. Safe from any thread."""
    comm = comm_of(group)
    fields, ranks = comm.status(), comm.global_ranks

    def calls(records: list[tuple[str, int | None, str, int, int | None]]) -> list[Call]:
        return [
            Call(name, seq, dtype, nbytes, None if peer is None else ranks[peer])
            for name, seq, dtype, nbytes, peer in records
        ]

    peers = {
        rank: Peer("shm" if is_local else "tcp", waited.total_seconds())
        for rank, (is_local, waited) in zip(ranks, fields["peers"], strict=True)
    }
    del peers[ranks[comm.rank]]
    # Of several waits for one rank, the longest comes last and so counts.
    waits = sorted(fields["waits"], key=lambda wait: wait[1])
    return Status(
        group=comm.name,
        rank=ranks[comm.rank],
        peers=peers,
        waiting_for={rank: time.total_seconds() for awaited, time in waits for rank in awaited},
        pending=calls(fields["pending"]),
        recent=calls(fields["recent"]),
        totals={name: Total(count, nbytes) for name, count, nbytes in fields["totals"]},
        error=comm.error(),
    )

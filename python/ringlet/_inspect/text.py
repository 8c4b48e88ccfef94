"""A job's answer as a terminal shows it: the verdict, and then a row for like ranks."""

from typing import Any

from ringlet._core import name_ranks
from ringlet._format import format_table

_MOST_ROWS = 20
_MOST_RANKS_WIDTH = 24


def printable(text: str) -> str:
    """All that is in an answer came from the job, and none of it may drive the terminal."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)


def render(answer: dict[str, Any]) -> str:
    lines = [("  " * bool(n)) + line for it in answer["verdict"] for n, line in enumerate(it)]
    if answer["error"]:
        lines += f"a group is broken: {answer['error']}".split("\n")
    lines = lines or [_no_verdict(answer["ranks"])]
    table = format_table(("rank", "host", "pid", "state", "call", "at"), _rows(answer))
    return "\n".join(map(printable, lines)) + "\n\n" + table


def _no_verdict(ranks: list[dict[str, Any]]) -> str:
    if silent := [it["rank"] for it in ranks if it["state"] in ("stopped", "silent", "unknown")]:
        return f"no rank waits for another, but there is no answer from {name_ranks(silent)}"
    return "no rank holds up another, and none straggles"


def _rows(answer: dict[str, Any]) -> list[tuple[str, ...]]:
    named = {*answer["culprits"], *answer["stragglers"]}
    alike: dict[tuple[object, ...], list[dict[str, Any]]] = {}
    for rank in answer["ranks"]:
        call = _call(rank["call"])
        alike.setdefault((rank["rank"] in named, rank["state"], call, rank["at"]), []).append(rank)
    # Where they do not all fit, those that the verdict names and the odd ones out come first.
    groups = sorted(alike.values(), key=lambda it: (it[0]["rank"] not in named, len(it)))
    shown = sorted(groups[:_MOST_ROWS], key=lambda ranks: ranks[0]["rank"])
    rows = [_row(ranks) for ranks in shown]
    if rest := [rank for ranks in groups[_MOST_ROWS:] for rank in ranks]:
        states = ", ".join(sorted({rank["state"] for rank in rest}))
        rows.append((*_row(rest)[:3], states, "various; see --json", ""))
    return [tuple(map(printable, row)) for row in rows]


def _row(ranks: list[dict[str, Any]]) -> tuple[str, ...]:
    first, hosts = ranks[0], {rank["host"] for rank in ranks}
    numbers = name_ranks([rank["rank"] for rank in ranks]).partition(" ")[2]
    if len(numbers) > _MOST_RANKS_WIDTH:
        numbers = f"{numbers[:_MOST_RANKS_WIDTH].rpartition(',')[0]}, ... ({len(ranks)})"
    host = first["host"] if len(hosts) == 1 else f"{len(hosts)} hosts"
    call = _call(first["call"])
    if call and (seconds := max(rank["call"]["seconds"] for rank in ranks if rank["call"])) >= 0.1:
        call += f", {seconds:.1f} s"
    pid = str(first["pid"]) if len(ranks) == 1 else ""
    return numbers, host, pid, first["state"], call, first["at"] or ""


def _call(call: dict[str, Any] | None) -> str:
    """Without the peer, or a pipeline of a thousand ranks would not fold."""
    if call is None:
        return ""
    number = "" if call["seq"] is None else f" #{call['seq']}"
    device = " on the GPU" * (call["device"] == "cuda")
    return f'{call["name"]}{number} of group "{call["group"]}"{device}'

"""Every rank's recent calls in Chrome's trace format.

All ranks' times are on one clock. So a rank waits in a collective until the last member has begun
it, and in a message until the other end has; from then on it moves data.
"""

import bisect
import collections
from collections.abc import Iterator
from typing import Any

_Call = dict[str, Any]
_NEVER = float("inf")


def chrome_trace(answer: dict[str, Any]) -> dict[str, Any]:
    calls = [(rank["rank"], call) for rank in answer["ranks"] for call in rank["calls"]]
    origin, arrivals = min((call["began"] for _, call in calls), default=0), _Arrivals(calls)
    events: list[dict[str, Any]] = []
    for rank in answer["ranks"]:
        number, name = rank["rank"], f"rank {rank['rank']} ({rank['host']}, pid {rank['pid']})"
        events.append(_metadata("process_name", number, 0, name=name))
        events.append(_metadata("process_sort_index", number, 0, sort_index=number))
        tracks = _Tracks(number)
        for call in sorted(rank["calls"], key=lambda call: call["began"]):
            ended = max(call["ended"] or answer["time"], call["began"])
            track = tracks.place(call, ended)
            for event, began, until in _slices(number, call, ended, arrivals):
                times = {"ts": (began - origin) / 1e3, "dur": (until - began) / 1e3}
                events.append({"ph": "X", "pid": number, "tid": track, **event, **times})
        events += tracks.names
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"origin_ns": origin}}


def _metadata(kind: str, rank: int, track: int, **args: object) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": rank, "tid": track, "args": args}


def _slices(
    rank: int, call: _Call, ended: int, arrivals: "_Arrivals"
) -> Iterator[tuple[dict[str, Any], float, float]]:
    args = {key: call[key] for key in ("group", "seq", "peer", "dtype", "bytes", "device")}
    args["state"] = "pending" if call["ended"] is None else "failed" if call["failed"] else "done"
    yield {"name": call["name"], "cat": "call", "args": args}, call["began"], ended
    came, last = arrivals.last(rank, call)
    came = min(max(came, call["began"]), ended)
    if came > call["began"]:
        waiting = {"name": "waiting", "cat": "waiting", "args": {"for rank": last}}
        yield waiting, call["began"], came
    if came < ended:
        yield {"name": "moving data", "cat": "moving"}, came, ended


class _Arrivals:
    def __init__(self, calls: list[tuple[int, _Call]]) -> None:
        self._collectives: dict[object, tuple[int, int]] = {}
        self._messages: dict[object, list[int]] = collections.defaultdict(list)
        for rank, call in sorted(calls, key=lambda each: each[1]["began"]):
            if call["seq"] is None:
                key = call["group_id"], _is_send(call), rank, call["peer"], call["tag"]
                self._messages[key].append(call["began"])
            else:
                self._collectives[call["group_id"], call["device"], call["seq"]] = (
                    call["began"],
                    rank,
                )

    def last(self, rank: int, call: _Call) -> tuple[float, int | None]:
        """When the last rank that the call needs began it, and which that is."""
        if call["ended"] is None or call["failed"]:
            return _NEVER, call["peer"] if call["seq"] is None else None
        if call["seq"] is not None:
            return self._collectives[call["group_id"], call["device"], call["seq"]]
        other_end = call["group_id"], not _is_send(call), call["peer"], rank, call["tag"]
        begins = self._messages[other_end]
        # The first that began during it. With none, the other end was there already.
        place = bisect.bisect_left(begins, call["began"])
        is_during = place < len(begins) and begins[place] <= call["ended"]
        return begins[place] if is_during else 0, call["peer"]


def _is_send(call: _Call) -> bool:
    return call["name"] in ("send", "send_object")


class _Tracks:
    """A viewer needs the calls of one track to follow each other, and a rank's may overlap."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._ends: dict[str, dict[int, int]] = collections.defaultdict(dict)
        self.names: list[dict[str, Any]] = []

    def place(self, call: _Call, ended: int) -> int:
        name = f"group {call['group']}" + ", GPU" * (call["device"] == "cuda")
        ends = self._ends[name]
        track = next((track for track, end in ends.items() if end <= call["began"]), None)
        if track is None:
            track = len(self.names) + 1
            self.names.append(_metadata("thread_name", self._rank, track, name=name))
        ends[track] = ended
        return track

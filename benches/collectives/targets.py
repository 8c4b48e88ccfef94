"""The speed that ringlet is held to, and whether a run reached it.

`samples[job][team]` is that team's seconds in each round.
"""

import itertools
import math
from statistics import median
from typing import NamedTuple

from plan import KIB, MIB, Job
from teams import MPIS, OURS

from ringlet._bench.report import format_figure
from ringlet._bench.timing import COLLECTIVES
from ringlet._format import format_size

ANY = (0, math.inf)
SMALL, LARGE = (0, 64 * KIB), (16 * MIB, math.inf)
AT_1_MIB, AT_16_MIB, AT_128_MIB = ((size * MIB, size * MIB) for size in (1, 16, 128))
ALL_REDUCE = ("all_reduce",)
COPIES = ("broadcast", "all_gather", "all_to_all")


class Ratio(NamedTuple):
    """The fastest of `rivals` takes at least `least[span]` times as long as `ours`, for the sizes
    in that span. It applies with more ranks than cores, or with no more, or either way, and to
    the median round or to the worst."""

    work: tuple[str, ...]
    ours: str
    rivals: tuple[str, ...]
    least: dict[tuple[float, float], float]
    crowded: bool | None = False
    in_worst_round: bool = False


RATIOS = [
    Ratio(
        ("all_reduce", "reduce_scatter"),
        "ringlet",
        MPIS,
        {AT_1_MIB: 1, AT_16_MIB: 1.5, AT_128_MIB: 2.5},
    ),
    Ratio(COPIES, "ringlet", MPIS, {(MIB, 128 * MIB): 1}),
    Ratio(COPIES, "ringlet-shared", MPIS, {(MIB, 128 * MIB): 1.1}),
    Ratio(ALL_REDUCE, "ringlet-shared", MPIS, {AT_1_MIB: 2.5, AT_16_MIB: 3, AT_128_MIB: 3}),
    Ratio((*COLLECTIVES, "async_all_reduce"), "communicator", MPIS, {SMALL: 1}),
    Ratio(("round_trip",), "communicator", MPIS, {(0, 16 * MIB): 1}),
    Ratio(("round_trip",), "communicator-shared", MPIS, {(MIB, math.inf): 1.1}),
    Ratio(("beside_busy",), "ringlet", ("gloo",), {ANY: 10}, in_worst_round=True),
    Ratio(("beside_busy",), "ringlet-tcp", ("gloo",), {ANY: 10}),
    Ratio(ALL_REDUCE, "ringlet", ("openmpi",), {(64 * KIB, math.inf): 1}, crowded=True),
    Ratio(ALL_REDUCE, "ringlet", ("gloo",), {SMALL: 50, AT_1_MIB: 10, LARGE: 3}),
    Ratio(ALL_REDUCE, "ringlet", ("gloo",), {SMALL: 20, ANY: 2}, crowded=True),
    Ratio(
        ALL_REDUCE, "ringlet-tcp", ("gloo", "openmpi-tcp"), {SMALL: 0.8, AT_1_MIB: 1, LARGE: 1.3}
    ),
    Ratio(ALL_REDUCE, "ringlet-tcp", ("gloo",), {SMALL: 10, AT_1_MIB: 3, LARGE: 1.2}),
    Ratio(ALL_REDUCE, "communicator-tcp", ("openmpi-tcp",), {ANY: 1}),
    Ratio(ALL_REDUCE, "ringlet-encrypted", ("ringlet-tcp",), {AT_16_MIB: 0.5}),
    Ratio(ALL_REDUCE, "ringlet-encrypted", ("gloo",), {ANY: 1}),
    Ratio(("ddp_step",), "ringlet", ("gloo",), {ANY: 1.6}),
    Ratio(("ddp_step",), "ringlet-shared", ("free",), {ANY: 0.91}),
    Ratio(("token",), "ringlet", ("gloo",), {ANY: 4}),
    Ratio(("new_group",), "ringlet", ("gloo",), {ANY: 1}, crowded=None),
]
MOST_OVERHEAD_US = 2
MOST_OVER_NULL_GROUP = 1.6
LEAST_NARROW_RATE = 0.8
MOST_OVER_LARGER = 1.2
MOST_WAITING_CPU_PERCENT = 1
MOST_ASYNC_OVER_BLOCKING = 1.5


class Verdict(NamedTuple):
    """`rounds` is the figure as each round alone gives it."""

    job: Job
    what: str
    figure: float
    rounds: list[float]
    bound: float
    is_ceiling: bool = False

    @property
    def is_met(self):
        return self.figure <= self.bound if self.is_ceiling else self.figure >= self.bound

    def cells(self):
        size = format_size(self.job.size) if self.job.size else ""
        return [
            self.job.work,
            self.what,
            str(self.job.ranks),
            size,
            format_figure(self.figure),
            f"{format_figure(min(self.rounds))} to {format_figure(max(self.rounds))}",
            f"{'<=' if self.is_ceiling else '>='} {self.bound}",
            "met" if self.is_met else "MISSED",
        ]


HEADING = ["work", "figure", "ranks", "size", "value", "over rounds", "target", "verdict"]


def judge(samples, cores):
    """A verdict on every target that `samples` bear on."""
    for ratio in RATIOS:
        for job, times in samples.items():
            if job.dtype == "float32" and ratio.crowded in (None, job.ranks > cores):
                yield from _against_rivals(ratio, job, times)
    for rule in (_overhead, _narrow_floats, _async_call, _waiting):
        for job, times in samples.items():
            yield from rule(job, times, samples)
    yield from _no_dips(samples)


def _verdict(job, what, formula, series, bound, is_ceiling=False):
    rounds = list(map(formula, *series))
    return Verdict(job, what, formula(*map(median, series)), rounds, bound, is_ceiling)


def _quotient(above, below):
    return above / below


def _against_rivals(ratio, job, times):
    rivals = [team for team in ratio.rivals if team in times]
    bounds = [least for (low, high), least in ratio.least.items() if low <= job.size <= high]
    if job.work in ratio.work and ratio.ours in times and rivals and bounds:
        fastest = min(rivals, key=lambda team: median(times[team]))
        field = f" (best of {len(rivals)})" if len(ratio.rivals) > 1 else ""
        what = f"{fastest}{field} / {ratio.ours}"
        verdict = _verdict(job, what, _quotient, (times[fastest], times[ratio.ours]), bounds[0])
        worst = verdict._replace(what=f"{what}, worst round", figure=min(verdict.rounds))
        yield worst if ratio.in_worst_round else verdict


def _overhead(job, times, samples):
    if {"ringlet", "null"} <= times.keys():
        series = times["ringlet"], times["null"]
        what = "ringlet - null group, us"
        yield _verdict(job, what, lambda a, b: (a - b) * 1e6, series, MOST_OVERHEAD_US, True)
        yield _verdict(job, "ringlet / null group", _quotient, series, MOST_OVER_NULL_GROUP, True)


def _narrow_floats(job, times, samples):
    wide = samples.get(job._replace(dtype="float32"), {})
    if job.dtype in ("bfloat16", "float16") and "ringlet" in times.keys() & wide.keys():
        series = wide["ringlet"], times["ringlet"]
        what = f"{job.dtype} / float32, bytes a second"
        yield _verdict(job, what, _quotient, series, LEAST_NARROW_RATE)


def _async_call(job, times, samples):
    if job.work == "async_call" and "ringlet" in times:
        what = "asynchronous / blocking, 8 B"
        yield _verdict(job, what, float, [times["ringlet"]], MOST_ASYNC_OVER_BLOCKING, True)


def _waiting(job, times, samples):
    for team in OURS:
        if job.work == "long_wait" and team in times:
            what, most = f"{team}, % of a core", MOST_WAITING_CPU_PERCENT
            yield _verdict(job, what, lambda share: 100 * share, [times[team]], most, True)


def _no_dips(samples):
    """For each curve of time against size, the size that is slowest beside a larger one."""
    curves = {}
    for job, times in samples.items():
        for team in times.keys() & OURS:
            if job.dtype == "float32":
                curves.setdefault((team, job._replace(size=0)), []).append(job)
    for (team, _), jobs in sorted(curves.items()):
        pairs = [
            _verdict(
                small,
                f"{team} / itself at {format_size(large.size)}",
                _quotient,
                (samples[small][team], samples[large][team]),
                MOST_OVER_LARGER,
                True,
            )
            for small, large in itertools.combinations(sorted(jobs), 2)
        ]
        if pairs:
            yield max(pairs, key=lambda verdict: verdict.figure)

"""What is measured, and by which teams."""

from typing import NamedTuple

from teams import ALL, MPIS, is_crowded

from ringlet._bench import timing

KIB, MIB = 1 << 10, 1 << 20
_MODELS = ("ddp_step", "token")
WORKLOADS = (*_MODELS, "async_call", "beside_busy", "long_wait", "new_group")
WORK = (*timing.COLLECTIVES, *timing.OTHER_CALLS, *WORKLOADS)

_FEW_SIZES = (8, KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
_SIZES = sorted((*_FEW_SIZES, 8 * KIB, 256 * KIB, 4 * MIB))
_NARROW_FLOATS = ("bfloat16", "float16")
_TORCH_TEAMS = ("ringlet", "ringlet-shared", "ringlet-tcp", "ringlet-encrypted", "gloo")


class Job(NamedTuple):
    """`size` is what was asked for, before it is rounded to whole elements."""

    ranks: int
    work: str
    size: int = 0
    dtype: str = "float32"


def default_ranks(work):
    return {"new_group": (32, 8, 2), "all_reduce": (4, 2)}.get(work, (2,))


def make_plan(choice):
    """The teams for each job. What `choice` leaves open is what the targets need."""
    plan = {}
    for work in choice.work or WORK:
        for ranks in choice.ranks or default_ranks(work):
            for job in _jobs(ranks, work, choice):
                named = choice.teams or _usual_teams(job)
                plan[job] = [team for team in ALL if team in named and _can_run(team, job)]
    return {job: teams for job, teams in plan.items() if teams}


def _jobs(ranks, work, choice):
    if work == "barrier" or work in WORKLOADS:
        return [] if choice.sizes and not choice.work else [Job(ranks, work)]
    is_swept = not is_crowded(ranks)
    usual = {"async_all_reduce": (8, 64 * KIB), "round_trip": _SIZES[:-1]}
    sizes = choice.sizes or usual.get(work, _SIZES if is_swept else _FEW_SIZES)
    jobs = [Job(ranks, work, s, dtype) for s in sizes for dtype in choice.dtypes or ["float32"]]
    if work == "all_reduce" and is_swept and not choice.dtypes:
        large = [size for size in sizes if size >= 64 * KIB and size in _FEW_SIZES]
        jobs += [Job(ranks, work, size, dtype) for size in large for dtype in _NARROW_FLOATS]
    return sorted(jobs, key=lambda job: job.size)


def _usual_teams(job):
    if job.dtype in _NARROW_FLOATS:
        return ["ringlet"]
    if job.work in _MODELS:
        return ["ringlet", "gloo", "free", *["ringlet-shared"] * (job.work == "ddp_step")]
    if job.work == "beside_busy":
        return ["ringlet", "ringlet-tcp", "gloo"]
    if job.work == "async_call":
        return ["ringlet", "gloo"]
    if job.work in WORKLOADS:
        return ["ringlet", "ringlet-tcp" if job.work == "long_wait" else "gloo"]
    if is_crowded(job.ranks):
        return ["ringlet", "gloo", "openmpi"]
    if job.work in timing.OTHER_CALLS:
        is_shared = job.work == "round_trip" and job.size >= MIB
        return ["communicator", *["communicator-shared"] * is_shared, *MPIS]
    everyone = [team for team in ALL if not team.endswith(("-shared", "r-encrypted"))]
    usual = everyone if job.work == "all_reduce" else ["ringlet", "communicator", *MPIS]
    return usual + ["ringlet-shared"] * (job.size >= 64 * KIB)


def _can_run(team, job):
    if job.work == "round_trip" and job.ranks != 2:
        return False
    if job.work == "async_all_reduce" and team in _TORCH_TEAMS:
        return False
    if team == "null":
        return job.work == "all_reduce" and job.size == 8 and not is_crowded(job.ranks)
    if team == "free":
        return job.work in _MODELS
    if team == "bare":
        return (job.ranks, job.work, job.dtype) == (2, "all_reduce", "float32")
    return team in _TORCH_TEAMS or (job.work not in WORKLOADS and job.dtype not in _NARROW_FLOATS)

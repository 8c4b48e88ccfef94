"""`ringlet status`."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from ringlet._inspect.jobs import Job, NoAnswerError, find_jobs
from ringlet._inspect.text import render
from ringlet._inspect.trace import chrome_trace

_WATCH_INTERVAL = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument(
        "--pid", type=int, help="a rank of the job, or its launcher (default: all your jobs here)"
    )
    parser.add_argument("--watch", action="store_true", help="ask again every second")
    parser.add_argument("--json", action="store_true", help="print the answer as one line of JSON")
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="write every rank's recent calls in Chrome's trace format, for ui.perfetto.dev",
    )


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if a job has answered, whatever it said."""
    has_answered = False
    while True:
        try:
            shown = _ask(arguments)
        except (NoAnswerError, OSError) as error:
            print(f"ringlet status: {error}", file=sys.stderr)
            if not (arguments.watch and has_answered):
                return 1
            if isinstance(error, _NoJobError):
                return 0
        else:
            clears = arguments.watch and not arguments.json and sys.stdout.isatty()
            print(_CLEAR_SCREEN * clears + shown, flush=True)
        if not arguments.watch:
            return 0
        has_answered = True
        time.sleep(_WATCH_INTERVAL)


class _NoJobError(NoAnswerError):
    def __init__(self, pid: int | None) -> None:
        whose = "no job of yours runs here" if pid is None else f"pid {pid} is in no job of yours"
        super().__init__(
            f"{whose}. A job shows once its ranks have made a group; ask as its user, and inside "
            "its container if it has one"
        )


def _ask(arguments: argparse.Namespace) -> str:
    with find_jobs(arguments.pid) as jobs:
        if not jobs:
            raise _NoJobError(arguments.pid)
        if len(jobs) > 1 and not (arguments.json or arguments.trace):
            return "\n\n".join(f"== {_describe(job)}\n{_render_or_excuse(job)}" for job in jobs)
        # A process's smaller groups that met through a store of their own are no other job.
        if any(set(job.pids).isdisjoint(jobs[0].pids) for job in jobs):
            raise NoAnswerError(f"choose with --pid among {'; '.join(map(_describe, jobs))}")
        answer = _ask_the_stuck(jobs, with_calls=arguments.trace is not None)
    if arguments.trace is not None:
        arguments.trace.write_text(json.dumps(chrome_trace(answer)))
        for rank in answer["ranks"]:
            del rank["calls"]
    return json.dumps(answer) if arguments.json else render(answer)


def _ask_the_stuck(jobs: list[Job], *, with_calls: bool) -> dict[str, Any]:
    """The first answer that has a culprit, or else the largest job's."""
    answer = jobs[0].ask(with_calls=with_calls)
    if answer["culprits"]:
        return answer
    for job in jobs[1:]:
        with contextlib.suppress(NoAnswerError):
            if (other := job.ask(with_calls=with_calls))["culprits"]:
                return other
    return answer


def _describe(job: Job) -> str:
    return f"the job of {job.size} ranks with pid {job.pids[0]}"


def _render_or_excuse(job: Job) -> str:
    try:
        return render(job.ask(with_calls=False))
    except NoAnswerError as error:
        return str(error)

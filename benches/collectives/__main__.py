"""ringlet beside Gloo and each MPI that is found, and a verdict on every target for speed.

    nox -s bench
    nox -s bench -- --work all_reduce --sizes 8..64K --teams communicator,mpich --rounds 3
    python benches/collectives --tools FOLDER

In each round the teams take turns at each job, and every answer is checked. A time is the median
over the rounds. The status is 1 if a team failed; a missed target is only reported.

Teams: `ringlet` and `gloo` go through torch.distributed, `communicator` is ringlet without torch,
`-shared` has its buffers from `ringlet.empty`, `-tcp` is loopback TCP, `-encrypted` is that under a
secret, `null` is a ProcessGroup that does nothing, `free` is a model that leaves out its
communication, and `bare` is benches/bare.
"""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

import teams
from plan import WORK, make_plan
from record import Record, describe_machine

from ringlet import _core
from ringlet._bench import report, timing


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for flag, names in ("--work", WORK), ("--teams", teams.ALL), ("--dtypes", timing.DTYPES):
        add(flag, type=_some_of(names), help=f"any of {','.join(names)}")
    add("--sizes", type=sizes, help="such as 8,1K,4M; 8..1M doubles from one to the other")
    add("--ranks", type=counts, help="such as 2,4")
    add("--rounds", type=int, default=5)
    add("--minutes", type=float, default=5.5, help="start no second round that would end later")
    tools = Path(__file__).parents[2] / ".nox/bench"
    add("--tools", type=Path, default=tools, help="holds NAME/bin/{mpiexec,python} for each MPI")
    add("--json", type=Path, metavar="FILE", help="write every sample")
    add("--markdown", type=Path, metavar="FILE", help="write the tables")
    add("--plot", metavar="FILE", help="draw all_reduce")
    add("--load", type=Path, metavar="FILE", help="report on an earlier run's JSON")
    return parser.parse_args()


def _some_of(names):
    def parse(text):
        for word in set(text.split(",")) - set(names):
            raise argparse.ArgumentTypeError(f"{word!r} is none of {','.join(names)}")
        return text.split(",")

    return parse


def sizes(text):
    found = set()
    for word in text.split(","):
        ends = [max(_core.parse_size("a size", end), 1) for end in word.split("..")]
        found.update(ends[0] << step for step in range((ends[-1] // ends[0]).bit_length()))
    return sorted(found)


def counts(text):
    return [int(word) for word in text.split(",")]


def find_teams(plan, tools):
    found = set()
    for team in sorted({team for named in plan.values() for team in named}):
        program = teams.program_of(team, tools)
        if program is None or program.exists():
            found.add(team)
        else:
            print(f"{team} is left out, since there is no {program}", file=sys.stderr)
    return found


class Contest:
    """The teams that are up for one number of ranks. One that fails is noted and dropped."""

    def __init__(self, ranks, record):
        self._ranks, self._record, self._running = ranks, record, {}

    def start(self, team, tools):
        with self._dropping(team, "starting"), contextlib.ExitStack() as stack:
            ask = stack.enter_context(teams.started(team, self._ranks, tools))
            self._running[team] = ask, stack.pop_all()

    def run_round(self, jobs, backwards):
        for job, named in jobs.items():
            for team in filter(self._running.get, reversed(named) if backwards else named):
                with self._dropping(team, job):
                    ask, _ = self._running[team]
                    self._record.add(job, team, ask(job.work, job.size, job.dtype))

    def close(self):
        while self._running:
            self._running.popitem()[1][1].close()

    @contextlib.contextmanager
    def _dropping(self, team, doing):
        try:
            yield
        except teams.TeamError as error:
            self._record.failures.append(f"FAILED: {team}, {self._ranks} ranks, {doing}: {error}")
            print(f"\n{self._record.failures[-1]}", file=sys.stderr)
            if team in self._running:
                self._running.pop(team)[1].close()


def measure(arguments, record):
    end = time.monotonic() + 60 * arguments.minutes
    plan = make_plan(arguments)
    found = find_teams(plan, arguments.tools)
    # Each number of ranks has a share of the time, and the last gets all that the others left.
    stages = arguments.ranks or sorted({job.ranks for job in plan}, reverse=True)
    for done, ranks in enumerate(stages):
        deadline = time.monotonic() + (end - time.monotonic()) / (len(stages) - done)
        jobs = {job: named for job, named in plan.items() if job.ranks == ranks}
        with contextlib.closing(Contest(ranks, record)) as contest:
            for team in sorted(found & {team for named in jobs.values() for team in named}):
                contest.start(team, arguments.tools)
            for turn in range(arguments.rounds):
                report.show_progress(f"{ranks} ranks, round {turn + 1} of {arguments.rounds}")
                start = time.monotonic()
                contest.run_round(jobs, backwards=turn % 2 == 1)
                record.machine[f"rounds at {ranks} ranks"] = turn + 1
                if arguments.json:
                    record.save(arguments.json)
                if 2 * time.monotonic() - start > deadline:
                    break
    report.show_progress("")


def main():
    arguments = parse_arguments()
    if os.environ.get("RINGLET_REPLACE_GLOO"):
        return "unset RINGLET_REPLACE_GLOO, or ringlet would be compared with itself"
    os.environ.pop("RINGLET_SECRET", None)
    arguments.tools = arguments.tools.absolute()
    if arguments.load:
        record = Record.load(arguments.load)
    else:
        record = Record(describe_machine(arguments.tools))
        try:
            measure(arguments, record)
        except KeyboardInterrupt:
            record.failures.append("FAILED: the run was interrupted")
    if arguments.json:
        record.save(arguments.json)
    print(record.markdown(), end="")
    if arguments.markdown:
        arguments.markdown.write_text(record.markdown())
    if arguments.plot:
        record.plot(arguments.plot)
    return 1 if record.failures else 0


if __name__ == "__main__":
    sys.exit(main())

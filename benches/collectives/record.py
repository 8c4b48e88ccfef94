"""A run's samples with the machine that gave them: as JSON, as Markdown and as a plot."""

import itertools
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import targets
import teams
import torch
from plan import WORK, WORKLOADS, Job

from ringlet import _core
from ringlet._bench import report
from ringlet._format import format_size

_LABELS = {
    "ringlet": "ringlet, torch.distributed",
    "communicator": "ringlet, Communicator",
    "ringlet-shared": "ringlet, torch.distributed, shared tensors",
    "gloo": "Gloo",
    "openmpi": "Open MPI",
    "mpich": "MPICH",
    "intelmpi": "Intel MPI",
    "bare": "a bare loop in Rust",
}


def describe_machine(tools):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    wheels = (path.stem.rsplit("-", 1) for path in sorted(tools.glob("*/**/*mpi*.dist-info")))
    return {
        "processor": model[1] if model else os.uname().machine,
        "cores": _core.usable_cores(),
        "vectors": _core.instruction_set(),
        "load before": round(os.getloadavg()[0], 2),
        "ringlet": _core.__version__,
        "torch": torch.__version__,
        **dict(wheels),
    }


@dataclass
class Record:
    machine: dict
    samples: dict = field(default_factory=dict)
    failures: list = field(default_factory=list)

    def add(self, job, team, seconds):
        self.samples.setdefault(job, {}).setdefault(team, []).append(seconds)

    def save(self, path):
        rows = [job._asdict() | {"seconds": times} for job, times in self.samples.items()]
        path.write_text(json.dumps(vars(self) | {"samples": rows}) + "\n")

    @classmethod
    def load(cls, path):
        saved = json.loads(path.read_text())
        samples = {Job(*map(row.get, Job._fields)): row["seconds"] for row in saved["samples"]}
        return cls(saved["machine"], samples, saved["failures"])

    def markdown(self):
        facts = ", ".join(f"{name}: {value}" for name, value in self.machine.items())
        return "\n\n".join([facts, *self._time_tables(), *self._verdicts(), *self.failures]) + "\n"

    def _time_tables(self):
        def heading(job):
            return "other work" if job.work in WORKLOADS else f"{job.work}, {job.ranks} ranks"

        jobs = [job for job in self.samples if job.work not in ("async_call", "long_wait")]
        jobs.sort(
            key=lambda j: (WORK.index(j.work), j.ranks, j.dtype != "float32", j.dtype, j.size)
        )
        for title, group in itertools.groupby(jobs, heading):
            rows = {job: self.samples[job] for job in group}
            columns = [team for team in teams.ALL if any(team in row for row in rows.values())]
            cells = [
                [_label(job), *(_microseconds(times.get(team)) for team in columns)]
                for job, times in rows.items()
            ]
            yield f"### {title}\n\n{report.markdown_table([['microseconds', *columns], *cells])}"

    def _verdicts(self):
        verdicts = list(targets.judge(self.samples, self.machine["cores"]))
        if verdicts:
            table = report.markdown_table([targets.HEADING, *(v.cells() for v in verdicts)], 2)
            met = sum(verdict.is_met for verdict in verdicts)
            yield f"### Targets\n\n{table}\n\n{met} of {len(verdicts)} met."

    def plot(self, path):
        """all_reduce of float32 on one host, with the fewest ranks that ran it."""
        jobs = sorted(j for j in self.samples if (j.work, j.dtype) == ("all_reduce", "float32"))
        if not jobs:
            raise SystemExit("--plot draws all_reduce of float32, which this run left out")
        ranks = jobs[0].ranks
        results = [
            report.Result.of(label, job.work, job.size, median(self.samples[job][team]), ranks)
            for team, label in _LABELS.items()
            for job in jobs
            if job.ranks == ranks and team in self.samples[job]
        ]
        report.plot(results, f"float32, {ranks} ranks on {self.machine['cores']} cores", path)


def _label(job):
    if job.work in WORKLOADS:
        return f"{job.work}, {job.ranks} ranks"
    return format_size(job.size) + ("" if job.dtype == "float32" else f", {job.dtype}")


def _microseconds(rounds):
    return report.format_figure(median(rounds) * 1e6) if rounds else ""

"""Real processes under random SIGKILL, SIGSTOP, link cuts and mismatches.

Each trial starts a job, strikes it once at a random moment, and checks what every rank says.
It fails on a hang, a crash, a wrong value, a leak, or the wrong rank named.

    ./nox -s chaos -- --faults 1000
"""

import argparse
import collections
import multiprocessing
import os
import random
import signal
import statistics
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

from chaos import workload
from hosts import namespaces
from ports import vacant_address

FORK = multiprocessing.get_context("fork")
HOSTS = 3
WAIT_LIMIT = 90


@dataclass
class Trial:
    seed: int
    fault: str
    hosts: list
    """The host of each rank."""
    victim: int
    delay: float
    odd_step: int
    host_timeout = 5

    @classmethod
    def draw(cls, seed, has_network):
        rng = random.Random(seed)
        faults = ["kill"] * 4 + ["mismatch"] * 2 + ["pause", "stop"] + ["cut"] * has_network
        fault, size = rng.choice(faults), rng.randint(3, 6)
        hosts = [0] * size
        while has_network and len(set(hosts)) == 1 and (fault == "cut" or rng.random() < 0.6):
            hosts = [rng.randrange(HOSTS) for _ in range(size)]
        return cls(seed, fault, hosts, rng.randrange(size), rng.random() * 0.1, rng.randrange(8))

    @property
    def size(self):
        return len(self.hosts)

    @property
    def timeout(self):
        return 4 if self.fault == "stop" else 10 * WAIT_LIMIT

    def is_odd(self, rank, step):
        return self.fault == "mismatch" and (rank, step) == (self.victim, self.odd_step)

    def side_of(self, rank):
        """The ranks that are on the same side of the cut."""
        cut = self.hosts[self.victim]
        return [
            r for r, host in enumerate(self.hosts) if (host == cut) == (self.hosts[rank] == cut)
        ]


class Job:
    def __init__(self, trial, network, stack):
        self.trial, self.network = trial, network
        # No lock: a rank may be killed while it reads this.
        self.finish = FORK.RawValue("b")
        self.pipes, self.processes = [], []
        started, address = FORK.Semaphore(0), self.store_address()
        for rank in range(trial.size):
            ours, theirs = FORK.Pipe(duplex=False)
            process = FORK.Process(target=self.be, args=(rank, address, started, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            self.pipes.append(stack.enter_context(ours))
            self.processes.append(process)
        assert all(started.acquire(timeout=WAIT_LIMIT) for _ in self.processes), "no start"

    def store_address(self):
        if self.network:
            return f"{self.network.hosts[self.trial.hosts[0]].address()}:29500"
        return vacant_address()

    def be(self, rank, address, started, results):
        if self.network:
            self.network.hosts[self.trial.hosts[rank]].enter()
        results.send(workload.live(self.trial, rank, address, started, self.finish))

    def strike(self):
        trial, pid = self.trial, self.processes[self.trial.victim].pid
        time.sleep(trial.delay)
        if trial.fault == "kill":
            os.kill(pid, signal.SIGKILL)
        elif trial.fault == "cut":
            self.network.unplug(self.network.hosts[trial.hosts[trial.victim]])
        elif trial.fault in ("pause", "stop"):
            os.kill(pid, signal.SIGSTOP)
        struck_at = time.monotonic()
        if trial.fault == "pause":
            time.sleep(15 * trial.delay)
            os.kill(pid, signal.SIGCONT)
            self.finish.value = 1
        return struck_at

    def outcomes(self):
        excused = self.trial.victim if self.trial.fault in ("kill", "stop") else None
        outcomes = {}
        for rank, (pipe, process) in enumerate(zip(self.pipes, self.processes, strict=True)):
            if rank != excused:
                assert pipe.poll(WAIT_LIMIT), f"rank {rank} hangs"
                outcomes[rank] = pipe.recv()
                process.join(WAIT_LIMIT)
                assert process.exitcode == 0, f"rank {rank} ended with {process.exitcode}"
        return outcomes


def judge(trial, rank, outcome):
    assert not outcome.leak, outcome.leak
    kind = {"mismatch": "MismatchError", "pause": None, "stop": "PeerTimeoutError"}
    assert outcome.error == kind.get(trial.fault, "PeerLostError"), outcome.text
    if trial.fault == "cut":
        side = trial.side_of(rank)
        assert not set(outcome.ranks) & set(side), outcome.text
        assert outcome.survivors == (side if 2 * len(side) > trial.size else None), outcome
    elif trial.fault != "pause":
        assert outcome.ranks == [trial.victim], outcome.text
    if trial.fault == "kill":
        assert outcome.survivors == [r for r in range(trial.size) if r != trial.victim], outcome


def run_trial(trial):
    """Returns what went wrong, if anything, and the seconds to be told and to shrink."""
    try:
        with ExitStack() as stack:
            spans_hosts = len(set(trial.hosts)) > 1
            network = stack.enter_context(namespaces.Network(HOSTS)) if spans_hosts else None
            job = Job(trial, network, stack)
            struck_at = job.strike()
            outcomes = job.outcomes()
        for rank, outcome in outcomes.items():
            judge(trial, rank, outcome)
    except Exception:
        return traceback.format_exc(), 0, 0
    told = max(outcome.failed_at for outcome in outcomes.values()) - struck_at
    return None, told, max(outcome.shrink_seconds for outcome in outcomes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=45)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial")
    parser.add_argument("--jobs", type=int, default=3 * len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if reason := namespaces.excuse():
        print(f"One host only, and no link cuts: {reason}")
    seeds = range(arguments.seed, arguments.seed + arguments.faults)
    trials = [Trial.draw(seed, not reason) for seed in seeds]

    failed, times = 0, collections.defaultdict(list)
    with ProcessPoolExecutor(arguments.jobs, FORK) as pool:
        for trial, (failure, *seconds) in zip(trials, pool.map(run_trial, trials), strict=True):
            if failure:
                failed += 1
                print(f"{trial}\n{failure}", flush=True)
            else:
                where = "several hosts" if len(set(trial.hosts)) > 1 else "one host"
                times[trial.fault, where].append(seconds)
    for (fault, where), rows in sorted(times.items()):
        line = f"{fault}, {where}: {len(rows)} trials"
        for name, column in zip(("all told", "shrunk"), zip(*rows, strict=True), strict=True):
            if fault in ("kill", "cut"):
                line += f"; {name} in {statistics.median(column):.2f} s, at most {max(column):.2f}"
        print(line)
    print(f"{len(trials) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

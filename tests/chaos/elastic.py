"""Elastic jobs under random kills, stops, cut links and rejoins.

Each run strikes a job several times, often during a recovery, then mends everything and waits until
all ranks are back. It fails on a hang, a step that is lost or repeated, or two jobs at once.

    ./nox -s chaos -- elastic --runs 500
"""

import argparse
import collections
import os
import random
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from elastic.job import Job
from harness import FORK
from hosts import namespaces

HOSTS, TIMEOUT = 3, 2


def plan(seed, has_network):
    """The host of each rank, where the store is, and what happens when."""
    rng = random.Random(seed)
    size = rng.randint(2, 6)
    hosts = [rng.randrange(HOSTS) for _ in range(size)]
    if not has_network or rng.random() < 0.4:
        hosts = [0] * size
    store, now, events = rng.choice(["own", "own", "rank 0"]), 0, []
    # One rank is never killed, so the state is never lost.
    mortal = rng.sample(range(size), size - 1)
    kinds = ["kill"] * 4 + ["stop"] * 2 + ["cut"] * 3 * (len(set(hosts)) > 1)
    for _ in range(rng.randint(1, 4)):
        now += rng.choice([0.2, 0.2, 3]) * rng.random()
        kind = rng.choice(kinds + ["kill store"] * (store == "own"))
        length = rng.choice([0.1, 1, 3 * TIMEOUT]) * rng.random()
        targets = {
            "kill": rng.sample(mortal, rng.randint(1, min(3, len(mortal)))),
            "stop": rng.sample(range(size), rng.randint(1, 2)),
            "cut": [rng.choice(hosts)],
            "kill store": ["store"],
        }[kind]
        for target in targets:
            events += [(now, kind, target, True), (now + length, kind, target, False)]
    return hosts, store, sorted(events, key=lambda event: event[0])


def act(job, network, kind, target, begins):
    is_alive = kind == "cut" or job.processes[target].is_alive()
    if kind == "cut":
        (network.unplug if begins else network.plug)(network.hosts[target])
    elif kind == "stop" and is_alive:
        job.signal(target, signal.SIGSTOP if begins else signal.SIGCONT)
    elif kind != "stop" and begins:
        assert job.processes[target].exitcode != 0, job.outcome(target)
        job.kill(target)
    elif kind != "stop" and job.processes[target].exitcode == -signal.SIGKILL:
        job.start_store() if target == "store" else job.start(target)


def run(seed, has_network):
    """Returns what went wrong, if anything."""
    hosts, store, events = plan(seed, has_network)
    how = {"store": store, "timeout": TIMEOUT, "join_timeout": 90}
    how |= {"min_size": 1 + seed % 2, "commit_every": [None, None, 1, 7][seed // 2 % 4]}
    try:
        with ExitStack() as stack:
            network = None
            if len(set(hosts)) > 1:
                network = stack.enter_context(namespaces.Network(HOSTS))
                how["hosts"] = [network.hosts[host] for host in hosts]
            job = Job(len(hosts), env={"RINGLET_HOST_TIMEOUT": "4s"}, **how)
            job.step_time = 0.05
            stack.enter_context(job).await_size(len(hosts))
            began = time.monotonic()
            for moment, *event in events:
                time.sleep(max(0, began + moment - time.monotonic()))
                act(job, network, *event)
            job.await_size(len(hosts))
            job.check()
    except Exception:
        return f"seed {seed}: hosts {hosts}, store: {store}, {events}\n{traceback.format_exc()}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--jobs", type=int, default=3 * len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if reason := namespaces.excuse():
        print(f"One host only, and no link cuts: {reason}")
    seeds = range(arguments.seed, arguments.seed + arguments.runs)
    failed, counts = 0, collections.Counter()
    with ProcessPoolExecutor(arguments.jobs, FORK) as pool:
        failures = pool.map(run, seeds, [not reason] * len(seeds))
        for seed, failure in zip(seeds, failures, strict=True):
            hosts, _, events = plan(seed, not reason)
            counts["runs on several hosts"] += len(set(hosts)) > 1
            counts.update(kind for _, kind, _, begins in events if begins)
            if failure:
                failed += 1
                print(failure, flush=True)
    print("; ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    print(f"{len(seeds) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

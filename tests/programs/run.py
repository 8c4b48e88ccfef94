"""Seeded random programs on real processes, each checked against what one process works out.

A program has 2 to 7 ranks with two threads each, in overlapping groups. It makes collectives and
passes messages, blocking and asynchronous, on shared and private tensors. Its ranks are placed at
random on hosts, in pid namespaces and under users. It fails on a wrong value, an error, a hang or
the wrong transport.

    ./nox -s programs -- --count 2000
"""

import argparse
import contextlib
import functools
import os
import random
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

import ringlet
from harness import FORK
from hosts import namespaces
from machines import confine
from ports import vacant_address
from programs.program import HOSTS, Program
from programs.steps import Call

TIMEOUT = 120


def run_thread(program, rank, groups, steps):
    # Ranks differ in which calls block, in how they wait, and in when.
    rng, pending = random.Random(hash((program.seed, rank, len(steps)))), []

    def finish():
        call, work = pending.pop(rng.randrange(len(pending)))
        if work is not None:
            rng.choice([work.wait, work.wait, lambda: work.get_future().wait()])()
        call.check()

    for step in steps:
        if rank in (members := program.groups[step.group]):
            call = Call(step, groups[step.group], members, rank, rng, program.shared)
            pending.append((call, call.start(async_op=rng.random() < 0.5)))
            while pending and rng.random() < 0.5:
                finish()
    while pending:
        finish()


def be_rank(program, rank, address, network):
    place = program.places[rank]
    if network:
        network.hosts[place.host].enter()
        if place.has_own_pids:
            confine.contain(f"container{rank}")
        confine.become(place.user)
    os.environ["RINGLET_SLOT_SIZE"] = program.slot_size
    os.environ["RINGLET_THREADS"] = random.Random(hash((program.seed, rank))).choice("12234")
    size, timeout = len(program.places), timedelta(seconds=TIMEOUT)
    dist.init_process_group("ringlet", f"ringlet://{address}", timeout, size, rank)
    groups = [None, *(dist.new_group(members, timeout) for members in program.groups[1:])]
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(run_thread, program, rank, groups, program.threads[1])
        run_thread(program, rank, groups, program.threads[0])
        second.result()
    for peer, seen in ringlet.status().peers.items():
        is_near = not network or program.places[peer].host == place.host
        assert seen.transport == ("shm" if is_near else "tcp"), f"rank {peer} is {seen}"
    dist.barrier()
    dist.destroy_process_group()


def report(results, function):
    try:
        function()
    except BaseException:
        results.send(traceback.format_exc())
    else:
        results.send("")


def run_program(seed, network):
    """Returns what went wrong, if anything."""
    program, pipes, failures = Program.draw(seed), [], []
    address = network and f"{network.hosts[program.places[0].host].address()}:29500"
    address = address or vacant_address()
    with contextlib.ExitStack() as stack:
        for rank, place in enumerate(program.places):
            ours, theirs = FORK.Pipe(duplex=False)
            live = functools.partial(be_rank, program, rank, address, network)
            process = FORK.Process(target=report, args=(theirs, live))
            has_own_pids = network and place.has_own_pids
            with (
                theirs,
                confine.new_pid_namespace() if has_own_pids else contextlib.nullcontext(),
            ):
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(ours))
        deadline = time.monotonic() + 2 * TIMEOUT
        for rank, pipe in enumerate(pipes):
            try:
                failure = pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else "hangs"
            except EOFError:
                failure = "died"
            failures += [f"rank {rank}, {program.places[rank]}: {failure}"] * bool(failure)
    return "\n".join(failures)


def run_programs(seeds):
    """Prints each failure, and returns how many there were."""
    failed = 0
    with contextlib.ExitStack() as stack:
        network = not namespaces.unavailable() and stack.enter_context(namespaces.Network(HOSTS))
        for seed in seeds:
            if failure := run_program(seed, network):
                failed += 1
                print(f"--seed {seed} failed\n{failure}", flush=True)
    return failed


def import_all_that_a_rank_needs():
    """Under another user, a rank may not be able to read Python's files."""
    import encodings.idna  # noqa: F401

    import ringlet._autoload
    import ringlet._shared
    import ringlet._status
    import ringlet._store.rendezvous
    import ringlet._torch.registration

    ringlet._autoload.register()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    if reason := namespaces.excuse():
        print(f"One host, one pid namespace and one user only: {reason}")
    import_all_that_a_rank_needs()
    seeds, jobs = range(arguments.seed, arguments.seed + arguments.count), arguments.jobs
    with ProcessPoolExecutor(jobs, FORK) as pool:
        failed = sum(pool.map(run_programs, [seeds[job::jobs] for job in range(jobs)]))
    print(f"{len(seeds) - failed} programs passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

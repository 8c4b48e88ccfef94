"""What a change costs the smallest calls: this build's time over another's, on two ranks.

Runs differ by more than most changes do. So both builds are loaded into each rank, and take turns
every few milliseconds. A build differs from its own copy by up to 1%.
"""

import argparse
import importlib
import os
import socket
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

CALLS = 2000


def load(folder):
    """Imports the ringlet in `folder`, or the installed one, beside any that is loaded."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "ringlet"]:
        del sys.modules[name]
    sys.path[:0] = [folder] if folder else []
    ringlet = importlib.import_module("ringlet")
    assert ringlet.__file__.startswith(folder or ""), f"{folder} has no ringlet"
    return ringlet.connect


def calls_of(group, rank):
    array = np.full(2, rank + 1, np.float32)
    group.all_reduce(array)
    assert array.tolist() == [3, 3]
    array[:] = 0
    first, second = (group.send, group.recv)[:: 1 - 2 * rank]
    return {
        "barrier": group.barrier,
        "all_reduce of 8 B": lambda: group.all_reduce(array),
        "the same, asynchronous": lambda: group.all_reduce(array, async_op=True).wait(),
        "a message there and back": lambda: (first(array, 1 - rank), second(array, 1 - rank)),
    }


def measure(rank, addresses, arguments):
    builds = zip([load(None), load(arguments.other)], addresses, strict=True)
    groups = [connect(rank=rank, size=2, address=address) for connect, address in builds]
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    calls = [calls_of(group, rank) for group in groups]
    times = {name: ([], []) for name in calls[0]}
    for name in times:
        for number in range(arguments.rounds):
            for build in (number % 2, 1 - number % 2):
                call, began = calls[build][name], time.perf_counter()
                for _ in range(CALLS):
                    call()
                times[name][build].append((time.perf_counter() - began) / CALLS)
    for group in groups:
        group.close()
    return times


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=os.path.abspath, help="as from pip install --target")
    parser.add_argument("--rounds", type=int, default=400)
    arguments, addresses = parser.parse_args(), [free_address(), free_address()]
    with ProcessPoolExecutor(2) as pool:
        times, _ = pool.map(measure, range(2), [addresses] * 2, [arguments] * 2)
    print("| | This build, µs | Over the other's |\n|---|--:|--:|")
    for name, (ours, theirs) in times.items():
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        print(f"| {name} | {1e6 * statistics.median(ours):.2f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()

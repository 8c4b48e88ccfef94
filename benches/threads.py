"""How long a world takes to start, make one all_reduce and end. Answers are checked.

python benches/threads.py [--ranks 8]
"""

import argparse
import os
import statistics
import tempfile
import threading
import time

import torch
import torch.distributed as dist
import torch.multiprocessing

import ringlet


def reduce_once(rank):
    tensor = torch.full((16,), rank + 1.0)
    dist.all_reduce(tensor)
    return tensor.unique().item()


def ringlet_threads(size):
    return ringlet.run_threads(size, reduce_once)


def torch_threads(size):
    """The steps of torch's `spawn_threads_and_init_comms`, which cannot return results."""
    from torch.testing._internal.distributed import multi_threaded_pg as threaded

    store, results = dist.HashStore(), [None] * size

    def main(rank):
        dist.init_process_group("threaded", store=store, rank=rank, world_size=size)
        results[rank] = reduce_once(rank)
        dist.destroy_process_group()

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    threaded._install_threaded_pg()
    threads = [threading.Thread(target=main, args=(rank,)) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    threaded.ProcessLocalGroup.reset()
    threaded._uninstall_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(False)
    return results


def gloo_rank(rank, size, folder, results):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    results[rank] = reduce_once(rank)
    dist.destroy_process_group()


def spawned_gloo(size):
    results = torch.zeros(size).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(gloo_rank, (size, folder, results), nprocs=size)
    return results.tolist()


def measure(world, size):
    start = time.perf_counter()
    results = world(size)
    elapsed = time.perf_counter() - start
    if results != [size * (size + 1) / 2] * size:
        raise SystemExit(f"{world.__name__} gave a wrong answer: {results}")
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--runs", type=int, default=50, help="of each world of threads")
    parser.add_argument("--spawns", type=int, default=3, help="of Gloo's processes")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    times = {ringlet_threads: [], torch_threads: []}
    for _ in range(1 + arguments.runs):
        for world, samples in times.items():
            samples.append(measure(world, arguments.ranks))
    # The first run pays for imports.
    times = {world: samples[1:] for world, samples in times.items()}
    if arguments.spawns:
        times[spawned_gloo] = [
            measure(spawned_gloo, arguments.ranks) for _ in range(arguments.spawns)
        ]

    ours = statistics.median(times[ringlet_threads])
    print(f"{f'{arguments.ranks} ranks':<18}{'median ms':>12}{'best ms':>12}{'ratio':>10}")
    for world, samples in times.items():
        median, name = statistics.median(samples), world.__name__.replace("_", " ")
        print(f"{name:<18}{1e3 * median:>12.1f}{1e3 * min(samples):>12.1f}{median / ours:>10.1f}")


if __name__ == "__main__":
    main()

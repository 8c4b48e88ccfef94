"""A job that is stopped as a whole, as a scheduler does, goes on when it is continued."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

import ringlet
from harness import FORK
from ports import vacant_address, vacant_port

SIZE, LATE = 3, 1
TIMEOUT = timedelta(seconds=5)


def every_kind_of_wait(rank, folder, address, port):
    """Calls that cannot end without the late rank."""
    timed, messages, spare = (dist.new_group() for _ in range(3))
    timed.set_timeout(TIMEOUT)
    messages.set_timeout(TIMEOUT)
    groups = [dist.new_group() for _ in range(4)]
    store = ringlet.Store("127.0.0.1", port, is_master=rank == 0, timeout=TIMEOUT)

    def message(group, timeout):
        if rank != LATE:
            return dist.irecv(torch.ones(1), LATE, group).wait(timeout)
        return [dist.send(torch.ones(1), peer, group) for peer in range(SIZE) if peer != LATE]

    return [
        lambda: dist.all_reduce(torch.ones(1), group=timed),
        lambda: dist.barrier(groups[0], async_op=True).wait(TIMEOUT),
        lambda: groups[1].monitored_barrier(TIMEOUT),
        lambda: message(messages, None),
        lambda: message(groups[2], TIMEOUT),
        lambda: ringlet.shrink(spare, timeout=TIMEOUT),
        lambda: groups[3].split_group(list(range(SIZE)), TIMEOUT),
        lambda: ringlet.process_group(dist.FileStore(folder, -1), rank, SIZE, timeout=TIMEOUT),
        lambda: ringlet.connect(rank=rank, size=SIZE, address=address, timeout=TIMEOUT),
        lambda: store.set("key", "value") if rank == LATE else store.get("key"),
    ]


def test_no_wait_counts_the_time_that_its_process_was_stopped(world, tmp_path):
    pids, ready, continued = FORK.Array("i", SIZE), FORK.Barrier(SIZE + 1), FORK.Event()
    places = str(tmp_path / "store"), vacant_address(), vacant_port()

    def suspend():
        ready.wait(100)
        time.sleep(0.5)
        for number, pause in ((signal.SIGSTOP, TIMEOUT.seconds + 1), (signal.SIGCONT, 0.3)):
            for pid in pids:
                os.kill(pid, number)
            time.sleep(pause)
        continued.set()

    def timed(wait):
        began = time.monotonic()
        return wait(), time.monotonic() - began

    def main(rank):
        pids[rank] = os.getpid()
        waits = every_kind_of_wait(rank, *places)
        with ThreadPoolExecutor(len(waits)) as pool:
            if rank == LATE:
                ready.wait()
                continued.wait()
            futures = [pool.submit(timed, wait) for wait in waits]
            if rank != LATE:
                ready.wait()
        seconds = [future.result()[1] for future in futures]
        assert rank == LATE or min(seconds) > TIMEOUT.seconds
        dist.barrier()

    scheduler = FORK.Process(target=suspend)
    scheduler.start()
    try:
        world.run(SIZE, main)
    finally:
        scheduler.kill()
        scheduler.join()

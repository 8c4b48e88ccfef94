"""A job that gets stuck, since rank 1 waits for data that never comes. End it with Ctrl-C.

ringlet run -n 3 examples/stuck.py
ringlet status                        # in another terminal
"""

import queue
import signal

import torch
import torch.distributed as dist


def load_batch(step):
    if (step, dist.get_rank()) == (5, 1):
        print("Rank 1 is stuck. Run `ringlet status` in another terminal.", flush=True)
        queue.SimpleQueue().get()
    return torch.ones(8)


signal.signal(signal.SIGINT, signal.SIG_DFL)  # spares you a traceback from each rank
dist.init_process_group("ringlet")
for step in range(10):
    dist.all_reduce(load_batch(step))
dist.destroy_process_group()

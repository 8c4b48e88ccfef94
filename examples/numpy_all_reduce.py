"""Estimate pi on several ranks, with NumPy and no torch.

torchrun --nproc-per-node 2 examples/numpy_all_reduce.py
"""

import numpy as np

import ringlet

POINTS = 1_000_000

with ringlet.connect() as comm:
    x, y = np.random.default_rng(comm.rank).random((2, POINTS))
    counts = np.array([np.count_nonzero(x * x + y * y < 1), POINTS])
    comm.all_reduce(counts)

    inside, drawn = counts
    assert drawn == comm.size * POINTS
    if comm.rank == 0:
        print(f"pi is about {4 * inside / drawn:.4f}, from {comm.size} ranks")

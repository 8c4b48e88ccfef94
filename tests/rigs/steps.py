"""What many tests on a GPU do."""

import threading

import pytest
import torch
import torch.distributed as dist

import ringlet
from harness import die


def data(seed, *shape, dtype=torch.float32, below=100):
    """Whole numbers, so that no order of adding them rounds."""
    return torch.randint(below, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def total(rig, *shape, **kinds):
    return sum(data(rank, *shape, **kinds) for rank in range(rig.size))


def warm_up(rig, count=4):
    """NCCL's first call waits for the peers, and that is no fault of the stream order."""
    dist.all_reduce(rig.put(torch.zeros(count)))
    rig.synchronize()


def settle(rig):
    """After this, every rank knows that all calls so far have succeeded on all."""
    warm_up(rig)
    dist.barrier(device_ids=[rig.device.index])
    dist.group.WORLD.allreduce(torch.zeros(1)).wait()


def next_call_raises(rig, error):
    """The stream drains, and a later call raises `error`."""
    with pytest.raises(error) as caught:  # noqa: PT012
        rig.synchronize()
        dist.barrier(device_ids=[rig.device.index])
    return caught.value


def die_once_all_have_come(rig, victim=None):
    """By default it is the last rank that dies."""
    rig.store.set(f"came {rig.rank}", "")
    if rig.rank == (rig.size - 1 if victim is None else victim):
        rig.store.wait([f"came {rank}" for rank in range(rig.size)])
        die()


def soon(action):
    threading.Timer(0.2, action).start()


def stay_until_rank_0_is_done(rig):
    """Without a word to the group, which is broken by then."""
    rig.store.set("done", "") if rig.rank == 0 else rig.store.wait(["done"])
    if dist.is_initialized():
        # A slow rank may have had a call unfinished, and would then fail its exit.
        ringlet.status()

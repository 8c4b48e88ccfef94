"""A timeout while the driver's launch queue, of about 1,000 kernels, holds the caller up."""

import pytest
import torch
import torch.distributed as dist

import ringlet
from rigs.steps import stay_until_rank_0_is_done, warm_up


@pytest.mark.parametrize("kernels", [1000, 5000], ids=["inside NCCL", "inside torch"])
def test_a_caller_behind_a_full_queue_is_set_free(on_gpus, kernels):
    @on_gpus(2)
    def _(rig):
        warm_up(rig)
        if rig.rank == 0:
            # The first launch loads the kernel, which may wait for those that run.
            tensor = rig.put(torch.ones(4)).add_(1)
            rig.set_timeout(1)
            dist.all_reduce(tensor)
            for _ in range(kernels):
                tensor.add_(1)
            with pytest.raises(ringlet.PeerTimeoutError):  # noqa: PT012
                for _ in range(20_000):
                    dist.all_reduce(tensor)
            rig.synchronize()
        stay_until_rank_0_is_done(rig)

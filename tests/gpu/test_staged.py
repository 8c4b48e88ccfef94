"""torch's own operators beside calls that go through the host."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from versions import needs_replacement


@needs_replacement
@pytest.mark.parametrize("sparse", [False, True])
def test_ddp_on_gloos_name_averages_the_gradients(on_gpus, sparse):
    @on_gpus(2, shared=True, backend="gloo", env={"RINGLET_REPLACE_GLOO": "1"})
    def _(rig):
        table = nn.Embedding(3, 4, sparse=sparse).cuda()
        replica = DistributedDataParallel(table)
        with torch.cuda.stream(torch.cuda.Stream()):
            replica(torch.tensor([rig.rank, 2], device=rig.device)).sum().backward()
            assert table.weight.grad.to_dense().tolist() == [[0.5] * 4, [0.5] * 4, [1] * 4]

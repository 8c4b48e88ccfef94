"""The CUDA engine on a real GPU. One is enough: ranks share it."""

import pytest
import torch

from cuda_cases.rigs import RealRig, launcher


@pytest.fixture
def on_gpus():
    # Counting does not start CUDA, which the ranks could not use after their fork.
    if torch.cuda.device_count() == 0:
        pytest.skip("needs a GPU")
    return launcher(RealRig)

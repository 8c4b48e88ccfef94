"""The CUDA engine: all that the conformance suite cannot show."""

import pytest

from rigs.rig import launcher


@pytest.fixture
def on_gpus(make_rig):
    return launcher(make_rig)


@pytest.fixture
def on_stand_in(make_fake_rig, request):
    """For a test that injects a failure, or counts what the engine asks of NCCL."""
    if request.config.getoption("gpu"):
        pytest.skip("needs the stand-in")
    return launcher(make_fake_rig)

"""What only a real GPU can show."""

import pytest

from rigs.rig import launcher


@pytest.fixture
def on_gpus(request):
    if not request.config.getoption("gpu"):
        pytest.skip("needs a GPU, and --gpu")
    return launcher(request.getfixturevalue("make_rig"))

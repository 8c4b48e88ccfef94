"""One suite, run over every way in which ranks can be placed."""

import pytest

from harness import World


@pytest.fixture(params=["shm", "threads", "tcp", "mixed"])
def world(request):
    return World(request.param)

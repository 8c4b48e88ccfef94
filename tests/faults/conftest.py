import pytest

from harness import World


@pytest.fixture(params=["shm"])
def world(request):
    return World(request.param)

import pytest

from harness import World


@pytest.fixture(params=["shm", "tcp", "mixed"])
def world(request):
    return World(request.param)

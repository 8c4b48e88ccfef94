"""One suite, run over every way in which ranks can be placed and every route to the engine."""

import itertools

import pytest

from harness import PLACEMENTS, World
from routes import ROUTES
from versions import needs_dispatcher

NEED_THE_DISPATCHER = {"dispatcher", "mode", "profiler"}
# A route ends above the transport, so CI gives each one placement. `--every-route` gives it all.
SAMPLE = [
    *((placement, "direct") for placement in PLACEMENTS),
    ("tcp", "asynchronous"),
    *(("shm", route) for route in ROUTES if route != "direct"),
]


def pytest_generate_tests(metafunc):
    if "world" in metafunc.fixturenames:
        every = metafunc.config.getoption("every_route")
        worlds = [
            pytest.param(
                (placement, route),
                id=placement if route == "direct" else f"{placement}-{route}",
                marks=[needs_dispatcher] if route in NEED_THE_DISPATCHER else [],
            )
            for placement, route in (itertools.product(PLACEMENTS, ROUTES) if every else SAMPLE)
        ]
        metafunc.parametrize("world", worlds, indirect=True)


@pytest.fixture
def world(request):
    placement, route = request.param
    return World(placement, route=route)

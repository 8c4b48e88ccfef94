"""One suite, run over every placement of ranks, every route to the engine, and every device."""

import itertools
import zlib

import pytest

from harness import PLACEMENTS, World
from rigs.world import GpuWorld
from routes import ROUTES
from versions import needs_dispatcher

NEED_THE_DISPATCHER = ["dispatcher", "mode", "profiler"]
EVERY = list(itertools.product([*PLACEMENTS, "encrypted"], ROUTES))
ENCRYPTED = {"RINGLET_SECRET": "known to every rank", "RINGLET_STREAMS": "3"}
ON_A_GPU = {"nccl": ["cpu_engine", "host_memory"], "staged": ["host_memory"]}
"""Each way for CUDA tensors, and the marks of the tests that it is not held to."""


def sample(test):
    """A route ends above the transport, so each gets one placement. Those that end in the
    dispatcher share out the tests."""
    chosen = NEED_THE_DISPATCHER[zlib.crc32(test.encode()) % len(NEED_THE_DISPATCHER)]
    others = [route for route in ROUTES if route not in ("direct", *NEED_THE_DISPATCHER)]
    return [
        *((placement, "direct") for placement in PLACEMENTS),
        ("encrypted", "asynchronous"),
        *(("shm", route) for route in [chosen, *others]),
    ]


def pytest_generate_tests(metafunc):
    if "world" in metafunc.fixturenames:
        every = metafunc.config.getoption("every_route")
        pairs = EVERY if every else sample(metafunc.function.__name__)
        is_marked = metafunc.definition.get_closest_marker
        on_gpu = [
            (way, "direct") for way, marks in ON_A_GPU.items() if not any(map(is_marked, marks))
        ]
        worlds = [
            pytest.param(
                (placement, route),
                id=placement if route == "direct" else f"{placement}-{route}",
                marks=[needs_dispatcher] if route in NEED_THE_DISPATCHER else [],
            )
            for placement, route in (on_gpu if metafunc.config.getoption("gpu") else pairs + on_gpu)
        ]
        metafunc.parametrize("world", worlds, indirect=True)


@pytest.fixture
def world(request):
    placement, route = request.param
    if placement in ON_A_GPU:
        return GpuWorld(
            make_rig=request.getfixturevalue("make_rig"), is_staged=placement == "staged"
        )
    if placement == "encrypted":
        return World("tcp", env=ENCRYPTED, route=route)
    return World(placement, route=route)

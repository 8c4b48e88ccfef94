import functools
import signal

import pytest

# A shell starts a background job with Ctrl-C ignored, and many tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--every-route",
        action="store_true",
        help="run the conformance suite on every pair of a placement and a route",
    )
    parser.addoption("--gpu", action="store_true", help="use a real GPU in place of the stand-in")


@pytest.fixture
def make_fake_rig():
    from rigs import fake

    return functools.partial(fake.FakeRig, library=fake.build())


@pytest.fixture
def make_rig(request):
    from rigs.real import RealRig

    return RealRig if request.config.getoption("gpu") else request.getfixturevalue("make_fake_rig")

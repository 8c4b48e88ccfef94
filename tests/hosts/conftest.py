from contextlib import ExitStack

import pytest

from hosts import namespaces


@pytest.fixture
def network():
    """Makes a network of that many hosts, for as long as the test lasts."""
    if reason := namespaces.excuse():
        pytest.skip(reason)
    with ExitStack() as stack:
        yield lambda count: stack.enter_context(namespaces.Network(count))

import pytest

from hosts.conftest import network  # noqa: F401


@pytest.fixture(params=["one host", "several"])
def hosts(request):
    """Those of four ranks."""
    if request.param == "one host":
        return [None] * 4
    net = request.getfixturevalue("network")(3)
    return [net.hosts[host] for host in (0, 1, 2, 1)]
